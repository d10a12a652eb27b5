"""The stored formats that hold state. `python -m tests.state.test_samples` wrote the samples."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import anyio

from espy import Agent, Paused, ToolCall, ToolContext, journal, tool
from espy.conversations import Conversations
from espy.testing import ScriptedModel
from tests.helpers import texts
from tests.state.helpers import note

SAMPLES = Path(__file__).parents[1] / "samples"
STATE = {"todo": ["pack"], "espy.handoff": "billing"}


@tool(approval=True)
def refund(ctx: ToolContext):
    ctx.agent.state["refunded"] = True


def desk(*replies):
    model = ScriptedModel(replies)
    billing = Agent("Billing.", model, name="billing", tools=[refund])
    return Agent("Desk.", model, name="desk", tools=[note, billing.as_handoff()], state={"todo": []})


async def until_paused(agent):
    with suppress(Paused):
        await agent.ask("Refund me.")


async def make():
    first = [ToolCall("1", "note", {"task": "pack"}), ToolCall("2", "transfer_to_billing")]
    async with Conversations(SAMPLES / "conversations-v2.db").open(
        "ada", desk(first, ToolCall("3", "refund"))
    ) as chat:
        chat.steer("Heard.")
        with journal(SAMPLES / "journal-v3.jsonl"):
            await until_paused(chat)
        chat.steer("Waiting.")
        chat.save(SAMPLES / "agent-v3.json")


async def check_it_goes_on(agent):
    assert (agent.state, agent.system) == (STATE, "Billing.") and agent.messages.is_steer(agent.messages[0])
    agent.approve("3")
    assert await agent.resume() == "Done."
    assert agent.state["refunded"] and texts(agent)[-2:] == ["Waiting.", "Done."]


async def test_a_version_3_agent_opens_whole():
    template = desk("Done.")
    await check_it_goes_on(Agent.load(SAMPLES / "agent-v3.json", model=template.model, tools=template.tools))


async def test_a_version_2_store_opens_whole(tmp_path):
    store = Conversations(shutil.copy(SAMPLES / "conversations-v2.db", tmp_path))
    async with store.open("ada", desk("Done.")) as chat:
        await check_it_goes_on(chat)


async def test_a_version_3_journal_replays():
    agent = desk()
    with journal(SAMPLES / "journal-v3.jsonl", live=False):
        await until_paused(agent)
    assert (agent.state, texts(agent)[0], len(agent.pending)) == (STATE, "Heard.", 1)


async def test_a_version_1_conversation_gets_the_agents_state_and_its_store_becomes_version_2(tmp_path):
    path = shutil.copy(SAMPLES / "conversations-v1.db", tmp_path)
    id = (await Conversations(path).ids())[0]
    for expected in ([], ["a"]):
        async with Conversations(path).open(id, desk()) as chat:
            assert chat.messages and chat.state == {"todo": expected}
            chat.state["todo"].append("a")
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT version FROM espy_schema").fetchall() == [(2,)]


if __name__ == "__main__":
    anyio.run(make)
