"""A fork is freed as soon as nobody uses it. One that waited for the collector would slow a wide flow."""

import gc
import weakref

import pytest

from espy import Agent, Budget, ToolCall
from espy.testing import ScriptedModel


@pytest.fixture(autouse=True)
def no_collector():
    was_on = gc.isenabled()
    gc.disable()
    yield
    if was_on:
        gc.enable()


@pytest.mark.parametrize("options", [{}, {"budget": Budget(tokens=100_000)}], ids=["plain", "budget"])
async def test_a_fork_that_has_answered_is_freed_at_once(options):
    fork = Agent(None, ScriptedModel(["ok"]), **options).fork()
    assert await fork.ask("go") == "ok"
    gone = weakref.ref(fork)
    del fork
    assert gone() is None


async def test_a_fork_that_has_run_a_tool_is_freed_at_once():
    async def double(number: int) -> int:
        return 2 * number

    model = ScriptedModel([ToolCall("1", "double", {"number": 2}), "4"])
    fork = Agent(None, model, tools=[double]).fork()
    assert await fork.ask("go") == "4"
    gone = weakref.ref(fork)
    del fork
    assert gone() is None
