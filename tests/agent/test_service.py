"""What a service needs of an agent: its user's data, approval on tools, and listeners that set outcomes."""

import asyncio
import functools
import logging
import pickle

import anyio
import attrs
import pytest

from espy import (
    ActionEnd,
    ActionTimeoutError,
    Agent,
    Message,
    ModelEnd,
    ModelStart,
    Paused,
    ProviderError,
    StepLimitError,
    Tool,
    ToolCall,
    ToolContext,
    ToolError,
    ToolStart,
    tool,
)
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.helpers import scripted, texts

REFUND = ToolCall("c1", "refund", {"order": 7})


@attrs.define
class User:
    name: str


@tool(approval=True)
def refund(order: int) -> str:
    return f"refunded {order}"


def sent(agent):
    return [message.text for message in agent.model.requests[-1].messages]


async def paused(*replies):
    agent = scripted(REFUND, *replies, tools=[refund])
    with pytest.raises(Paused):
        await agent.ask("Refund 7.")
    return agent


# Data and the system prompt


async def test_a_system_function_runs_before_each_call_and_a_save_holds_its_last_text():
    def rename(ctx: ToolContext[User], name: str) -> str:
        ctx.data.name = name
        return "ok"

    def system(agent):
        return f"You help {agent.data.name}."

    model = ScriptedModel([ToolCall("c", "rename", {"name": "Bo"}), "Done.", "Hi.", "Hi."])
    agent = Agent[User](system, model, tools=[rename], data=User("Ann"))
    await agent.ask("Call me Bo.")
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["name"]

    saved = agent.to_dict()
    await Agent.from_dict(saved, model=model).ask("Hi.")
    again = Agent.from_dict(saved, model=model, system=system, data=User("Cy"))
    assert again.to_dict()["system"] == "You help Bo."
    await again.ask("Hi.")
    assert [each.system[9:] for each in model.requests] == ["Ann.", "Bo.", "Bo.", "Cy."]


async def test_a_system_function_may_be_async_and_its_text_is_adopted():
    async def system(agent):
        return "Be brief."

    agent = Agent(system, ScriptedModel(["a", "a"]))
    await agent.do_action(SelfConsistency(2), prompt="Hi.")
    assert agent.to_dict()["system"] == "Be brief."
    with pytest.raises(TypeError, match="returns text, not int"):
        await Agent(lambda agent: 3, agent.model).ask("Hi.")


@pytest.mark.parametrize(("own", "seen"), [(None, "Ann"), (User("Bo"), "Bo")])
async def test_a_sub_agent_with_no_data_sees_its_callers(own, seen):
    helper = Agent(lambda agent: agent.data.name, ScriptedModel(["ok"]), name="helper", data=own)
    agent = scripted(
        ToolCall("c", "helper", {"prompt": "Hi."}), "Done.", tools=[helper.as_tool()], data=User("Ann")
    )
    await agent.ask("Go.")
    assert helper.model.requests[0].system == seen
    assert helper.data is own


# Approval


async def test_approval_needs_no_listener_and_resume_may_be_typed():
    agent = await paused("Done.", '{"name": "Ann"}')
    assert agent.pending == [REFUND]
    with pytest.raises(Paused):
        await agent.resume()
    agent.approve("c1")
    assert await agent.resume(output=User) == User("Ann")
    assert "refunded 7" in texts(agent)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda each: tool(each, description="Other."),
        Tool,
        functools.partial,
        lambda each: functools.wraps(each)(lambda order: each(order)),
    ],
)
async def test_approval_travels_with_a_wrapped_tool_into_a_sub_agent(wrap):
    clerk = scripted(REFUND, "Refunded.", tools=[wrap(refund)], name="clerk")
    agent = scripted(ToolCall("s", "clerk", {"prompt": "7"}), "Done.", tools=[clerk.as_tool()])
    with pytest.raises(Paused):
        await agent.ask("Refund 7.")
    agent.approve("c1")
    assert await agent.resume() == "Done."
    assert sent(clerk)[-1] == "refunded 7"


@pytest.mark.parametrize(
    ("args", "outcome"),
    [({"amount": 5}, "paid 5"), ({"amount": "500"}, None), ({}, None), ({"amount": "lots"}, "Invalid")],
)
async def test_an_approval_function_sees_the_values_that_the_tool_would(args, outcome):
    async def is_large(ctx, amount):
        return amount > ctx.data

    @tool(approval=is_large)
    def pay(ctx: ToolContext, amount: int = 1000, note: str = "") -> str:
        return f"paid {amount}"

    agent = scripted(ToolCall("c", "pay", args), "Done.", tools=[pay], data=100)
    if outcome is None:
        with pytest.raises(Paused):
            await agent.ask("Pay.")
    else:
        await agent.ask("Pay.")
        assert texts(agent)[2].startswith(outcome)


async def test_an_approval_function_sees_a_listeners_changes_and_fails_closed():
    runs = []
    pay = tool(
        lambda amount: runs.append(amount), name="pay", approval=lambda **args: 100 / args["amount"] < 1
    )
    agent = scripted(*[ToolCall("c", "pay", {"amount": 0})] * 2, tools=[pay])
    with pytest.raises(ZeroDivisionError):
        await agent.ask("Pay.")
    with pytest.raises(Paused):
        await agent.ask("Pay.", listeners=[(ToolStart, lambda event: event.args.update(amount=500))])
    assert runs == []
    with pytest.raises(TypeError, match="approval is"):
        tool(refund, approval="yes")


@pytest.mark.parametrize("result", ["refunded 7", "Denied: too old"])
async def test_a_kept_call_stays_pending_and_its_result_comes_after_resume(result):
    agent = await paused("Nine to five.", "Yes.", "Done.")
    assert await agent.ask("Opening hours?", keep_pending=True) == "Nine to five."
    assert "awaits approval" in sent(agent)[2]
    agent = Agent.from_dict(agent.to_dict(), model=agent.model, tools=[refund])
    assert agent.pending == [REFUND]
    with pytest.raises(Paused):
        await agent.resume()

    agent.approve("c1") if result == "refunded 7" else agent.deny("c1", "too old")
    assert await agent.ask("Sure?", keep_pending=True) == "Yes."
    before = list(agent.messages)
    assert await agent.resume() == "Done."
    assert agent.messages[: len(before)] == before
    assert agent.messages[-3].tool_calls == (REFUND,)
    assert sent(agent)[-1] == result
    assert agent.pending == []


async def test_a_plain_prompt_refuses_a_kept_call_and_a_failure_restores_it():
    agent = await paused(ProviderError("down"), "a", ProviderError("down"), "b")
    with pytest.raises(ProviderError):
        await agent.ask("One?", keep_pending=True)
    assert texts(agent) == ["Refund 7.", ""]
    await agent.ask("One?", keep_pending=True)
    with pytest.raises(ProviderError):
        await agent.ask("Two?")
    assert agent.pending == [REFUND]
    await agent.ask("Two?")
    assert agent.pending == []
    assert "moved on" in sent(agent)[2]


async def test_other_tools_run_and_pause_beside_a_kept_call():
    same_id = ToolCall("c1", "refund", {"order": 8})
    agent = await paused(ToolCall("h", "hours"), "Nine.", same_id, "One is done.", "Both are done.")
    agent.tools.append(tool(lambda: "9-5", name="hours"))
    assert await agent.ask("Hours?", keep_pending=True) == "Nine."
    with pytest.raises(Paused):
        await agent.ask("Refund 8 too.", keep_pending=True)
    first, second = agent.pending

    both = agent.fork()
    both.model = ScriptedModel(["Done."])
    both.deny(first.id, "a")
    both.deny(second.id, "b")
    await both.resume()
    assert sent(both)[-2:] == ["Denied: a", "Denied: b"]

    agent.approve(first.id)
    assert await agent.resume(keep_pending=True) == "One is done."
    assert agent.pending == [second]
    agent.approve(second.id)
    await agent.resume()
    assert [text for text in texts(agent) if text.startswith("refunded")] == ["refunded 7", "refunded 8"]


async def test_a_kept_call_survives_a_stream_a_flow_and_a_pickle():
    agent = await paused("a b", "c")

    @agent.around("fork")
    async def on_a_fork(agent, action):
        fork = agent.fork()
        answer = await action(fork)
        agent.adopt(fork)
        return answer

    assert [piece async for piece in await agent.ask_stream("One?", keep_pending=True)] == ["a ", "b"]
    assert await agent.ask("Two?", "fork", keep_pending=True) == "c"
    on_a_fork.remove()
    agent.tools = []
    assert pickle.loads(pickle.dumps(agent)).pending == [REFUND]


# Tools


def slow_payer(started):
    @tool(shield=True)
    async def pay():
        started.set()
        await anyio.sleep(0.3)
        return "paid"

    return scripted(ToolCall("c", "pay"), "Done.", tools=[pay])


async def test_a_shielded_call_finishes_and_its_result_is_kept():
    started = anyio.Event()
    agent = slow_payer(started)
    async with anyio.create_task_group() as group:
        group.start_soon(agent.ask, "Pay.")
        await started.wait()
        group.cancel_scope.cancel()
    assert texts(agent) == ["Pay.", "", "paid"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_shield_holds_against_asyncios_own_cancellation():
    started = anyio.Event()
    agent = slow_payer(started)
    task = asyncio.create_task(agent.ask("Pay."))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert texts(agent) == ["Pay.", "", "paid"]


async def test_a_shielded_call_still_has_its_own_timeout():
    stuck = tool(anyio.sleep_forever, shield=True, timeout=0.3)
    assert stuck.schema.name == "sleep_forever"
    agent = scripted(ToolCall("c", "sleep_forever"), "Done.", tools=[stuck])
    with pytest.raises(ActionTimeoutError):
        await agent.ask("Wait.", timeout=0.2)
    assert "timed out after 0.3 s" in texts(agent)[-1]


async def test_a_crash_is_logged_with_its_traceback_and_a_tool_error_is_not(caplog):
    def crash():
        return {}["order"]

    def decline():
        raise ToolError("No such order.")

    agent = scripted([ToolCall("a", "crash"), ToolCall("b", "decline")], "Sorry.", tools=[crash, decline])
    assert await agent.ask("Go.") == "Sorry."
    [record] = caplog.records
    assert (record.name, record.levelno) == ("espy", logging.ERROR)
    assert 'return {}["order"]' in caplog.text


async def test_ask_takes_max_steps():
    agent = Agent(None, ScriptedModel(lambda messages: ToolCall("c", "f")), tools=[tool(lambda: 1, name="f")])
    with pytest.raises(StepLimitError, match="max_steps=60"):
        await agent.ask("Go.", max_steps=30)
    assert agent.usage.requests == 30


# Listeners


async def test_a_listener_picks_the_model_for_one_request():
    agent = scripted("own")
    other = ScriptedModel(["other"], name="other")
    names = []
    agent.on(ModelStart, lambda event: len(event.messages) == 1 and setattr(event, "model", other))
    agent.on(ModelStart, lambda event: names.append(event.model))
    agent.on(ModelEnd, lambda event: names.append(event.model))
    assert [await agent.ask("a"), await agent.ask("b")] == ["other", "own"]
    assert names == ["other", "other", "scripted", "scripted"]


async def test_a_listener_replaces_a_reply_and_so_its_tool_calls():
    given = Message("assistant", "Not that.")
    agent = scripted(REFUND, tools=[refund])
    agent.on(ModelEnd, lambda event: setattr(event, "message", given))
    assert await agent.ask("Refund 7.") == "Not that."
    assert texts(agent) == ["Refund 7.", "Not that."]
    assert agent.usage.requests == 1


async def test_a_listener_replaces_a_result():
    agent = scripted("quiet", '{"name": "Ann"}')
    agent.on(ActionEnd, lambda event: setattr(event, "result", [event.result]))
    assert await agent.ask("Hi.") == ["quiet"]
    assert texts(agent) == ["Hi.", "quiet"]
    growing = await agent.ask_stream("Who?", output=User)
    assert [each async for each in growing][-1] == {"name": "Ann"}
    assert growing.value == [User("Ann")]
