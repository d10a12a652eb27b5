import anyio
import pytest

from espy import (
    ActionTimeoutError,
    Agent,
    AuthError,
    Budget,
    BudgetError,
    Paused,
    ProviderError,
    ToolCall,
    ToolStart,
    react,
)
from espy.flows import fan_out
from espy.testing import ScriptedModel
from tests.flows.helpers import Gate, shuffled_model, ticks


async def test_results_keep_the_items_order_and_the_buffer_is_left_alone():
    agent = Agent(None, shuffled_model(lambda prompt, _: prompt.upper(), seed=1))
    agent.messages.push("Shout.")

    assert await fan_out(agent, Agent.ask, iter("abcdefgh")) == list("ABCDEFGH")

    assert [message.text for message in agent.messages] == ["Shout."]
    assert {len(request.messages) for request in agent.model.requests} == {2}
    assert agent.usage.requests == 8


async def test_all_items_run_at_once():
    gate = Gate(200)

    async def meet(fork, item):
        await gate.wait()
        return item

    assert await fan_out(Agent(None, ScriptedModel([])), meet, range(200)) == list(range(200))


async def test_forks_start_in_the_items_order():
    agent = Agent(None, ScriptedModel([str(n) for n in range(50)]))
    assert await fan_out(agent, Agent.ask, ["?"] * 50) == [str(n) for n in range(50)]


async def test_any_value_is_an_item_or_a_result():
    async def same(fork, item):
        return item

    items = [None, (), (1, 2), ValueError("only a value")]
    assert await fan_out(Agent(None, ScriptedModel([])), same, items) == items


async def test_no_items_give_no_results():
    assert await fan_out(Agent(None, ScriptedModel([])), Agent.ask, []) == []


async def test_one_text_is_not_taken_for_its_letters():
    with pytest.raises(TypeError, match="list of items"):
        await fan_out(Agent(None, ScriptedModel([])), Agent.ask, "hello")


async def test_an_error_cancels_the_others_and_comes_out_as_itself():
    async def reply(messages):
        return AuthError("bad key", status=401) if messages[-1].text == "b" else await anyio.sleep_forever()

    with pytest.raises(AuthError, match="bad key"):
        await fan_out(Agent(None, ScriptedModel(reply)), Agent.ask, ["a", "b", "c"])


async def test_nested_failures_never_make_a_group():
    async def fail(fork, item):
        raise KeyError(item)

    async def nest(fork, item):
        return await fan_out(fork, fail, [item, item + 1])

    with pytest.raises(KeyError):
        await fan_out(Agent(None, ScriptedModel([])), nest, [0, 10])


async def test_return_exceptions_puts_each_error_in_its_place():
    down = ProviderError("down", status=503)
    agent = Agent(None, ScriptedModel(["x", down, "z"]))
    assert await fan_out(agent, Agent.ask, ["a", "b", "c"], return_exceptions=True) == ["x", down, "z"]


async def test_paid_calls_finish_when_a_sibling_finds_the_budget_empty():
    finished = []

    async def reply(messages):
        await ticks(20)
        finished.append(messages[-1].text)
        return "done"

    with pytest.raises(BudgetError):
        await fan_out(Agent(None, ScriptedModel(reply), budget=Budget(requests=2)), Agent.ask, list("abcd"))
    assert sorted(finished) == ["a", "b"]


@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_a_pause_is_never_absorbed_and_its_fork_can_go_on(return_exceptions):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "paid"

    def reply(messages):
        return ToolCall(id="c1", name="pay", args={}) if messages[-1].text == "pay" else "done"

    agent = Agent(None, ScriptedModel(reply), tools=[pay])
    agent.on(ToolStart, lambda event: event.pause())
    with pytest.raises(Paused) as caught:
        await fan_out(agent, Agent.ask, ["chat", "pay"], return_exceptions=return_exceptions)
    assert not paid

    caught.value.agent.approve("c1")
    assert await caught.value.agent.do_action(react) == "done"
    assert paid == [1]


async def test_a_timeout_stops_every_fork_even_with_return_exceptions():
    stopped = []

    async def hang(fork, item):
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(item)

    async def spread(agent):
        return await fan_out(agent, hang, range(3), return_exceptions=True)

    with pytest.raises(ActionTimeoutError):
        await Agent(None, ScriptedModel([])).do_action(spread, timeout=0.05)
    assert sorted(stopped) == [0, 1, 2]


async def test_an_exit_comes_out_as_itself():
    class Exit(BaseException):
        pass

    async def leave(fork, item):
        raise Exit

    with pytest.raises(Exit):
        await fan_out(Agent(None, ScriptedModel([])), leave, [1, 2])
