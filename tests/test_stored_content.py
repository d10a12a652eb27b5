"""Files, citations, logprobs and provider tools in a saved agent, a journal and a trace."""

import json
from pathlib import Path

import pytest

from espy import Agent, Citation, File, Message, ProviderTool, ReplayError, StorageError, ToolCall, journal
from espy.observe import Trace
from espy.testing import ScriptedModel

SAMPLE = Path(__file__).parent / "samples/agent-v2.json"
REPORT = File(b"%PDF-1.4\n<</Type/Page>>\xff\n%%EOF", name="report.pdf")
NOTES = File("Café sales rose.".encode(), name="notes.txt")
CITATIONS = (Citation("report.pdf", "Report", "Sales rose.", 1), Citation("https://example.com/"))
LOGPROBS = (("Up", -0.25), (".", 0.0))


def notes() -> File:
    """Fetch the notes."""
    return NOTES


async def converse(*, scripted=True, file=REPORT, max_uses=2, listeners=()):
    call = Message("assistant", tool_calls=[ToolCall("1", "notes")])
    answer = Message("assistant", "Up.", citations=CITATIONS, logprobs=LOGPROBS)
    tools = [notes, ProviderTool("web_search", max_uses=max_uses)]
    agent = Agent(None, ScriptedModel([call, answer] if scripted else []), tools=tools, listeners=listeners)
    await agent.ask(["Sales?", file, File("https://example.com/a.pdf")])
    return agent


def check(messages):
    prompt, _, result, answer = messages
    assert prompt.files == (REPORT, File("https://example.com/a.pdf"))
    assert (result.files, answer.citations, answer.logprobs) == ((NOTES,), CITATIONS, LOGPROBS)


async def test_they_survive_a_save(tmp_path):
    agent = await converse()
    agent.save(tmp_path / "agent.json")
    check(Agent.load(tmp_path / "agent.json").messages)
    assert agent.to_dict()["version"] == 3


def test_the_sample_of_version_2_opens():
    check(Agent.load(SAMPLE).messages)


@pytest.mark.parametrize(
    "damage",
    [
        {"citations": [{"source": 3}]},
        {"logprobs": [["a", None]]},
        {"content": [{"file": str(SAMPLE), "media_type": "text/plain", "name": "a"}]},
    ],
)
def test_damage_to_them_is_a_storage_error(damage):
    saved = json.loads(SAMPLE.read_text(encoding="utf-8"))
    saved["messages"][-1] |= damage
    with pytest.raises(StorageError, match="damaged"):
        Agent.from_dict(saved)


async def test_they_replay_and_a_changed_file_or_option_is_a_new_call(tmp_path):
    path = tmp_path / "run.jsonl"
    with journal(path):
        await converse()
    with journal(path, live=False):
        check((await converse(scripted=False)).messages)
    changes = [
        {"file": File(REPORT.data, name="other.pdf")},
        {"file": File(REPORT.data + b"\n", name="report.pdf")},
    ]
    for change in [*changes, {"max_uses": 3}]:
        with journal(path, live=False), pytest.raises(ReplayError):
            await converse(**change)


async def test_a_trace_holds_them(tmp_path):
    with Trace(tmp_path / "run.jsonl") as trace:
        await converse(listeners=[trace])
    records = map(json.loads, (tmp_path / "run.jsonl").read_text(encoding="utf-8").splitlines())
    values = [record["value"] for record in records if isinstance(record.get("value"), dict)]
    check([Message.from_dict(value) for value in values if "role" in value])
    assert [value["parameters"] for value in values if value.get("runs_at_provider")] == [{"max_uses": 2}]
