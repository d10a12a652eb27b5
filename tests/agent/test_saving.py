import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings

from espy import (
    Agent,
    CompletionModel,
    Image,
    Message,
    Paused,
    StorageError,
    ToolCall,
    ToolStart,
    Usage,
    react,
    tool,
)
from espy.testing import ScriptedModel
from tests.helpers import edited, scripted
from tests.loopback import KEY, WIRES
from tests.mutating import mutated
from tests.rounds import rounds

SAMPLE = Path(__file__).parents[1] / "samples/agent-v1.json"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


def office(paid):
    """The arguments for a manager that pays, and has a clerk who pays. Both pause for each payment."""

    @tool
    def pay(to: str) -> str:
        paid.append(to)
        return f"paid {to}"

    def hold(event):
        if event.call.name == "pay" and event.args["to"] != "petty":
            event.pause()

    def script(*calls):
        def reply(messages):
            return "; ".join(m.text for m in messages if m.role == "tool") or list(calls)

        return ScriptedModel(reply)

    options = {"tools": [pay], "listeners": [(ToolStart, hold)]}
    clerks = script(ToolCall("c1", "pay", {"to": "bob"}), ToolCall("c2", "pay", {"to": "petty"}))
    clerk = Agent(None, clerks, name="clerk", **options)
    model = script(ToolCall("c1", "pay", {"to": "ann"}), ToolCall("c3", "clerk", {"prompt": "Pay bob."}))
    return {**options, "model": model, "tools": [pay, clerk.as_tool()]}


def finish(path):
    paid = []
    agent = Agent.load(path, **office(paid))
    for call in agent.pending:
        agent.approve(call.id)
    print(json.dumps([anyio.run(agent.do_action, react), sorted(paid), agent.usage.requests]))


async def paused_office():
    agent = Agent("Settle the bills.", **office(paid := []))
    with pytest.raises(Paused):
        await agent.ask("Pay everyone.")
    assert paid == ["petty"]
    return agent


async def test_a_paused_agent_and_sub_agent_are_approved_and_finished_in_another_process(tmp_path):
    (await paused_office()).save(path := tmp_path / "agent.json")

    program = "import sys; from tests.agent.test_saving import finish; finish(sys.argv[1])"
    out = subprocess.check_output([sys.executable, "-c", program, path], cwd=SAMPLE.parents[2])

    assert json.loads(out) == ["paid ann; paid bob; paid petty", ["ann", "bob"], 4]


async def test_a_loaded_call_waits_even_without_the_listener_that_paused_it():
    options = {**office(paid := []), "listeners": []}
    agent = Agent.from_dict((await paused_office()).to_dict(), **options)

    with pytest.raises(Paused):
        await agent.do_action(react)

    assert (paid, len(agent.pending)) == ([], 2)


async def test_decisions_survive_a_save():
    agent = await paused_office()
    first, second = agent.pending
    agent.deny(first.id, "Too much.")
    agent.approve(second.id, {"to": "cy"})

    loaded = Agent.from_dict(agent.to_dict(), **office(paid := []))

    assert await loaded.do_action(react) == f"Denied: Too much.; {edited(to='cy')}paid cy; paid petty"
    assert paid == ["cy"]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_loaded_agent_sends_what_the_original_would(server, tmp_path, wire):
    def look() -> Image:
        return Image(PNG)

    server.reply(tool_calls=[("look", {})], reasoning="Better look first.")
    server.respond = lambda request: "A dot."
    agent = Agent("Be terse.", server.model(wire), tools=[look], name="viewer")
    await agent.ask(["What is  it?\r\n\u2028\x00é", Image(PNG), Image("https://example.com/a.png")])

    agent.save(path := tmp_path / "agent.json")
    loaded = Agent.load(path, model=server.model(wire), tools=[look])
    agent.model = server.model(wire)  # A model marks for the prompt cache what it has sent before.

    assert (list(loaded.messages), loaded.usage, loaded.name) == (list(agent.messages), agent.usage, "viewer")
    assert loaded.messages[1].reasoning == "Better look first."
    assert loaded.messages[1].echo
    await agent.ask("Sure?")
    await loaded.ask("Sure?")
    assert server.requests[-1].body == server.requests[-2].body


@pytest.mark.parametrize("wire", WIRES)
async def test_no_key_address_or_data_is_saved(server, tmp_path, wire):
    server.reply("Hi.", reasoning="Greet.")
    model = server.model(wire, extra_body={"metadata": {"user_id": "secret"}}, fallback=server.model())
    agent = Agent(None, model, data={"password": "secret"})
    await agent.ask("Hello")

    agent.save(path := tmp_path / "agent.json")

    assert [text for text in (KEY, "secret", "127.0.0.1") if text in path.read_text()] == []
    with pytest.raises(ValueError, match="Give the model again"):
        await Agent.load(path).ask("This was meant for a private server.")


def test_a_providers_model_comes_back_with_its_params(no_credentials):
    params = {"temperature": 0, "stop": ["x"], "seed": 7, "reasoning_effort": "low"}

    loaded = Agent.from_dict(Agent(None, CompletionModel("openai:gpt-6-luna", **params)).to_dict())

    assert (loaded.model.name, loaded.model.params) == ("openai:gpt-6-luna", params)


def test_a_file_can_name_neither_a_server_nor_a_file_to_read(no_credentials, tmp_path):
    saved = Agent(None, "openai:gpt-6-luna").to_dict()
    saved["model"]["params"] = {"base_url": "http://127.0.0.1:1", "extra_body": {"a": 1}}
    assert Agent.from_dict(saved).to_dict()["model"] == {
        "name": "openai:gpt-6-luna",
        "params": {},
        "standard": True,
    }

    (tmp_path / "private.png").write_bytes(PNG)
    saved["messages"] = [{"role": "user", "content": [{"image": str(tmp_path / "private.png")}]}]
    with pytest.raises(StorageError, match="not an http, https or data URL"):
        Agent.from_dict(saved)


def test_any_text_survives_and_transient_messages_are_left_out(tmp_path):
    texts = ["", " ", "\ud83d", "\\ud83d", "\U0001f600", "\ufeff\r\n"]
    agent = Agent("\udc80", ScriptedModel([]), messages=[Message("user", text) for text in texts])
    agent.messages.push("Only for now.", transient=True)

    agent.save(path := tmp_path / "agent.json")
    loaded = Agent.load(path)

    assert (loaded.system, [message.text for message in loaded.messages]) == ("\udc80", texts)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    agent = Agent(None, ScriptedModel([]))
    agent.save(path := tmp_path / "agent.json")
    old = path.read_bytes()

    agent.messages.push(Message("assistant", tool_calls=[ToolCall("c1", "f", {"a": object()})]))
    with pytest.raises(TypeError):
        agent.save(path)
    agent.messages = [Message("user", "Hi")]
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*agent\.json"):
        agent.save(path)

    assert (path.read_bytes(), os.listdir(tmp_path)) == (old, ["agent.json"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "espy-agent", "version": 4}', "version 4 agent, from a newer espy"),
        ('{"format":"espy-journal","version":1}\n{}\n', "It is an espy journal"),
    ],
)
def test_a_newer_agent_or_a_journal_is_neither_loaded_nor_saved_over(tmp_path, text, message):
    (path := tmp_path / "file").write_text(text)

    for use in (Agent.load, Agent(None, ScriptedModel([])).save):
        with pytest.raises(StorageError, match=message):
            use(path)

    assert path.read_text() == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not an espy agent"),
        (b"[]", "not an espy agent"),
        (b"[" * 100_000, "not an espy agent"),
        (b"\x80\x04cos\nsystem\n.", "not an espy agent"),
        (b'{"format": "espy-agent", "version": 1, "mess', "damaged"),
        (b'{"format": "espy-agent", "version": 1}', "damaged agent: it lacks 'messages'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, data, message):
    (path := tmp_path / "bad.json").write_bytes(data)

    with pytest.raises(StorageError, match=f"bad.json .*{message}"):
        Agent.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_version_1_file_opens_and_goes_on(no_credentials, tmp_path, encoding):
    (path := tmp_path / "agent.json").write_text(SAMPLE.read_text("utf-8"), encoding, newline="\r\n")
    plain, agent = Agent.load(path), Agent.load(path, **office(paid := []))

    assert (plain.model.name, plain.model.params) == ("openai:gpt-6-luna", {"temperature": 0.5})
    assert agent.messages[0] == Message("user", ["Whose bill is this, café?", Image(PNG)])
    assert (agent.messages[1].reasoning, agent.messages[1].echo) == ("Read it.", {"signature": "s1"})
    assert agent.messages[1].usage == Usage(requests=1, input_tokens=9, output_tokens=2, cost=0.25)
    assert [call.args for call in agent.pending] == [{"to": "bob"}]
    agent.deny(agent.pending[0].id, "No.")
    assert await agent.do_action(react) == f"{edited(to='cy')}paid cy; Denied: No.; paid petty"
    assert paid == ["cy"]


@settings(derandomize=True, max_examples=rounds(150, 400), deadline=None, database=None)
@given(mutated(json.loads(SAMPLE.read_bytes())))
def test_damaged_data_is_refused_or_loads_as_a_sound_agent(saved):
    try:
        agent = Agent.from_dict(saved)
    except StorageError:
        return
    again = Agent.from_dict(agent.to_dict())

    assert [m.text for m in again.messages] == [m.text for m in agent.messages]
    assert [call.id for call in again.pending] == [call.id for call in agent.pending]
    assert all(isinstance(m.name, str | None) and isinstance(m.echo, dict | None) for m in agent.messages)


@pytest.mark.parametrize("damage", [{"flow": 7}, {"triggers": "vote"}])
def test_a_damaged_mark_of_what_was_cut_short_is_named(damage):
    with pytest.raises(StorageError, match="damaged agent"):
        Agent.from_dict({**scripted().to_dict(), **damage})
