import errno
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import anyio
import attrs
import pytest

from espy import (
    Agent,
    Message,
    ModelStart,
    ProviderError,
    StorageError,
    ToolCall,
    ToolContext,
    ToolEnd,
    ToolStart,
    stream_completion,
)
from espy.memory import Window
from espy.observe import Trace, write_page
from espy.storage import RecordLog
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted
from tests.loopback import KEY, WIRES
from tests.observe.runs import SAMPLE, book, crossing, records, steps, tour


def numbering(**options):
    """An agent that never says the same thing twice."""
    numbers = itertools.count()
    return Agent(None, ScriptedModel(lambda messages: f"Reply {next(numbers)}."), **options)


def replies(path):
    return [step["reply"]["content"] for step in steps(path, "model") if "reply" in step]


def python(script, path, **options):
    prelude = "import os, sys, time, anyio\nfrom tests.helpers import *\n"
    env = os.environ | {"ESPY_TRACE": str(path)}
    command = [sys.executable, "-W", "error", "-c", prelude + script]
    return subprocess.Popen(command, env=env, cwd=SAMPLE.parents[2], text=True, **options)


async def test_a_run_is_all_in_the_file_when_it_ends(path):
    trace = Trace(path)
    agent = await crossing(trace)

    assert json.loads(path.read_text().splitlines()[0]) == {"format": "espy-trace", "version": 1}
    actions = {step["id"]: step for step in steps(path, "action")}
    tools = steps(path, "tool")
    assert [(step["args"], step["result"]) for step in tools] == [({"at": n}, f"saw {n}") for n in "cba"]
    assert [actions[actions[step["parent"]]["parent"]]["args"] for step in tools] == list("cba")
    trunk = next(iter(actions.values()))
    assert trunk["result"] == ["answer a", "answer b", "answer c"]
    assert trunk["usage"]["input_tokens"] == agent.usage.input_tokens
    assert sum(step["usage"]["cost"] for step in steps(path, "model")) == pytest.approx(agent.usage.cost)


async def test_a_traced_agent_inside_an_untraced_action_is_in_the_file_when_it_ends(path):
    async def outer(agent):
        await echoing(listeners=[trace]).ask("Hi")
        return replies(path)

    trace = Trace(path)
    assert await echoing().do_action(outer) == ["re Hi"]


async def test_the_stored_sample_has_the_fields_that_are_written_today(path):
    def fields(trace):
        return {(record["type"], name) for record in records(trace) for name in record}

    await tour(Trace(path))
    assert fields(path) == fields(SAMPLE)
    assert sorted(replies(path)) == sorted(replies(SAMPLE))


async def test_the_stored_sample_can_be_added_to(path):
    path.write_bytes(SAMPLE.read_bytes())
    await echoing(listeners=[Trace(path)]).ask("Hi")
    assert path.read_bytes().startswith(SAMPLE.read_bytes())
    assert replies(path) == [*replies(SAMPLE), "re Hi"]


async def chat(agent, turns):
    for turn in range(turns):
        await agent.ask(f"Question {turn}")


async def same_prompts(agent, turns):
    other = agent.fork()
    for _ in range(turns):
        await agent.ask("Go on")
        await other.ask("Go on")


async def side_questions(agent, turns):
    for turn in range(turns):
        await agent.ask(f"Question {turn}")
        await agent.fork().ask("Is that right?")


async def transient_hints(agent, turns):
    for turn in range(turns):
        agent.messages.push(f"Hint {turn}", transient=True)
        await agent.ask(f"Question {turn}")


async def windowed(agent, turns):
    agent.insert_listener(Window(tokens=8 * turns))
    await chat(agent, turns)


@pytest.mark.parametrize("run", [chat, same_prompts, side_questions, transient_hints, windowed])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_grows_with_the_new_text_and_not_with_the_history(run, tmp_path):
    sizes = []
    for turns in (50, 200):
        with Trace(path := tmp_path / f"{turns}.jsonl") as trace:
            await run(numbering(listeners=[trace]), turns)
        sizes.append(path.stat().st_size / turns)
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize("seed", range(5))
async def test_every_request_reads_back_as_it_was_sent(seed, path):
    luck = random.Random(seed)
    first = Agent(None, ScriptedModel(lambda messages: luck.choice("xyz")), listeners=[Trace(path)])
    first.on(ModelStart, lambda event: luck.random() < 0.3 and event.messages.insert(0, Message("user", "!")))
    agents = [first]
    for _ in range(120):
        agent = luck.choice(agents)
        start = luck.randrange(len(agent.messages) + 1)
        match luck.randrange(8):
            case 0:
                agents.append(agent.fork())
            case 1:
                del agent.messages[start : start + 3]
            case 2:
                agent.messages[start:start] = list(luck.choice(agents).messages)[:5]
        await agent.ask(luck.choice("abc"))
    sent = [[message.text for message in request.messages] for request in first.model.requests]
    assert [[each["content"] for each in step["messages"]] for step in steps(path, "model")] == sent


async def test_what_later_listeners_change_is_recorded(path):
    agent = scripted(ToolCall("c1", "book", {"city": "Oslo"}), "Done", tools=[book], listeners=[Trace(path)])

    async def slowly(event):
        await event.agent.note("checking")  # The start is recorded by now.
        event.args["city"] = "Rome"

    agent.on(ToolStart, slowly)
    agent.on(ToolEnd, lambda event: setattr(event, "result", "changed"))
    await agent.ask("Go")
    [step] = steps(path, "tool")
    assert (step["args"], step["result"]) == ({"city": "Rome"}, "changed")


async def test_a_note_is_attached_to_its_action_or_tool_as_it_was_then(path):
    async def count(context: ToolContext) -> list:
        """Count."""
        await context.agent.note("counted", found=found)
        return found

    async def plan(agent):
        await agent.note("plan", name="b")
        await agent.ask("Go")

    found = [1]
    agent = scripted(ToolCall("c1", "count"), "Done", tools=[count], listeners=[Trace(path)])
    agent.on(ModelStart, lambda event: len(event.messages) > 1 and found.append(2))
    await agent.do_action(plan)
    notes = [(each["id"], each["name"], each["data"]) for each in records(path) if each["type"] == "note"]
    [tool] = steps(path, "tool")
    assert notes == [
        (steps(path, "action")[0]["id"], "plan", {"name": "b"}),
        (tool["id"], "counted", {"found": [1]}),
    ]
    assert tool["result"] == [1]


async def test_any_value_can_be_recorded(path):
    @attrs.frozen
    class Account:
        key: str = attrs.field(repr=False)

    class Hostile:
        def __repr__(self):
            raise RuntimeError

    loop, deep, lazy = [], [], (n for n in range(3))
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    odd = [
        loop,
        deep,
        lazy,
        float("nan"),
        10**5000,
        "\ud800\u2028\n",
        {(1, 2): b"\xff"},
        Hostile(),
        Account(KEY),
    ]
    agent = echoing(listeners=[Trace(path)])
    for value in odd:
        await agent.note("odd", value=value)
    await agent.note("odd", **{"$ref": "nothing"})

    *data, last = [record["data"] for record in records(path)]
    assert len(data) == len(odd)
    assert data[5] == {"value": "\ud800\u2028\n"}
    assert last == {"$ref": "nothing"}
    assert list(lazy) == [0, 1, 2]
    assert KEY not in path.read_text(encoding="utf-8")
    write_page(path, path.with_suffix(".html"))


async def test_a_stream_has_its_first_token_and_a_failure_its_error(path):
    agent = scripted("a b", ValueError("broken"), listeners=[Trace(path)])
    async for _ in await agent.do_action(stream_completion, prompt="Hi"):
        pass
    with pytest.raises(ValueError, match="broken"):
        await agent.ask("Again")
    streamed, failed = steps(path, "model")
    assert records(path)[1]["time"] <= streamed["first_token"] <= streamed["time"]
    assert (failed["status"], failed["error"]) == ("error", {"type": "ValueError", "message": "broken"})


@pytest.mark.parametrize("wire", WIRES)
async def test_no_key_is_saved(wire, server, path):
    async def call(agent, model):
        return await agent.complete(extra_body={"metadata": {"user_id": KEY}})

    server.reply("Hello")
    server.error(401, f"Incorrect API key provided: {KEY}")
    agent = Agent(None, server.model(wire), listeners=[Trace(path)], data={"key": KEY})
    await agent.do_action(call, [agent.model, agent], prompt="Hi")
    with pytest.raises(ProviderError):
        await agent.ask("Again")
    assert replies(path) == ["Hello"]
    assert steps(path, "model")[1]["error"]["type"] == "AuthError"
    assert KEY not in path.read_text()


async def test_traces_on_one_path_record_each_step_once(path):
    first, second = Trace(path), Trace(path)
    await echoing(listeners=[first, second]).ask("one")
    first.close()
    await echoing(listeners=[first]).ask("unheard")
    await echoing(listeners=[second]).ask("two")
    assert [record["type"] for record in records(path)] == ["action", "model", "end", "end"] * 2
    assert replies(path) == ["re one", "re two"]


async def test_threads_can_share_a_trace(path):
    agent = echoing(listeners=[Trace(path)])

    def work(name):
        for turn in range(10):
            agent.fork().ask_sync(f"{name}{turn}")

    async with anyio.create_task_group() as group:
        for name in "abcd":
            group.start_soon(anyio.to_thread.run_sync, work, name)
    assert sorted(replies(path)) == [f"re {name}{turn}" for name in "abcd" for turn in range(10)]


def test_a_trace_may_be_collected_in_a_thread_that_recording_waits_for(path):
    class Slow:
        def __repr__(self):
            collector = threading.Thread(target=unused.clear)
            collector.start()
            collector.join(10)
            return "stuck" if collector.is_alive() else "free"

    unused = [Trace(path.with_name("unused.jsonl"))]
    with Trace(path) as trace:
        anyio.run(lambda: echoing(listeners=[trace]).note("slow", value=Slow()))
    assert records(path)[0]["data"] == {"value": "free"}
    RecordLog(path.with_name("unused.jsonl"), "trace", 1).close()  # It was let go of all the same.


def test_espy_trace_records_every_agent_and_can_name_the_process(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with python("echoing().ask_sync('one'); echoing().ask_sync('two')", "~/new/{pid}.jsonl") as child:
        assert child.wait() == 0
    assert replies(tmp_path / f"new/{child.pid}.jsonl") == ["re one", "re two"]


def test_a_hung_run_is_in_the_file_which_is_free_again_after_a_kill(path):
    script = """
async def hang(agent):
    await agent.complete()
    time.sleep(100)
anyio.run(lambda: echoing().do_action(hang, prompt="one"))
"""
    with python(script, path) as child:
        try:
            while not (path.exists() and b'"reply"' in path.read_bytes()):
                assert child.poll() is None
                time.sleep(0.05)
            with pytest.raises(StorageError, match="in use by another process"):
                Trace(path)
        finally:
            child.send_signal(signal.SIGKILL)
    echoing(listeners=[Trace(path)]).ask_sync("two")
    assert replies(path) == ["re one", "re two"]


def test_an_exit_in_mid_run_writes_what_is_left(path):
    script = """
import threading
async def hang(agent):
    await agent.complete()
    answered.set()
    await anyio.sleep_forever()
answered = threading.Event()
run = lambda: echoing().do_action(hang, prompt="one")
threading.Thread(target=anyio.run, args=[run], daemon=True).start()
answered.wait()
"""
    with python(script, path) as child:
        assert child.wait() == 0
    assert replies(path) == ["re one"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_a_forked_process_leaves_its_parents_file_alone(path):
    script = """
agent = echoing()
if os.fork():
    os.wait()
    agent.ask_sync("parent")
else:
    print(agent.ask_sync("child"))
"""
    with python(script, path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        out, err = child.communicate()
    assert out == "re child\n"
    assert "Give this one a Trace of its own" in err
    assert replies(path) == ["re parent"]


@pytest.mark.parametrize("lost", [1, 2, 30, SAMPLE.stat().st_size - 10])
async def test_a_torn_last_line_is_tolerated_and_appended_after(lost, path):
    path.write_bytes(SAMPLE.read_bytes()[:-lost])
    write_page(path, page := path.with_suffix(".html"))
    assert ("Oslo is mild." in page.read_text()) is (lost < 100)

    await echoing(listeners=[Trace(path)]).ask("Hi")
    assert replies(path) == [*replies(SAMPLE) * (lost < 100), "re Hi"]


def with_line(number, line):
    lines = SAMPLE.read_bytes().splitlines(keepends=True)
    lines[number - 1] = line + b"\n"
    return b"".join(lines)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (with_line(4, b'{"type":"mod'), "damaged at line 4"),
        (with_line(1, b'{"format":"espy-trace","version":2}'), "version 2 trace, from a newer espy"),
        (b'{"format":"espy-journal","version":1}\n', "not an espy trace. It is an espy journal"),
        (b"name,age\nAda,36\n", "not an espy trace"),
        (b"One line with no end", "not an espy trace"),
        (bytes(range(256)), "not an espy trace"),
    ],
    ids=["damaged", "newer", "journal", "csv", "text", "binary"],
)
def test_a_file_that_cannot_be_used_is_named_and_left_unchanged(content, said, path):
    path.write_bytes(content)
    for use in (Trace, lambda path: write_page(path, path.with_suffix(".html"))):
        with pytest.raises(StorageError, match=said) as raised:
            use(path)
        assert str(path) in str(raised.value)
        assert raised.value.path == str(path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


async def test_a_full_disk_costs_records_but_not_the_run_or_the_rest_of_the_trace(path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    agent = echoing(listeners=[Trace(path)])
    await agent.ask("one")
    with monkeypatch.context() as patch:
        patch.setattr(RecordLog, "append", full)
        assert [await agent.ask("two"), await agent.ask("three")] == ["re two", "re three"]
    await agent.ask("four")

    [logged] = caplog.messages
    assert "No space left" in logged
    assert replies(path) == ["re one", "re four"]
    assert len(steps(path, "model")[-1]["messages"]) == 7
