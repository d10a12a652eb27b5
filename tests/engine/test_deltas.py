"""The `Reasoning` and `ToolArguments` events."""

import json

import pytest

from espy import (
    Agent,
    Event,
    Message,
    Reasoning,
    Token,
    ToolArguments,
    ToolCall,
    journal,
    react,
    stream_completion,
)
from espy.testing import ScriptedModel
from tests.loopback import RESET, WIRES
from tests.providers.driving import HI, add
from tests.providers.rendering import delta


def listening(model, *kinds, **options):
    agent = Agent(None, model, data=[], **options)
    for kind in kinds:
        agent.on(kind, agent.data.append)
    return agent


def texts(events, kind):
    return [event.text for event in events if type(event) is kind]


def arguments_by_call(events):
    written = {}
    for event in events:
        if type(event) is ToolArguments:
            key = (event.call_id, event.name)
            written[key] = written.get(key, "") + event.text
    return {key: json.loads(text) for key, text in written.items()}


@pytest.mark.parametrize("provider", [*WIRES, "gemini"])
async def test_the_pieces_come_in_order_and_add_up_to_the_reply(server, provider):
    server.reply("Adding.", reasoning="Two sums.", tool_calls=[("add", {"a": 1}), ("add", {"a": 2})])
    agent = listening(server.model(provider), Reasoning, Token, ToolArguments)

    reply = await agent.complete(tools=[add])

    assert list(dict.fromkeys(map(type, agent.data))) == [Reasoning, Token, ToolArguments]
    assert "".join(texts(agent.data, Reasoning)) == reply.reasoning == "Two sums."
    assert texts(agent.data, Token) == ["Adding."]
    assert arguments_by_call(agent.data) == {(call.id, "add"): call.args for call in reply.tool_calls}
    assert len(texts(agent.data, ToolArguments)) == (2 if provider == "gemini" else 4)
    assert len({event.run_id for event in agent.data}) == 1


@pytest.mark.parametrize(("kind", "streams"), [(Reasoning, True), (ToolArguments, True), (Event, False)])
async def test_a_listener_for_one_of_them_makes_the_call_stream(server, kind, streams):
    server.reply("ok", reasoning="Hm.")
    agent = listening(server.model(), kind)
    await agent.ask("Go.")
    assert server.requests[0].stream == streams
    assert texts(agent.data, Reasoning) == ["Hm."] * (kind is Reasoning)


@pytest.mark.parametrize(
    ("spec", "field", "value"),
    [
        ("openai:gpt-6-luna", "reasoning", {"summary": "auto"}),
        ("anthropic:claude-haiku-5-5", "thinking", {"type": "adaptive", "display": "summarized"}),
        ("anthropic:claude-sonnet-4-5", "thinking", None),
        ("gemini:m", "generationConfig", {"thinkingConfig": {"includeThoughts": True}}),
    ],
)
async def test_only_a_reasoning_listener_asks_a_model_to_show_its_thinking(server, spec, field, value):
    server.respond = lambda request: "ok"
    await listening(server.model(spec), Reasoning).ask("Go.")
    await listening(server.model(spec), Event, Token).ask("Go.")
    assert [request.body.get(field) or None for request in server.requests] == [value, None]


async def test_a_streams_reader_and_a_models_own_stream_get_only_text(server):
    server.reply("a b", reasoning="Hm.")
    server.reply("a b", reasoning="Hm.")
    agent = listening(server.model(), Reasoning)
    async with await agent.do_action(stream_completion, prompt="Go.") as stream:
        assert [piece async for piece in stream] == ["a", " b"]
    assert [item async for item in agent.model.stream(HI)][:-1] == ["a", " b"]
    assert texts(agent.data, Reasoning) == ["Hm."]


@pytest.mark.parametrize("id", [None, "same"])
async def test_calls_with_no_id_of_their_own_are_told_under_the_id_that_they_get(server, id):
    calls = [
        {"index": n, "id": id, "function": {"name": "add", "arguments": f'{{"a": {n}}}'}} for n in (0, 1)
    ]
    server.events(*(delta({"tool_calls": [call]}) for call in calls), delta({}, "tool_calls"), "[DONE]")
    agent = listening(server.model(), ToolArguments)
    first, second = (await agent.complete(tools=[add])).tool_calls
    assert arguments_by_call(agent.data) == {(first.id, "add"): {"a": 0}, (second.id, "add"): {"a": 1}}


async def test_a_call_that_breaks_while_thinking_is_still_retried(server):
    server.events(delta({"reasoning_content": "Hm"}), RESET)
    server.reply("ok", reasoning="Again.")
    agent = listening(server.model(), Reasoning)
    assert await agent.ask("Go.") == "ok"
    assert texts(agent.data, Reasoning) == ["Hm", "Again."]


async def test_a_users_own_model_gives_each_in_one_piece_to_those_who_ask():
    def script():
        reply = Message("assistant", tool_calls=[ToolCall("1", "add", {"a": 1})], reasoning="Hm.")
        return ScriptedModel([reply, "1"])

    asking = listening(script(), Reasoning, ToolArguments, tools=[add])
    overhearing = listening(script(), Event, Token, tools=[add])
    assert await asking.ask("Go.") == await overhearing.ask("Go.") == "1"
    assert [event.text for event in asking.data] == ["Hm.", '{"a": 1}']
    assert not texts(overhearing.data, Reasoning) + texts(overhearing.data, ToolArguments)


async def test_a_replay_tells_the_same_words(server, tmp_path):
    server.reply(reasoning="A sum.", tool_calls=[("add", {"a": 1})])
    server.reply("It is 1.", reasoning="Done.")
    told = []
    for _ in range(2):
        agent = Agent(None, server.model("openai"), tools=[add])
        with journal(tmp_path / "run.jsonl"):
            async with agent.events(react, prompt="Go.") as stream:
                events = [event async for event in stream]
        told.append(("".join(texts(events, Reasoning)), arguments_by_call(events), texts(events, Token)))
    assert told[0] == told[1] == ("A sum.Done.", {("call_1_0", "add"): {"a": 1}}, ["It", " is", " 1."])
    assert len(server.requests) == 2


async def test_an_account_that_may_not_see_reasoning_still_gets_its_answer(server):
    complaint = "Your organization must be verified to generate reasoning summaries."
    server.error(400, complaint, param="reasoning.summary", code="unsupported_value")
    server.reply("ok")
    assert await listening(server.model("openai", reasoning_effort="low"), Reasoning).ask("Go.") == "ok"
    assert server.requests[1].body["reasoning"] == {"effort": "low"}
