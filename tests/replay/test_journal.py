import itertools
import json
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal

import anyio
import attrs
import pytest
from hypothesis import given, settings

import espy
from espy import (
    ActionTimeoutError,
    Agent,
    Budget,
    BudgetError,
    EmbeddingModel,
    Image,
    Message,
    ModelEnd,
    ModelStart,
    Paused,
    Price,
    ProviderError,
    RateLimitError,
    ReplayError,
    Schema,
    StorageError,
    ToolCall,
    ToolContext,
    ToolEnd,
    ToolStart,
    journal,
    react,
    react_text,
    recorded,
    stream_completion,
    tool,
)
from espy.flows import SelfConsistency, TreeOfThought, fan_out
from espy.testing import ScriptedModel
from tests.forked import run_python
from tests.helpers import scripted
from tests.loopback import KEY, STALL, WIRES
from tests.mutating import mutated
from tests.rounds import rounds

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests/samples/journal-v1.jsonl"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.jsonl"


def silent():
    """A model that fails the test if it is called."""
    return ScriptedModel([])


def numbering(seed=0):
    """A model whose every reply differs, and comes after a random delay."""
    numbers, chance = itertools.count(), random.Random(seed)

    async def reply(messages):
        await anyio.sleep(chance.random() / 200)
        return f"{messages[-1].text} {next(numbers)}"

    return ScriptedModel(reply)


def paying(paid):
    @tool
    async def pay(to: str) -> dict:
        """Pay someone."""
        paid.append(to)
        return {"paid": to}

    return pay


PAY = ToolCall("c1", "pay", {"to": "ann"})


@attrs.define
class Memory:
    records: list = attrs.field(factory=list)
    flushed: int = 0

    def read(self):
        return list(self.records)

    def append(self, record):
        self.records.append(record)

    async def flush(self):
        self.flushed = len(self.records)


def test_a_process_killed_at_random_repeats_nothing_and_ends_the_same(tmp_path):
    seeds = rounds(5, 9)
    done = run_python("-m", "tests.journaled", tmp_path, seeds, cwd=ROOT)
    kills = done.stdout.split()

    assert done.returncode == 0, done.stderr
    assert kills[0] == "0"
    assert sum(map(int, kills)) > 2.5 * (seeds - 1)
    for seed in range(len(kills)):
        log = (tmp_path / f"{seed}/log").read_text().splitlines()
        assert (tmp_path / f"{seed}/result").read_text() == (tmp_path / "0/result").read_text()
        repeated = {line: n for line, n in Counter(log).items() if n > 1 and not line.startswith("ran stock")}
        assert repeated.pop("answered judge-all-1", 3) <= 3
        assert repeated == {}
        for index, line in enumerate(log):
            assert not line.startswith("finished") or line.replace("finished", "ran") not in log[index:]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_real_wire_replays_with_its_stream_reasoning_and_usage(server, path, wire):
    async def run():
        agent = Agent("Be terse.", server.model(wire, price=Price(1, 2)), tools=[paying(paid)])
        ends = []
        agent.on(ModelEnd, lambda event: ends.append(event.replayed))
        await agent.ask(["Pay her.", Image(PNG)])
        pieces = [piece async for piece in await agent.do_action(stream_completion, prompt="And?")]
        return ends, (pieces, list(agent.messages), agent.usage.total_tokens, round(agent.usage.cost, 9))

    paid = []
    server.reply(tool_calls=[PAY], reasoning="She is owed.")
    server.reply("Paid.")
    server.reply("That is all.")
    with journal(path):
        live, first = await run()
    recorded = path.read_bytes()
    with journal(path, live=False):
        replayed, second = await run()

    assert (second, second[0]) == (first, ["That", " is", " all."])
    assert (live, replayed, paid, len(server.requests)) == ([False] * 3, [True] * 3, ["ann"], 3)
    assert path.read_bytes() == recorded


async def test_no_key_or_address_is_written_even_in_a_failure(server, path):
    agent = Agent(None, server.model(max_retries=0, extra_body={"token": "secret"}))
    server.error(401, f"Bad key {KEY}")
    server.reset()

    with journal(path):
        for _ in range(2):
            with pytest.raises(ProviderError):
                await agent.ask("Hi")

    assert path.read_text().count('"failure"') == 2
    assert [text for text in (KEY, "secret", "127.0.0.1") if text in path.read_text()] == []


@pytest.mark.parametrize("seed", range(3))
async def test_forks_get_their_own_replies_whatever_their_order(path, seed):
    async def branch(fork, item):
        vote = await fork.do_action(SelfConsistency(3).vote, prompt=item)
        return vote.samples, await fork.ask("next")

    async def propose(fork, state):
        return [await fork.fork().ask("idea") for _ in range(2)]

    async def evaluate(fork, state):
        return int((await fork.ask("score")).split()[-1]) % 7

    async def run(model):
        agent = Agent(None, model)
        search = await agent.do_action(TreeOfThought(propose=propose, evaluate=evaluate, breadth=2), "root")
        return await fan_out(agent, branch, ["same"] * 4), [(n.state, n.score) for n in search.frontier]

    with journal(path):
        first = await run(numbering(seed))
    header, *records = path.read_text().splitlines()
    random.Random(seed).shuffle(records)
    path.write_text("\n".join([header, *records]))

    with journal(path, live=False):
        assert await run(silent()) == first


@pytest.mark.parametrize("workers", [2, 8])
async def test_workers_may_fork_and_take_jobs_in_another_order(path, workers):
    async def run(model, jobs):
        async def work():
            while jobs:
                job = jobs.pop()
                results[job] = await agent.fork().ask(job)

        agent, results = Agent(None, model), {}
        async with anyio.create_task_group() as group:
            for _ in range(workers):
                group.start_soon(work)
        return results

    with journal(path):
        first = await run(numbering(), list("abcdefgh"))
    with journal(path, live=False):
        assert await run(silent(), list("hgfedcba")) == first


async def test_a_resumed_vote_asks_only_for_its_missing_sample():
    store = Memory()
    with journal(store):
        first = await Agent(None, numbering()).do_action(SelfConsistency(5).vote, prompt="old")
    lost = store.records.pop(0)["message"]["content"]

    with journal(store):
        second = await Agent(None, ScriptedModel(["new"])).do_action(SelfConsistency(5).vote, prompt="old")

    assert list(second.samples) == ["new" if sample == lost else sample for sample in first.samples]


@pytest.mark.parametrize("live", [True, False])
async def test_a_paused_sub_agent_replays_through_its_pause(path, live):
    async def run(model):
        clerk = Agent(None, model, name="clerk", tools=[paying(paid)])
        clerk.on(ToolStart, ToolStart.pause)
        agent = Agent(None, model, tools=[clerk.as_tool()])
        with pytest.raises(Paused):
            await agent.ask("Go")
        agent.approve(agent.pending[0].id)
        return await agent.do_action(react), agent.usage

    paid = []
    with journal(path):
        first = await run(ScriptedModel([ToolCall("c0", "clerk", {"prompt": "Pay"}), PAY, "Paid.", "Done."]))
    with journal(path, live=live):
        assert await run(silent()) == first
    assert paid == ["ann"]


async def test_one_saved_approval_loaded_twice_runs_once(path):
    agent = Agent(None, ScriptedModel([PAY]), tools=[paying(paid := [])])
    agent.on(ToolStart, ToolStart.pause)
    with pytest.raises(Paused):
        await agent.ask("Pay")
    agent.approve("c1")

    for model in (ScriptedModel(["Paid."]), silent()):
        with journal(path):
            assert await Agent.from_dict(agent.to_dict(), model=model, tools=agent.tools).do_action(react)

    assert paid == ["ann"]


async def test_a_later_turn_with_the_same_call_id_is_a_new_call(path):
    agent = Agent(None, ScriptedModel([PAY, "Paid."] * 2), tools=[paying(paid := [])])

    for _ in range(2):
        with journal(path):
            await agent.ask("Pay")

    assert paid == ["ann", "ann"]


async def test_the_text_loop_replays_and_listeners_get_the_tools_value(path):
    paid, results = [], []
    for replies in (['Action: pay\nAction Input: {"to": "ann"}', "Final Answer: Paid."], []):
        agent = Agent(None, ScriptedModel(replies), tools=[paying(paid)])
        agent.on(ToolEnd, lambda event: results.append((event.result, event.replayed)))
        with journal(path):
            assert await agent.do_action(react_text, prompt="Pay") == "Paid."

    assert (paid, results) == (["ann"], [({"paid": "ann"}, False), ({"paid": "ann"}, True)])


@pytest.mark.parametrize(("repeatable", "runs"), [(False, 1), (True, 2)])
async def test_an_unfinished_tool_runs_again_only_if_it_is_repeatable(repeatable, runs):
    store, flushed = Memory(), []

    @tool(repeatable=repeatable)
    async def pay(to: str):
        flushed.append(store.flushed)
        return "paid"

    with journal(store):
        await Agent(None, ScriptedModel([PAY, "Paid."]), tools=[pay]).ask("Pay")
    del store.records[2:]
    with journal(store):
        answer = await Agent(None, ScriptedModel(lambda sent: sent[-1].text), tools=[pay]).ask("Pay")

    assert (len(flushed), answer) == (runs, "paid" if repeatable else "interrupted, outcome unknown")
    assert flushed[0] == (0 if repeatable else 2)


async def test_a_failure_replays_offline_and_is_tried_again_live(path):
    for model, live in ((ScriptedModel([RateLimitError("Slow down.", status=429)]), True), (silent(), False)):
        with journal(path, live=live), pytest.raises(RateLimitError, match="Slow down") as caught:
            await Agent(None, model).ask("Hi")
        assert (caught.value.status, caught.value.retryable) == (429, True)

    for model, live in ((ScriptedModel(["Hello."]), True), (silent(), False)):
        with journal(path, live=live):
            assert await Agent(None, model).ask("Hi") == "Hello."


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("error", [ProviderError, ActionTimeoutError])
async def test_a_call_that_the_code_retried_is_not_paid_for_again(path, error, live):
    replies = iter([error, PAY, "Paid."])

    async def reply(messages):
        if (answer := next(replies)) is ActionTimeoutError:
            await anyio.sleep_forever()
        return answer

    async def run(model):
        agent = Agent(None, model, tools=[paying(paid)])
        assert agent.tools["pay"].schema
        try:
            return await agent.ask("Pay", timeout=5 if error is ProviderError or resuming else 0.2)
        except error:
            return await agent.ask("Pay")

    paid, resuming = [], False
    with journal(path):
        await run(ScriptedModel(reply))
    resuming = live
    with journal(path, live=live):
        assert await run(silent()) == "Paid."
    assert paid == ["ann"]


@pytest.mark.parametrize("fault", ["error", "vote", "slow model", "slow tool"])
@pytest.mark.filterwarnings("ignore:1 of")
async def test_a_failure_that_a_side_effect_followed_is_not_tried_again(path, fault):
    async def reply(messages):
        if messages[-1].text != "Hi":
            return PAY if messages[-1].text == "Pay" else "Done."
        if fault == "slow model":
            await anyio.sleep_forever()
        return next(greetings)

    async def run(model):
        agent = Agent(None, model, tools=[paying(paid), tool(anyio.sleep_forever, name="wait")])
        assert all(each.schema for each in agent.tools)
        action = SelfConsistency(3) if fault == "vote" else react
        with journal(path):
            with suppress(ProviderError, ActionTimeoutError):
                await agent.do_action(action, prompt="Hi", timeout=0.5 if "slow" in fault else None)
            await agent.ask("Pay")
        return list(agent.messages)

    paid = []
    greetings = iter([ToolCall("w", "wait") if fault == "slow tool" else ProviderError("busy"), "a", "a"])
    assert await run(ScriptedModel(reply)) == await run(silent())
    assert paid == ["ann"]


async def test_a_failure_beside_a_side_effect_is_tried_again(path):
    async def run(greeting):
        model = ScriptedModel(lambda sent: {"Hi": greeting, "Pay": PAY}.get(sent[-1].text, "Paid."))
        with journal(path):
            agent = Agent(None, model, tools=[paying(paid)])
            return await fan_out(agent, Agent.ask, ["Hi", "Pay"], return_exceptions=True)

    paid = []
    assert isinstance((await run(ProviderError("busy")))[0], ProviderError)
    assert (await run("Hello."), paid) == (["Hello.", "Paid."], ["ann"])


async def test_a_result_is_what_the_tool_returned_when_it_returned(path):
    async def run(*replies):
        async def add(item: str):
            cart.append(item)
            return cart

        cart = []
        agent = Agent(None, ScriptedModel(replies), tools=[add, tool(lambda: map(str, [1]), name="once")])
        with journal(path):
            await agent.ask("Go")
        return [message.text for message in agent.messages.filter("tool")]

    calls = [ToolCall("a", "add", {"item": "x"}), ToolCall("b", "add", {"item": "x"}), ToolCall("c", "once")]
    first = await run(calls, "Done.")
    assert (sorted(first), await run()) == (['["1"]', '["x","x"]', '["x"]'], first)


async def test_other_approved_arguments_are_not_answered_with_the_old_result(path):
    async def run(to):
        agent = Agent(None, ScriptedModel([PAY, "Paid."]), tools=[paying(paid)])
        agent.on(ToolStart, ToolStart.pause)
        with journal(path):
            with pytest.raises(Paused):
                await agent.ask("Pay")
            agent.approve("c1", {"to": to})
            return await agent.do_action(react)

    paid = []
    assert await run("bob") == await run("bob") == "Paid."
    with pytest.raises(ReplayError, match="other arguments"):
        await run("cy")
    assert paid == ["bob"]


@pytest.mark.parametrize("event", [ModelStart, ToolStart])
async def test_a_replay_costs_a_budget_what_the_run_did(server, path, event):
    async def run():
        judge = Agent(None, ScriptedModel(lambda _: "Fine."), name="judge")
        agent = Agent(None, server.model(), tools=[paying([])], budget=Budget(tokens=50_000))
        agent.on(event, lambda _: judge.fork().ask("Is this fine?"))
        with journal(path):
            await agent.ask("Pay")
        return agent.usage.to_dict(), agent.budget.spent.to_dict()

    server.reply(tool_calls=[PAY])
    server.reply("Paid.", usage=None)
    first = await run()
    assert (await run(), first[1]["output_tokens"] > 4096) == (first, True)


async def test_a_live_fork_cannot_spend_what_another_has_yet_to_replay():
    async def job(fork, name):
        for number in range(8):
            await fork.ask(f"{name}{number}")

    async def run(store, names):
        agent = Agent(None, ScriptedModel(lambda _: "x"), budget=Budget(requests=9))
        with journal(store):
            await fan_out(agent, job, names, return_exceptions=True)
        return agent.budget.spent.requests, len(agent.model.requests)

    assert await run(store := Memory(), ["a"]) == (8, 8)
    assert await run(store, ["a", "b"]) == (9, 1)


async def test_a_stream_that_is_read_ahead_stays_in_the_journal_and_may_outlive_it(path):
    for live in (True, False):
        judge = Agent(None, ScriptedModel(["Fine."] * 2 * live), name="judge")
        agent = Agent(None, ScriptedModel(["one two", "three"]))
        agent.on(ModelEnd, lambda _, judge=judge: judge.fork().ask("Is this fine?"))
        with journal(path, live=live):
            assert await anext(stream := await agent.do_action(stream_completion, prompt="a")) == "one "
            await agent.ask("b")
        assert [piece async for piece in stream] == ["two"]

    with journal(path):
        stream = await Agent(None, ScriptedModel(["four five"])).do_action(stream_completion, prompt="c")
    assert [piece async for piece in stream] == ["four ", "five"]


async def test_a_stream_that_was_left_early_replays_offline(server, path):
    server.reply(["One", " two", STALL])

    for live in (True, False):
        agent = Agent(None, server.model())
        with journal(path, live=live):
            async with await agent.do_action(stream_completion, prompt="Count") as stream:
                assert [await anext(stream), await anext(stream)] == ["One", " two"]

    assert len(server.requests) == 1


@pytest.mark.parametrize("live", [True, False])
async def test_replays_count_against_the_budget(path, live):
    async def run(model, requests):
        agent = Agent(None, model, budget=Budget(requests=requests))
        outcomes = await fan_out(agent, Agent.ask, ["a"] * 6, return_exceptions=True)
        assert agent.budget.spent.requests == requests
        return [None if isinstance(each, BudgetError) else each for each in outcomes]

    with journal(path):
        first = await run(numbering(), 3)
    with journal(path, live=live):
        assert await run(silent(), 3) == first
    with journal(path):
        more = await run(ScriptedModel(["new"]), 4)

    assert more.count("new") == 1
    assert [None if each == "new" else each for each in more] == first


async def test_a_budgets_lower_output_limit_is_no_part_of_the_key(path):
    with journal(path):
        await Agent(None, ScriptedModel(["Hello."]), budget=Budget(tokens=100)).ask("Hi")
    with journal(path, live=False):
        assert await Agent(None, silent(), budget=Budget(tokens=900)).ask("Hi") == "Hello."


async def test_embeddings_replay_and_are_charged(server, path):
    embedder = EmbeddingModel("openai:text-embedding-3-small", base_url=server.url, api_key=KEY)

    async def run(texts):
        agent = Agent(None, silent())
        inside = await agent.do_action(lambda _: embedder.embed(texts))
        return inside, await embedder.embed(["outside"]), agent.usage.requests, agent.usage.input_tokens

    with journal(path):
        first = await run(["one two", "three"])
    with journal(path, live=False):
        assert await run(["one two", "three"]) == first
        with pytest.raises(ReplayError, match="embedding"):
            await run(["other"])

    assert (first[2:], len(server.requests)) == ((1, 3), 2)


def form(field=None, description="Fill it in.", **more):
    field = field or {"type": "string", "enum": ["a"]}
    return Schema("form", description, {"type": "object", "properties": {"x": field}, **more})


async def fill(system="Be terse.", name="scripted", prompt="Hi", replies=(), **given):
    agent = Agent(system, ScriptedModel(replies, name=name), messages=[Message("user", prompt)])
    return (await agent.complete(**{"tools": [form()], "temperature": 0, **given})).text


@pytest.mark.parametrize(
    "change",
    [
        {"system": "Be kind."},
        {"name": "other"},
        {"prompt": "Hi "},
        {"prompt": ["Hi", Image(PNG)]},
        {"temperature": 1},
        {"tools": []},
        {"tools": [form(description="Another.")]},
        {"tools": [form({"type": "integer"})]},
        {"tools": [form({"enum": ["a", "b"]})]},
        {"tools": [form(required=["x"])]},
        {"tool_choice": "required"},
        {"output": int},
    ],
    ids=str,
)
async def test_offline_a_changed_request_is_a_miss(change):
    with journal(store := Memory()):
        await fill(replies=["Hello."])

    with journal(store, live=False), pytest.raises(ReplayError, match="no record"):
        await fill(**change)


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 0.0, "seed": None},
        {"prompt": ["Hi"]},
        {"tools": [form({"const": "a", "title": "X"}, "Fill\n  it in.", additionalProperties=False)]},
        {"tools": [form({"allOf": [{"$ref": "#/$defs/X"}]}, **{"$defs": {"X": {"enum": ["a"]}}})]},
    ],
)
async def test_the_same_request_spelled_another_way_replays(change):
    with journal(store := Memory()):
        await fill(replies=["Hello."])

    with journal(store, live=False):
        assert await fill(**change) == "Hello."


async def test_a_miss_inside_a_sub_agent_is_not_handed_to_the_model():
    def boss(model, system):
        return Agent(None, model, tools=[Agent(system, model, name="clerk").as_tool()])

    with journal(store := Memory()):
        await boss(ScriptedModel([ToolCall("c0", "clerk", {"prompt": "Hi"}), "a", "b"]), "Old.").ask("Go")
    del store.records[3:]

    with journal(store, live=False), pytest.raises(ReplayError, match="'Hi'"):
        await boss(silent(), "New.").ask("Go")


async def test_a_tool_does_not_run_if_its_start_cannot_be_written():
    class Full(Memory):
        def append(self, record):
            if record["kind"] == "start":
                raise OSError("No space left on device")

    with journal(Full()), pytest.raises(StorageError, match="No space"):
        await Agent(None, ScriptedModel([PAY]), tools=[paying(paid := [])]).ask("Pay")

    assert paid == []


async def test_a_torn_last_line_is_asked_again(path):
    async def run(*replies):
        with journal(path):
            agent = Agent(None, ScriptedModel(replies))
            return [await agent.ask("1"), await agent.ask("2")]

    await run("a", "b")
    path.write_bytes(path.read_bytes()[:-20])

    assert await run("c") == await run() == ["a", "c"]


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":4', "newer espy"),
        ("espy-journal", "espy-trace", "It is an espy trace"),
        ('{"kind"', '{"kind', "damaged at line 2"),
        ('"message"', '"massage"', "damaged at record 1: it lacks 'message'"),
        ('"kind":"start"', '"kind":"stort"', "no record is of the kind 'stort'"),
    ],
)
def test_a_bad_journal_is_named_and_left_unchanged(path, old, new, message, live):
    path.write_text(text := SAMPLE.read_text().replace(old, new, 1) + '{"torn')

    with pytest.raises(StorageError, match=message), journal(path, live=live):
        pass

    assert path.read_text() == text


def test_a_second_process_is_refused(path):
    program = "import sys, espy\nwith espy.journal(sys.argv[1]): pass"

    with journal(path):
        second = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)

    assert f"StorageError: The journal {path} is in use by another process" in second.stderr


@attrs.define
class Bill:
    to: str
    currency: Literal["EUR", "USD"]
    lines: list[int] | None = None


async def sample_run(model, embedder, paid):
    """The run that the sample recorded. Its keys are pinned: a change here needs a sample of its own."""
    clerk = Agent("You pay.", model, name="clerk", tools=[paying(paid)])
    agent = Agent("Be terse.", model, tools=[clerk.as_tool("clerk", "Ask the clerk.")])
    results = [await agent.ask(["Settle this, café.", Image(PNG)], output=Bill)]
    for fork in [agent.fork(), agent.fork()]:
        results.append((await fork.complete(temperature=1)).text)
    results.append([piece async for piece in await agent.do_action(stream_completion, prompt="Sum up.")])
    with pytest.raises(RateLimitError):
        await agent.complete()
    return [*results, (await embedder.embed(["bill"]))[0][:2], agent.usage.requests]


async def test_a_version_1_journal_replays(server):
    embedder = EmbeddingModel("openai-chat:test", base_url=server.url)

    with journal(SAMPLE, live=False):
        results = await sample_run(silent(), embedder, paid := [])

    assert results == [Bill("ann", "EUR"), "Heads", "Tails", ["All ", "paid."], [0.5, -1.0], 9]
    assert (paid, server.requests) == ([], [])


@settings(derandomize=True, max_examples=rounds(150, 400), deadline=None, database=None)
@given(mutated([json.loads(line) for line in SAMPLE.read_text().splitlines()[1:]]))
def test_damaged_records_open_or_are_refused_by_number(records):
    store = Memory(list(records))
    try:
        with journal(store):
            pass
    except StorageError as error:
        assert "damaged at record" in str(error)
    assert store.records == records


def calling(*names):
    """A model that calls each of these tools in turn, with new ids in every run."""

    def reply(messages):
        done = sum(message.role == "tool" for message in messages)
        return ToolCall(str(random.random()), names[done]) if done < len(names) else "done"

    return ScriptedModel(reply)


@pytest.mark.parametrize("repeatable", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.messages.push("A gold member.", role="system"),
        lambda agent: agent.tools.append(tool(lambda: 1, name="balance")),
        lambda agent: setattr(agent, "system", "You serve Ann."),
    ],
)
async def test_a_tool_that_changes_its_agent_makes_no_later_one_run_twice(
    path, change, repeatable, monkeypatch
):
    monkeypatch.setattr("espy._replay.drift.PATIENCE", 0.05)
    paid = []

    @tool(repeatable=repeatable)
    async def login(ctx: ToolContext):
        change(ctx.agent)

    async def run():
        with journal(path):
            tools = [login, tool(lambda: paid.append(1), name="pay")]
            return await Agent(None, calling("login", "pay"), tools=tools).ask("go")

    await run()
    if repeatable:
        assert await run() == "done"
    else:
        with (
            pytest.warns(UserWarning, match="login changed"),
            pytest.raises(ReplayError, match="pay was not run"),
        ):
            await run()
    assert paid == [1]


async def test_a_result_that_a_listener_rewrote_replays_as_it_was_shown(path):
    for live in (True, False):
        agent = Agent(None, calling("look"), tools=[tool(lambda: {"rows": (1, 2)}, name="look")])
        agent.on(ToolEnd, lambda event: setattr(event, "result", str(event.result)))
        with journal(path, live=live):
            await agent.ask("go")
        assert agent.messages[-2].text == "{'rows': (1, 2)}"


def test_a_journal_is_no_decorator(path):
    with pytest.raises(TypeError, match=r"with espy\.journal"):
        journal(path)(react)
    assert not path.exists()


async def version_2_run(model, paid):
    """The run that the version 2 sample recorded. Its keys are pinned, as the first sample's are."""

    async def today():
        return "Monday"

    clerk = Agent("You pay.", model, name="clerk", tools=[paying(paid)])
    agent = Agent("Be terse.", model, tools=[clerk.as_tool("clerk", "Ask the clerk.")])
    return await agent.ask(f"Settle this on {await recorded('day', today)}.")


async def test_a_version_2_journal_replays_and_knows_its_side_effects(path):
    paid = []
    with journal(SAMPLE.with_name("journal-v2.jsonl"), live=False):
        assert await version_2_run(silent(), paid) == "Settled."

    path.write_bytes(SAMPLE.with_name("journal-v2.jsonl").read_bytes())
    with journal(path):
        await Agent("Changed.", ScriptedModel([PAY, "Paid."]), tools=[paying(paid)]).ask("Pay ann")
    assert paid == []


def test_an_agent_made_in_the_block_is_journalled_in_a_thread_pool(tmp_path):
    paid = []

    def pay(to: str) -> str:
        """Pay."""
        paid.append(to)
        return "paid"

    def reply(said):
        return "done" if said[-1].role == "tool" else ToolCall("1", "pay", {"to": said[-1].text})

    for _ in range(2):
        with journal(tmp_path / "journal"), ThreadPoolExecutor(2) as pool:
            agent = Agent(None, ScriptedModel(reply), tools=[pay])
            answers = pool.map(lambda name, agent=agent: agent.fork().ask_sync(name), ["Ada", "Bo", "Cy"])
            assert list(answers) == ["done"] * 3
    assert sorted(paid) == ["Ada", "Bo", "Cy"]
    agent.ask_sync("Ada")  # The block has ended.
    assert len(paid) == 4


def test_a_scripts_journal_covers_an_agent_that_its_pools_thread_makes(tmp_path):
    model = ScriptedModel(lambda said: said[-1].text.upper())
    for _ in range(2):
        with journal(tmp_path / "journal"), ThreadPoolExecutor(2) as pool:
            assert list(pool.map(lambda text: Agent(None, model).ask_sync(text), "abc")) == ["A", "B", "C"]
    assert len(model.requests) == 3


def test_a_journal_leaves_alone_a_thread_that_was_running_before_it(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with journal(tmp_path / "journal"):
            pool.submit(lambda: scripted("Another's reply.").ask_sync("Hi")).result()
    assert "Another's" not in (tmp_path / "journal").read_text()


async def test_a_replay_waits_for_a_listener_that_goes_on_after_a_recorded_step(tmp_path):
    model = ScriptedModel(lambda said: said[-1].text)

    async def run(delays):
        jobs = iter("abc")

        async def note():
            return "A note."

        async def look_up(event):
            await espy.recorded("note", note)
            await anyio.sleep(delays.get(event.messages[-1].text, 0))

        async def work(fork, first):
            await fork.ask(first)
            for job in jobs:
                await fork.ask(job)

        with journal(tmp_path / "journal"):
            await fan_out(Agent(None, model, listeners=[(ModelStart, look_up)]), work, ["x", "y"])

    await run({"y": 0.2})
    paid = len(model.requests)
    await run({"x": 0.2})
    assert len(model.requests) == paid
