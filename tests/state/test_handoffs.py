"""A handoff is part of the state, so it follows forks, rollback, saves and stores."""

import pytest

from espy import (
    Agent,
    Budget,
    BudgetError,
    EspyError,
    Event,
    Paused,
    ProviderError,
    StorageError,
    ToolStart,
    journal,
    react,
    react_text,
    tool,
)
from espy.batch import run_batch
from espy.conversations import Conversations
from espy.evals import Recipe
from espy.flows import Cascade, SelfConsistency
from espy.testing import ScriptedModel
from tests.helpers import texts
from tests.state.helpers import call, offered, results

TRANSFER = "transfer_to_billing"


def desks(front, back, refunds=None, **options):
    """The front desk, which can hand off to billing, and billing, which can hand back."""
    triage = Agent("Triage.", ScriptedModel(front, name="front"), name="triage")
    billing = Agent("Billing.", ScriptedModel(back, name="back"), name="billing", **options)
    billing.tools.append(triage.as_handoff())
    if refunds is not None:
        billing.tools.append(tool(lambda: refunds.append(1), name="refund", approval=True))
    triage.tools.append(billing.as_handoff())
    return triage, billing


async def test_the_other_agent_answers_this_turn_and_later_ones_until_it_hands_back():
    triage, billing = desks([call(TRANSFER), "Welcome back."], ["12 euros.", call("transfer_to_triage")])
    assert await triage.ask("What do I owe?") == "12 euros."
    assert (triage.system, triage.model, triage.tools) == (billing.system, billing.model, billing.tools)
    assert await triage.ask("Something else.") == "Welcome back."
    assert [(each.system, offered(each)) for each in billing.model.requests] == 2 * [
        ("Billing.", ["transfer_to_triage"])
    ]
    assert (triage.system, triage.state, list(billing.messages)) == ("Triage.", {}, [])


async def test_it_follows_a_vote_and_reaches_no_other_fork():
    triage, _ = desks(lambda _: call(TRANSFER), lambda _: "12 euros.")
    other = triage.fork()
    triage.around("vote", SelfConsistency(3))
    await triage.ask("What do I owe?", "vote")
    assert (triage.system, other.system) == ("Billing.", "Triage.")
    triage.adopt(other)
    assert triage.system == "Triage."


async def test_it_outlasts_a_failure_as_its_tool_result_does():
    triage, _ = desks([call(TRANSFER)], [ProviderError("Down.", status=400), "12 euros."])
    with pytest.raises(ProviderError):
        await triage.ask("What do I owe?")
    assert await triage.resume() == "12 euros."


async def test_an_approved_call_of_the_other_agent_runs_in_a_later_stored_turn(tmp_path):
    refunds = []
    store = Conversations(tmp_path / "chats.db")
    triage, _ = desks([call(TRANSFER)], [call("refund"), "Refunded."], refunds)
    with pytest.raises(Paused):
        async with store.open("ada", triage) as chat:
            await chat.ask("Refund me.")
    async with Conversations(tmp_path / "chats.db").open("ada", triage) as chat:
        chat.approve(chat.pending[0].id)
        assert await chat.resume() == "Refunded."
    assert (refunds, triage.system) == ([1], "Triage.")


async def test_a_paused_call_keeps_its_tool_when_the_same_reply_hands_off():
    refunds = []
    triage, _ = desks(
        [call(TRANSFER), "Anything else?"], [[call("refund"), call("transfer_to_triage")]], refunds
    )
    with pytest.raises(Paused):
        await triage.ask("Refund me.")
    loaded = Agent.from_dict(triage.to_dict(), model=triage.model, tools=triage.tools)
    loaded.approve(loaded.pending[0].id)
    assert (await loaded.resume(), refunds) == ("Anything else?", [1])


async def test_a_save_holds_the_agents_own_settings_and_the_handoff():
    triage, billing = desks([call(TRANSFER)], ["12 euros."])
    await triage.ask("What do I owe?")
    saved = triage.to_dict()
    assert (saved["system"], saved["model"]["name"]) == ("Triage.", "front")
    assert Agent.from_dict(saved, tools=[billing.as_handoff()]).system == "Billing."


async def test_a_handoff_to_an_agent_that_is_gone_is_an_error_that_loses_nothing(tmp_path):
    store = Conversations(tmp_path / "chats.db")
    triage, _ = desks([call(TRANSFER)], ["12 euros."])
    async with store.open("ada", triage) as chat:
        await chat.ask("What do I owe?")
    before = texts(chat)
    alone = Agent("Alone.", ScriptedModel(["Hello."]))
    for turn in (lambda: chat.ask("Hi"), lambda: chat.do_action(react, prompt="Hi")):
        with pytest.raises(EspyError, match="'billing'"):
            async with store.open("ada", alone) as chat:
                await turn()
    async with store.open("ada", alone) as chat:
        assert texts(chat) == before and repr(chat) and chat.to_dict()
        del chat.state["espy.handoff"]
        assert await chat.ask("Hi") == "Hello."


@pytest.mark.parametrize("way", ["model=", "cascade", "recipe"])
@pytest.mark.parametrize("when", ["before", "meanwhile"])
async def test_a_chosen_model_still_wins(way, when):
    triage, billing = desks([call(TRANSFER)], ["Hello."])
    chosen = ScriptedModel([call(TRANSFER), "Chosen."][when == "before" :], name="chosen")
    if when == "before":
        await triage.ask("Hi")
    triage.around("cascade", Cascade([chosen], lambda fork, result: True))
    triage.around("recipe", Recipe(model="chosen", instructions="Recipe.", using=[chosen]))
    asking = triage.ask("Go.", model=chosen) if way == "model=" else triage.ask("Go.", way)
    assert await asking == "Chosen."
    assert chosen.requests[-1].system == ("Recipe." if way == "recipe" else "Billing.")
    assert triage.model is billing.model


async def test_what_is_set_during_a_handoff_changes_neither_agent():
    triage, billing = desks([call(TRANSFER), "Back."], ["Hello."])
    await triage.ask("Hi")
    triage.model = ScriptedModel([call("transfer_to_triage")])
    fork = triage.fork()
    triage.tools.append(len)
    assert ("len" in triage.tools, "len" in fork.tools, "len" in billing.tools) == (True, False, False)
    assert await triage.ask("Go back.") == "Back."
    assert "len" not in triage.tools


async def test_the_other_agents_guards_budget_and_starting_state_hold():
    refunds = []
    options = {"budget": Budget(requests=2), "listeners": [(ToolStart, lambda event: event.deny("Never."))]}
    triage, _ = desks([call(TRANSFER)], [call("refund"), "No."], refunds, state={"open": []}, **options)
    await triage.ask("Refund me.")
    with pytest.raises(BudgetError):
        await triage.ask("Please.")
    assert (refunds, results(triage)[-1], triage.state["open"]) == ([], "Denied: Never.", [])


async def test_it_leads_on_to_a_third_agent_under_react_text():
    third = Agent("Third.", ScriptedModel(["Final Answer: here"]), name="third")
    triage, billing = desks([f"Action: {TRANSFER}"], ["Action: transfer_to_third"])
    billing.tools.append(third.as_handoff())
    assert await triage.do_action(react_text, prompt="Go.") == "here"


async def test_a_journal_replays_it(tmp_path):
    for replies, live in (([[call(TRANSFER)], ["12 euros."]], True), ([[], []], False)):
        triage, _ = desks(*replies)
        with journal(tmp_path / "journal", live=live):
            assert await triage.ask("What do I owe?") == "12 euros."
        assert triage.system == "Billing."


async def test_two_agents_of_one_name_are_not_mixed_up():
    triage, _ = desks([call("other"), "Sorry."], [])
    triage.tools.append(Agent(None, triage.model, name="billing").as_handoff(name="other"))
    await triage.ask("Go.")
    assert "Two agents" in results(triage)[0] and triage.state == {}


def test_an_agent_needs_a_name_and_its_side_effects_count_for_a_sub_agent():
    with pytest.raises(ValueError, match="name"):
        Agent(None, ScriptedModel([])).as_handoff()
    assert desks([], [])[0].as_tool().repeatable and not desks([], [], [])[0].as_tool().repeatable


async def test_a_guard_that_hears_every_event_holds_too():
    refunds = []
    guard = (Event, lambda event: event.deny("Never.") if isinstance(event, ToolStart) else None)
    triage, _ = desks([call(TRANSFER)], [call("refund"), "No."], refunds, listeners=[guard])
    await triage.ask("Refund me.")
    assert (refunds, results(triage)[-1]) == ([], "Denied: Never.")


async def test_it_takes_nothing_from_the_other_agents_own_conversation_and_follows_its_tools():
    triage, billing = desks([call(TRANSFER)], ["Hello."], [], state={"card": None})
    billing.state["card"] = "4111"
    await triage.ask("Hi")
    assert triage.state["card"] is None and "refund" in triage.tools
    billing.tools = []
    assert "refund" not in triage.tools


async def test_a_call_of_an_agent_that_is_gone_can_be_denied():
    triage, _ = desks([call(TRANSFER)], [call("refund")], [])
    with pytest.raises(Paused):
        await triage.ask("Refund me.")
    alone = Agent.from_dict(triage.to_dict(), model=ScriptedModel(["Sorry."]))
    del alone.state["espy.handoff"]
    alone.deny(alone.pending[0].id)
    assert await alone.resume() == "Sorry."


async def test_a_batch_notices_that_the_other_agent_has_changed(tmp_path):
    triage, billing = desks(["Hello."], [])
    await run_batch(Agent.ask, ["Hi"], tmp_path / "out.jsonl", agent=triage, progress=False)
    billing.system = "Changed."
    with pytest.raises(StorageError, match="hand off"):
        await run_batch(Agent.ask, ["Hi"], tmp_path / "out.jsonl", agent=triage, progress=False)
