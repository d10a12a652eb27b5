"""What a forked process, a closed event loop and Ctrl-C leave behind."""

import asyncio
import copy
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref

import anyio
import pytest

from espy import Agent, Budget, BudgetError, StorageError, ToolCall, journal, stream_completion
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted


def in_child(work):
    """What `work` returns or raises in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main():
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=main)
    child.start()
    try:
        assert receiver.poll(30), "The child hangs."
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def ask_another():
    return Agent(None, ScriptedModel(["label"])).ask_sync("Hi")


@pytest.mark.parametrize("journaled", [False, True])
async def test_a_sync_tool_can_ask_in_a_forked_process(tmp_path, journaled):
    def label() -> str:
        return in_child(ask_another)

    model = ScriptedModel(
        lambda messages: messages[-1].text if messages[-1].role == "tool" else ToolCall("1", "label")
    )
    agent = Agent(None, model, tools=[label])
    if not journaled:
        assert await agent.ask("Go.") == "label"
        return
    with journal(tmp_path / "journal"):
        assert await agent.ask("Go.") == "label"


def test_a_child_has_none_of_its_parents_turns_or_holds():
    parent = os.getpid()
    entered = threading.Event()
    leave = threading.Event()

    async def reply(messages):
        entered.set()
        while os.getpid() == parent and not leave.is_set():
            await anyio.sleep(0.005)
        return "ok"

    agent = Agent(None, ScriptedModel(reply), budget=Budget(concurrency=1))
    busy = threading.Thread(target=agent.ask_sync, args=("First",))
    busy.start()
    try:
        entered.wait()
        assert in_child(lambda: agent.ask_sync("Second")) == "ok"
        pickled = pickle.dumps(agent.budget)
        assert in_child(lambda: scripted("ok", budget=pickle.loads(pickled)).ask_sync("Third")) == "ok"
    finally:
        leave.set()
        busy.join()
    assert agent.budget.spent.requests == 1


def test_a_child_cannot_write_to_its_parents_journal_but_can_open_its_own(tmp_path):
    def with_own_journal():
        with journal(tmp_path / "own"):
            return ask_another()

    with journal(tmp_path / "journal"):
        ask_another()
        before = (tmp_path / "journal").read_bytes()
        error = in_child(ask_another)
        assert in_child(with_own_journal) == "label"
    assert isinstance(error, StorageError)
    assert "a journal of its own" in str(error)
    assert (tmp_path / "journal").read_bytes() == before


def test_a_child_that_outlives_a_killed_parent_does_not_keep_its_journal_locked(tmp_path):
    program = (
        "import os, sys, espy\n"
        "with espy.journal(sys.argv[1]):\n"
        "    if os.fork():\n"
        "        os.kill(os.getpid(), 9)\n"
        "    print('ready', flush=True)\n"
        "    sys.stdin.read()\n"
        "    os._exit(0)\n"
    )
    command = [sys.executable, "-c", program, tmp_path / "journal"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert parent.wait() == -signal.SIGKILL
        with journal(tmp_path / "journal"):
            assert ask_another() == "label"


@pytest.mark.parametrize("closes_first", [True, False])
def test_a_stream_on_a_closed_loop_gives_back_its_turn_and_its_slot(closes_first, anyio_backend):
    agent = Agent(None, ScriptedModel(lambda messages: "one two three"), budget=Budget(concurrency=1))
    loop = asyncio.new_event_loop()
    stream = loop.run_until_complete(agent.do_action(stream_completion, prompt="Lost"))
    loop.run_until_complete(anext(stream))
    closer = threading.Timer(0 if closes_first else 0.2, loop.close)
    closer.start()
    if closes_first:
        closer.join()

    async def ask_again():
        await Agent(None, agent.model, budget=agent.budget).ask("Other", timeout=30)
        await agent.ask("Again", timeout=30)

    anyio.run(ask_again, backend=anyio_backend)
    closer.join()
    assert [message.text for message in agent.messages] == ["Again", "one two three"]


CTRL_C_AT_EACH_LINE = """
import signal, sys, trio
from espy import Agent, Budget
from espy.testing import ScriptedModel

def interrupted_at(target):
    agent = Agent(None, ScriptedModel(lambda messages: "ok"), budget=Budget(concurrency=1))
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        if "espy" not in frame.f_globals["__name__"]:
            return None
        lines += event == "line"
        if lines == target and event == "line":
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return count

    async def work():
        sys.settrace(count)
        await agent.ask("Hi")

    try:
        trio.run(work)
    except KeyboardInterrupt:
        pass
    sys.settrace(None)
    trio.run(lambda: agent.ask("Again", timeout=10))
    return lines >= target

target = 1
while interrupted_at(target):
    target += 1
print(target)
"""


@pytest.mark.soak
def test_ctrl_c_on_trio_leaves_nothing_held_at_whichever_line_it_lands():
    result = subprocess.run([sys.executable, "-c", CTRL_C_AT_EACH_LINE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 100


def test_a_budget_that_limits_spending_is_refused_in_another_process():
    agent = echoing(budget=Budget(requests=3))
    unlimited = echoing(budget=Budget(concurrency=1))
    refusal = in_child(lambda: agent.ask_sync("Hi"))
    assert isinstance(refusal, BudgetError) and "Conversations.budget()" in str(refusal)
    assert in_child(lambda: echoing(budget=Budget(requests=3)).ask_sync("Hi")) == "re Hi"
    assert in_child(lambda: unlimited.ask_sync("Hi")) == "re Hi"


def test_a_deep_copy_of_an_agent_spends_from_the_same_budget():
    agent = echoing(budget=Budget(requests=1))
    copy.deepcopy(agent).ask_sync("Hi")
    with pytest.raises(BudgetError):
        agent.ask_sync("Hi")


def test_each_process_has_a_trace_of_its_own_though_the_agent_was_made_before(tmp_path, monkeypatch):
    monkeypatch.setenv("ESPY_TRACE", str(tmp_path / "{pid}.jsonl"))
    agent = echoing()
    pid = in_child(lambda: agent.ask_sync("In the child.") and os.getpid())
    assert "In the child." in (tmp_path / f"{pid}.jsonl").read_text()


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_event_loop_that_was_never_closed_is_not_kept_alive(server):
    server.reply("ok")
    loop = asyncio.new_event_loop()
    loop.run_until_complete(Agent(None, server.model()).ask("Hi"))
    held = weakref.ref(loop)
    del loop
    for _ in range(3):  # Finalizers hold it through the first collection.
        gc.collect()
    assert held() is None


def test_the_copies_of_a_budget_in_one_process_keep_one_account():
    pickled = pickle.dumps(Budget(requests=1))
    first = pickle.loads(pickled)
    echoing(budget=first).ask_sync("Hi")
    for other in (pickle.loads(pickled), copy.copy(first)):
        with pytest.raises(BudgetError):
            echoing(budget=other).ask_sync("Hi")
