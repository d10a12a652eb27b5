"""What holds alike for `SelfConsistency`, `BestOfN`, `Refine` and `Cascade`."""

import itertools
import json
from functools import partial

import pytest

from espy import (
    Agent,
    AuthError,
    Budget,
    BudgetError,
    Image,
    Message,
    Paused,
    ProviderError,
    ToolCall,
    ToolStart,
    function_completion,
    io_completion,
    react,
    stream_completion,
    tool,
)
from espy.batch import run_batch
from espy.flows import BestOfN, Cascade, Chain, Refine, SelfConsistency, fan_out
from espy.testing import ScriptedModel
from tests.flows.helpers import texts


def approving(verdict, hook):
    async def function(fork, result):
        if hook:
            await hook(fork)
        return verdict

    return function


FLOWS = {
    "vote": lambda model, action, hook: SelfConsistency(2, action, weight=approving(1, hook)),
    "best": lambda model, action, hook: BestOfN(2, approving(1, hook), action),
    "refine": lambda model, action, hook: Refine(approving(None, hook), 2, action),
    "cascade": lambda model, action, hook: Cascade([model, model], approving(True, hook), action),
}


@pytest.fixture(params=FLOWS)
def make(request):
    return lambda agent, action=io_completion, hook=None: FLOWS[request.param](agent.model, action, hook)


def answering(reply, **options):
    return Agent(None, ScriptedModel(reply if callable(reply) else lambda messages: reply), **options)


def shout(messages):
    return messages[-1].text.upper()


def look_then_answer(messages):
    return "done" if messages[-1].role == "tool" else ToolCall("c1", "look")


async def test_args_that_the_action_cannot_take_are_the_prompt(make):
    picture = Image.from_url("https://example.com/a.png")
    for prompt in ("hi", ["hi", picture], Message("user", "hi")):
        agent = answering(shout)
        assert await agent.do_action(make(agent), prompt) == "HI"
        assert texts(agent.messages) == ["hi", "HI"]
    assert await fan_out(agent, make(agent), ["a", "b"]) == ["A", "B"]
    assert await agent.do_action(Chain(make(agent), "{input}!"), "c") == "C!"
    with pytest.raises(TypeError, match=r"must be a prompt, not \{'q': 1\}"):
        await agent.do_action(make(agent), {"q": 1})


async def test_it_gives_typed_values_as_an_action_and_as_a_listener(make):
    agent = answering('{"value": 7}')
    assert await agent.do_action(make(agent, function_completion), int, prompt="a") == 7
    assert await agent.do_action(make(agent, partial(function_completion, target=int)), "b") == 7
    agent.around("flow", make(agent))
    assert await agent.ask("c", "flow", output=int) == 7
    assert texts(agent.messages.filter("user")) == ["a", "b", "c"]
    assert len(agent.messages) == 6


async def test_it_runs_repeatable_tools_and_refuses_others_before_any_call(make):
    agent = answering(look_then_answer, tools=[tool(name="look")(lambda: "seen")])
    with pytest.raises(ValueError, match="repeatable"):
        await agent.do_action(make(agent, react), "?")
    assert agent.model.requests == []

    agent.tools = [tool(name="look", repeatable=True)(lambda: "seen")]
    await agent.do_action(make(agent, react), "?")
    assert texts(agent.messages) == ["?", "", "seen", "done"]


async def test_a_pause_is_left_on_the_agent_itself(make):
    agent = answering(look_then_answer, tools=[tool(name="look", repeatable=True)(lambda: "seen")])
    agent.on(ToolStart, lambda event: event.pause())
    with pytest.raises(Paused) as caught:
        await agent.do_action(make(agent, react), "?")
    assert caught.value.agent is agent
    agent.approve("c1")
    await agent.do_action(react)
    assert texts(agent.messages) == ["?", "", "seen", "done"]


async def test_what_a_checker_asks_the_model_is_paid_for_but_not_kept(make):
    agent = answering(shout)
    await agent.do_action(make(agent, hook=lambda fork: fork.ask("right?")), "hi")
    assert texts(agent.model.requests[-1].messages) == ["hi", "HI", "right?"]
    assert (texts(agent.messages), agent.usage.requests) == (["hi", "HI"], len(agent.model.requests))


async def test_a_checker_that_raises_is_named_and_the_buffer_is_kept(make):
    async def broken(fork):
        raise KeyError("bug")

    agent = answering(shout, messages=[Message("user", "old")])
    flow = make(agent, hook=broken)
    for run in (partial(agent.do_action, flow), partial(flow, agent)):
        with pytest.raises(KeyError, match=r"(?s)bug.*raised this, for the result 'HI'"):
            await run("hi")
        assert texts(agent.messages) == ["old"]


@pytest.mark.parametrize("error", [ProviderError, AuthError, BudgetError])
async def test_with_nothing_to_return_the_error_is_raised(make, error):
    agent = answering(lambda messages: error(), budget=Budget(requests=0 if error is BudgetError else 9))
    with pytest.raises(error):
        await agent.do_action(make(agent), "?")
    assert list(agent.messages) == []


async def test_a_stream_is_refused(make):
    agent = answering("a")
    with pytest.raises(TypeError, match="streams"):
        await agent.do_action(make(agent, stream_completion), "?")
    assert list(agent.messages) == []


async def test_any_flow_nests_in_any_other():
    for outer, inner in itertools.product(FLOWS.values(), repeat=2):
        agent = answering(shout)
        flow = outer(agent.model, inner(agent.model, io_completion, None), None)
        assert await agent.do_action(flow, "hi") == "HI"
        assert texts(agent.messages) == ["hi", "HI"]


async def test_each_refine_of_a_best_of_n_keeps_its_feedback_to_itself():
    agent = answering(lambda messages: "x" * len(messages))
    refine = Refine(lambda fork, text: None if len(text) > 4 else "longer")
    assert await agent.do_action(BestOfN(3, lambda fork, text: len(text), refine), "?") == "xxxxx"
    assert (texts(agent.messages), agent.usage.requests) == (["?", "xxxxx"], 9)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_is_a_batchs_action(make, tmp_path, anyio_backend):
    agent = answering(shout)
    await run_batch(make(agent), ["a", "b"], output=tmp_path / "out.jsonl", agent=agent)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert sorted(row["result"] for row in rows) == ["A", "B"]
