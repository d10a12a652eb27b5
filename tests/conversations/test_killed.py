"""Real processes that are killed or frozen while they hold a conversation."""

import multiprocessing
import os
import signal
import subprocess
import sys

import anyio
import pytest

from tests.conversations import killing
from tests.conversations.test_store import say, stored

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

HOLDER = """
import sys, anyio
from espy import Agent
from espy.conversations import Conversations
from espy.testing import ScriptedModel

async def main():
    store = Conversations(sys.argv[1], lease=float(sys.argv[2]))
    async with store.open("ann", Agent(None, ScriptedModel(["kept", "late"]))) as chat:
        print(await chat.ask("a"), flush=True)
        input()
        await chat.ask("b")

anyio.run(main)
"""


def holder(address, lease):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", HOLDER, address, str(lease)], text=True, **pipes)


def test_a_dead_holder_frees_it_without_waiting_for_its_lease(store, address):
    with holder(address, lease=3600) as process:
        assert process.stdout.readline() == "kept\n"
        process.kill()
        assert anyio.run(stored, store, "ann") == ["a", "kept"]


@pytest.mark.parametrize("address", ["postgres"], indirect=True)
def test_a_frozen_holder_loses_it_and_can_write_nothing(store, address):
    with holder(address, lease=0.5) as process:
        assert process.stdout.readline() == "kept\n"
        process.send_signal(signal.SIGSTOP)
        try:
            anyio.run(say, store, "ann", "c")
        finally:
            process.send_signal(signal.SIGCONT)
        assert "another holder" in process.communicate("\n")[1]
    assert anyio.run(stored, store, "ann") == ["a", "kept", "c", "re c"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_store_works_on_both_sides_of_a_fork(store):
    anyio.run(say, store, "ann", "a")
    child = multiprocessing.get_context("fork").Process(target=anyio.run, args=(say, store, "ann", "b"))
    child.start()
    child.join()
    anyio.run(say, store, "ann", "c")
    assert anyio.run(stored, store, "ann")[::2] == ["a", "b", "c"]


def test_a_few_kills_break_no_promise(address, tmp_path):
    counts = killing.run(address, tmp_path / "log", processes=3, kills=8)
    assert counts["finished"]
    assert counts["paid"]
