"""A listener that guards a tool or a reply fails closed, and the model is told the truth."""

from contextlib import suppress

import anyio
import attrs
import pytest

from espy import ModelEnd, ModelStart, Paused, ToolCall, ToolEnd, react_text, tool
from tests.helpers import edited, scripted, texts
from tests.loopback import WIRES
from tests.providers.driving import agent_on, results


def note() -> str:
    """Read the note."""
    return "card 4242"


def bank(*replies):
    """An agent with the tools `note` and `wipe`. `agent.data` has an entry for each time that `wipe` ran."""
    ran = []

    def wipe() -> str:
        """Wipe the disk."""
        ran.append(1)
        return "wiped"

    return scripted(*replies, tools=[note, wipe], data=ran)


def hide_wipe(event):
    event.tools = [each for each in event.tools if each.name != "wipe"]


async def test_a_tool_that_a_listener_hid_neither_runs_nor_is_named():
    agent = bank([ToolCall("1", "wipe"), ToolCall("2", "nothing")], "ok")
    agent.on(ModelStart, hide_wipe)
    await agent.ask("Go.")
    assert agent.data == []
    assert results(agent) == [f"Unknown tool {name!r}. The tools are: note." for name in ("wipe", "nothing")]


async def test_a_hidden_tool_does_not_run_in_a_loop_of_plain_text_either():
    agent = bank("Action: wipe\nAction Input: {}", "Final Answer: ok")
    agent.on(ModelStart, hide_wipe)
    assert await agent.do_action(react_text, prompt="Go.") == "ok"
    assert agent.data == []
    assert "Wipe the disk" not in repr(agent.model.requests)


@pytest.mark.parametrize("options", [{"tools": []}, {"tool_choice": "none"}], ids=["no tools", "none"])
async def test_a_tool_that_your_own_action_did_not_offer_does_not_run(options):
    async def action(agent):
        reply = await agent.complete(**{"tools": agent.tools, **options})
        agent.messages.push(reply)
        await agent.run_tools(reply.tool_calls)

    agent = bank(ToolCall("1", "wipe"))
    await agent.do_action(action, prompt="Go.")
    assert agent.data == []


@pytest.mark.parametrize("failure", ["raises", "is cancelled"])
async def test_a_result_is_withheld_if_its_redactor_does_not_finish(failure):
    agent = bank(ToolCall("1", "note"), "ok")

    async def redact(event):
        if failure == "raises":
            raise LookupError
        scope.cancel()
        await anyio.sleep_forever()

    agent.on(ToolEnd, redact)
    with anyio.CancelScope() as scope, suppress(LookupError):
        await agent.ask("Go.")
    await agent.ask("And?")
    [result] = [each.text for each in agent.model.requests[-1].messages if each.role == "tool"]
    assert result.startswith("The tool ran, but its result was withheld")


async def test_text_in_place_of_a_reply_replaces_only_its_text():
    agent = bank(["My card is 4242.", ToolCall("1", "wipe")], "ok")

    @agent.on(ModelEnd)
    def redact(event):
        event.message = event.message.text.replace("4242", "****")

    assert await agent.ask("Go.") == "ok"
    assert (agent.data, texts(agent)) == ([1], ["Go.", "My card is ****.", "wiped", "ok"])


@pytest.mark.parametrize("wire", [*WIRES, "gemini"])
async def test_redacted_text_does_not_go_back_in_an_echo(server, wire):
    server.reply("My card is 4242.", reasoning="Hm.")
    server.reply("ok")
    agent = agent_on(server, wire)
    agent.on(ModelEnd, lambda event: setattr(event, "message", "Redacted."))
    await agent.ask("Go.")
    await agent.ask("And?")
    assert "4242" not in str(server.requests[1].body)


@pytest.mark.parametrize(("amount", "told"), [(5, edited(amount=5)), (900, "")], ids=["other", "the same"])
async def test_the_model_is_told_of_other_arguments_that_were_approved(amount, told):
    @tool(approval=True)
    def pay(amount: int) -> str:
        """Pay."""
        return "paid"

    agent = scripted(ToolCall("1", "pay", {"amount": 900}), "ok", tools=[pay])
    with pytest.raises(Paused):
        await agent.ask("Go.")
    agent.approve("1", {"amount": amount})
    await agent.resume()
    assert agent.model.requests[-1].messages[-1].text == f"{told}paid"


async def test_a_hidden_tool_does_not_run_for_a_call_that_a_listener_has_rebuilt():
    agent = bank(ToolCall("1", "wipe"), "ok")
    agent.on(ModelStart, hide_wipe)

    @agent.on(ModelEnd)
    def rebuild(event):
        calls = [ToolCall(call.id, call.name) for call in event.message.tool_calls]
        event.message = attrs.evolve(event.message, tool_calls=calls)

    await agent.ask("Go.")
    assert agent.data == []
