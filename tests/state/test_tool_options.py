"""`sequential=` and `enabled=`."""

import functools

import anyio
import pytest

from espy import (
    ActionCancelledError,
    Event,
    Paused,
    Signal,
    ToolContext,
    ToolEnd,
    ToolStart,
    react_text,
    tool,
)
from tests.helpers import scripted
from tests.state.helpers import call, note, offered, results


def step(log, name, **options):
    async def run(turns: int = 0):
        log.append(f"{name} begins")
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        log.append(f"{name} ends")
        return name

    return tool(run, name=name, **{"sequential": True, **options})


async def test_sequential_calls_run_in_the_replys_order_beside_the_others():
    log = []
    tools = [step(log, "a"), step(log, "b"), step(log, "free", sequential=False)]
    agent = scripted([call("b", turns=20), call("free"), call("a")], "Done.", tools=tools)
    await agent.ask("Go.")
    assert [line for line in log if "free" not in line] == ["b begins", "b ends", "a begins", "a ends"]
    assert log.index("free ends") < log.index("b ends")
    assert results(agent) == ["b", "free", "a"]


async def test_a_call_whose_turn_never_came_is_not_reported_as_perhaps_run():
    signal = Signal()
    log, events = [], []

    @tool(sequential=True)
    async def stop():
        signal.cancel()
        await anyio.sleep_forever()

    agent = scripted(
        [call("stop"), call("a")], tools=[stop, step(log, "a")], listeners=[(Event, events.append)]
    )
    with pytest.raises(ActionCancelledError):
        await agent.ask("Go.", cancel=signal)
    assert log == [] and [text[:7] for text in results(agent)] == ["interru", "Not run"]
    assert [type(each) for each in events if isinstance(each, ToolStart | ToolEnd)].count(ToolEnd) == 2


async def test_no_sequential_call_overtakes_a_paused_one():
    log = []
    tools = [step(log, "a", approval=True), step(log, "b", approval=True), step(log, "c")]
    agent = scripted([call("a"), call("b"), call("c")], "Done.", tools=tools)
    with pytest.raises(Paused):
        await agent.ask("Go.")
    first, second = agent.pending
    agent.approve(second.id)
    with pytest.raises(Paused):
        await agent.resume()
    assert (log, agent.pending) == ([], [first])
    agent.approve(first.id)
    await agent.resume()
    assert log == ["a begins", "a ends", "b begins", "b ends"]
    assert results(agent)[2].startswith("Not run: an earlier call")


def switch(ctx: ToolContext, on: bool):
    ctx.agent.state["on"] = on


def lamp(log, **options):
    return step(log, "lamp", enabled=lambda agent: agent.state.get("on"), **options)


async def test_a_tool_is_offered_and_runs_only_while_enabled():
    log = []
    off_and_use = [call("switch", on=False), call("lamp")]
    replies = [call("lamp"), call("switch", on=True), call("lamp"), off_and_use, "Done."]
    agent = scripted(*replies, tools=[tool(switch, sequential=True), lamp(log)])
    await agent.ask("Go.")
    assert ["lamp" in offered(each) for each in agent.model.requests] == [False, False, True, True, False]
    assert log == ["lamp begins", "lamp ends"]
    assert results(agent)[0].endswith("The tools are: switch.") and "not available" in results(agent)[-1]


async def test_an_approved_call_does_not_run_once_its_tool_is_disabled():
    log = []
    agent = scripted(call("lamp"), "Done.", tools=[lamp(log, approval=True)], state={"on": True})
    with pytest.raises(Paused):
        await agent.ask("Go.")
    agent.approve(agent.pending[0].id)
    agent.state["on"] = False
    await agent.resume()
    assert log == [] and "not available" in results(agent)[0]


async def test_react_text_offers_a_tool_from_the_step_after_it_is_enabled():
    log = []
    replies = [
        'Action: switch\nAction Input: {"on": true}',
        "Action: lamp\nAction Input: {}",
        "Final Answer: lit",
    ]
    agent = scripted(*replies, tools=[switch, lamp(log)])
    assert await agent.do_action(react_text, prompt="Go.") == "lit"
    assert "lamp" not in agent.model.requests[0].system and log


async def test_a_disabled_tool_with_side_effects_does_not_stop_a_speculative_fork():
    assert await scripted("Fine.", tools=[lamp([])]).fork(speculative=True).ask("Go.") == "Fine."


def test_a_tool_keeps_both_options_when_it_is_wrapped():
    inner = tool(note, enabled=bool)
    for outer in (tool(inner, name="other"), tool(functools.partial(inner, task="x"))):
        assert (outer.sequential, outer.enabled) == (True, bool)


async def test_an_async_rule_is_refused_since_it_would_always_be_true():
    async def rule(agent):
        return False

    with pytest.raises(TypeError, match="sync"):
        tool(note, enabled=rule)
    with pytest.raises(TypeError, match="sync"):
        await scripted(tools=[tool(note, enabled=lambda agent: rule(agent))]).ask("Go.")
