"""Each warning names the line of the user's code that led to it."""

import inspect
from pathlib import Path

import pytest

import espy
from espy import Agent, UnknownTriggerWarning, io_completion, stream_completion
from espy.batch import run_batch
from espy.flows import SelfConsistency, fan_out
from espy.testing import ScriptedModel


def place(warned):
    """The text of the line that the first warning names."""
    return Path(warned[0].filename).read_text().splitlines()[warned[0].lineno - 1].strip()


async def by_ask(agent, trigger):
    await agent.ask("Hi", trigger)


async def by_do_action(agent, trigger):
    await agent.do_action(io_completion, prompt="Hi", trigger=trigger)


async def by_ask_sync(agent, trigger):
    agent.ask_sync("Hi", trigger)


async def by_a_flow(agent, trigger):
    await agent.do_action(SelfConsistency(2), prompt="Hi", trigger=trigger)


async def by_a_stream(agent, trigger):
    await (await agent.do_action(stream_completion, prompt="Hi", trigger=trigger)).aclose()


async def by_events(agent, trigger):
    async with agent.events(io_completion, prompt="Hi", trigger=trigger) as events:
        async for _ in events:
            pass


async def by_fan_out(agent, trigger):
    await fan_out(agent, Agent.ask, ["Hi", "Ho"])


def first_line(way):
    return inspect.getsourcelines(way)[0][1].strip()


@pytest.mark.parametrize("way", [by_ask, by_do_action, by_ask_sync, by_a_flow, by_a_stream, by_events])
async def test_an_unknown_trigger_is_warned_of_at_the_users_line(way):
    with pytest.warns(UnknownTriggerWarning) as warned:
        await way(Agent(None, ScriptedModel(lambda messages: "4")), "typo")
    assert place(warned) == first_line(way)


@pytest.mark.parametrize("way", [by_ask, by_ask_sync, by_a_flow, by_events, by_fan_out])
async def test_a_dropped_param_is_warned_of_at_the_users_line(server, way):
    server.respond = lambda request: "4"
    with pytest.warns(UserWarning, match="has no stop") as warned:
        await way(Agent(None, server.model("openai", stop="END")), None)
    assert place(warned) == first_line(way)


async def test_a_batchs_warning_names_the_line_that_ran_it(server, tmp_path):
    server.respond = lambda request: "4"
    agent = Agent(None, server.model("openai", stop="END"))
    with pytest.warns(UserWarning, match="has no stop") as warned:
        await run_batch(Agent.ask, ["Hi"], tmp_path / "out.jsonl", agent=agent, progress=False)
    assert place(warned).startswith("await run_batch(")


def test_no_module_warns_in_another_way():
    sources = Path(espy.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "warnings.warn(" in path.read_text(encoding="utf-8")] == []
