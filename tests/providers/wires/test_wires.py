"""What every wire does alike."""

import json
from pathlib import Path

import attrs
import pytest

from espy import (
    Agent,
    Image,
    IncompleteReplyError,
    Message,
    Price,
    ProviderError,
    RefusalError,
    Request,
    function_completion,
    tool,
)
from tests.loopback import RESET, WIRES, Raw, Server
from tests.providers.canned import NAMES, Canned
from tests.providers.driving import HI, add, agent_on, ping, results
from tests.providers.rendering import Reply, render

PNG = Image(b"\x89PNG\r\n\x1a\nnot really")


@attrs.frozen
class City:
    name: str
    people: int


async def test_a_tool_loop_runs_over_one_connection(server, wire, streamed):
    server.reply("Adding up.", tool_calls=[("add", {"a": 1, "b": 2}), ("ping", {})], reasoning="hmm")
    server.reply("It is 3.")
    agent = agent_on(server, wire, streamed=streamed, tools=[add, ping], system="Be brief.")
    assert await agent.ask("1+2?") == "It is 3."
    first, last = agent.messages[1], agent.messages[-1]
    assert (first.text, first.reasoning, first.finish_reason) == ("Adding up.", "hmm", "tool_calls")
    assert (results(agent), last.finish_reason) == (["3", "pong"], "stop")
    assert agent.data == (["Adding", " up.", "It", " is", " 3."] if streamed else [])
    assert "Be brief." in json.dumps(server.requests[1].body)
    assert server.connections == 1


async def test_a_typed_value_uses_the_wires_own_format(server, wire):
    server.reply('{"name": "Oslo", "people": 7}')
    assert await agent_on(server, wire).ask("A city?", output=City) == City("Oslo", 7)
    field = {"openai-chat": "response_format", "openai": "text", "anthropic": "output_config"}[wire]
    assert '"people"' in json.dumps(server.requests[0].body[field])


async def test_a_tool_can_be_forced(server, wire):
    server.reply(tool_calls=[("add", {"a": 1, "b": 2})])
    assert await agent_on(server, wire).do_action(function_completion, tool(add), prompt="go") == {
        "a": 1,
        "b": 2,
    }
    assert '"add"' in json.dumps(server.requests[0].body["tool_choice"])


async def test_cached_tokens_are_input_at_the_cache_price(server, wire, streamed):
    server.reply("hi", usage=(100, 5, 90))
    agent = agent_on(server, wire, streamed=streamed, price=Price(10, 20, cached=1))
    await agent.ask("go")
    assert (agent.usage.input_tokens, agent.usage.cached_tokens, agent.usage.output_tokens) == (100, 90, 5)
    assert agent.usage.cost == pytest.approx((10 * 10 + 90 * 1 + 5 * 20) / 1e6)


async def test_an_empty_reply_is_retried_and_one_with_no_usage_is_kept(server, wire, streamed):
    server.reply("")
    server.reply("hi", usage=None)
    agent = agent_on(server, wire, streamed=streamed)
    agent.model.max_retries = 1
    assert await agent.ask("a") == "hi"
    assert (agent.usage.requests, agent.usage.total_tokens) == (2, 15)
    assert agent.messages[1].usage is None


async def test_text_that_the_users_limit_cut_off_is_kept_and_a_cut_off_call_is_not(server, wire, streamed):
    server.reply("One, two", finish_reason="length")
    server.reply(tool_calls=[("add", '{"a": 1')], finish_reason="length")
    agent = agent_on(server, wire, streamed=streamed, tools=[add])
    assert await agent.ask("count", params={"max_tokens": 16}) == "One, two"
    with pytest.raises(IncompleteReplyError):
        await agent.ask("add", params={"max_tokens": 16})
    assert [message.finish_reason for message in agent.messages] == [None, "length"]
    assert agent.usage.total_tokens == 30


async def test_a_refusal_is_counted_and_not_retried(server, wire, streamed):
    server.reply(finish_reason="refusal")
    agent = agent_on(server, wire, streamed=streamed, max_retries=2)
    with pytest.raises(RefusalError):
        await agent.ask("go")
    assert (agent.usage.requests, agent.usage.total_tokens) == (1, 15)


@pytest.mark.parametrize("written", ['{"a": ', "[1]", '{"a": NaN}', '{"a":' + "[" * 150 + "]" * 150 + "}"])
async def test_arguments_that_are_no_json_object_go_back_as_an_error(server, wire, written):
    server.reply(tool_calls=[("add", written)])
    server.reply("sorry")
    agent = agent_on(server, wire, tools=[add])
    assert await agent.ask("go") == "sorry"
    assert (agent.messages[1].tool_calls[0].malformed, agent.messages[2].is_error) == (written, True)


async def test_images_reach_the_model_from_the_user_and_from_a_tool(server, wire):
    server.reply(tool_calls=[("ping", {}, "c1")])
    server.reply("a cat")
    model = server.model(wire)
    question = Message("user", ["What is it?", Image("https://example.com/cat.png")])
    reply = await model.complete(Request(messages=(question,)))
    await model.complete(Request(messages=(question, reply, Message("tool", [PNG], tool_call_id="c1"))))
    sent = json.dumps(server.requests[1].body)
    assert "https://example.com/cat.png" in sent
    assert PNG.to_url().partition(",")[2] in sent


async def test_a_stream_cut_at_any_event_is_never_a_reply(server, wire):
    name = NAMES[wire]
    events = render(Reply("a b", [("ping", {})]), name, stream=True)
    model = server.model(wire)
    for count in range(len(events) - (2 if name == "chat" else 0)):
        server.events(*events[:count])
        with pytest.raises(IncompleteReplyError):
            [piece async for piece in model.stream(HI)]


async def test_a_reset_after_text_is_an_error_and_never_a_silent_restart(server, wire):
    server.reply(["One, ", RESET])
    server.reply("One, two.")
    agent = agent_on(server, wire, max_retries=2)
    with pytest.raises(IncompleteReplyError, match="broke"):
        await agent.ask("count")
    assert (agent.data, len(server.requests), list(agent.messages)) == (["One, "], 1, [])


async def test_sealed_reasoning_survives_saving(server, wire):
    server.reply(tool_calls=[("ping", {})], reasoning="secret plan")
    server.respond = lambda request: "ok"
    agent = agent_on(server, wire, tools=[ping])
    await agent.ask("go")
    saved = json.dumps([message.to_dict() for message in agent.messages], sort_keys=True)
    messages = [Message.from_dict(each) for each in json.loads(saved)]
    await agent_on(server, wire, tools=[ping], messages=messages).ask("more")
    assert "secret plan" in json.dumps(server.requests[-1].body)


def test_reasoning_saved_in_the_first_format_still_goes_back(wire, no_credentials):
    saved = json.loads((Path(__file__).parents[2] / "samples/echoes-v1.json").read_text())
    canned, request = Canned(wire), Request(messages=(*HI.messages, Message.from_dict(saved[wire])))
    canned.answer(render(Reply("ok"), NAMES[wire], stream=True), request=request)
    assert "a plan" in json.dumps(canned.sent)


async def test_reasoning_goes_to_no_other_provider_or_server(server, wire):
    server.reply(tool_calls=[("ping", {})], reasoning="secret plan")
    server.respond = lambda request: "ok"
    agent = agent_on(server, wire, tools=[ping])
    await agent.ask("go")
    with Server() as other:
        other.respond = lambda request: str("secret plan" in json.dumps(request.body))
        for provider in (*WIRES, "moonshot"):
            agent.model = other.model(provider)
            assert await agent.ask("more") == "False"


async def test_an_edited_reply_is_sent_as_edited(server, wire):
    server.reply("original", reasoning="original thought")
    server.reply("ok")
    agent = agent_on(server, wire)
    await agent.ask("go")
    agent.messages[1] = attrs.evolve(agent.messages[1], content="redacted")
    await agent.ask("more")
    sent = json.dumps(server.requests[1].body)
    assert "redacted" in sent
    assert "original" not in sent


def rejecting(field, message):
    def respond(request):
        if json.dumps(request.body.get(field, "auto")).count("auto"):
            return Reply("ok", [("ping", {})] if "tools" in request.body else [])
        return Raw([json.dumps({"error": message}).encode()], 400)

    return respond


async def test_a_model_that_rejects_forcing_is_asked_from_then_on(server, wire):
    server.respond = rejecting(
        "tool_choice", {"message": "tool_choice: forcing is not supported for this model"}
    )
    agent = agent_on(server, wire, max_retries=1)
    for _ in range(2):
        assert await agent.do_action(function_completion, tool(ping), prompt="go") == {}
    assert len(server.requests) == 3


async def test_a_rejected_hint_is_dropped_without_a_warning(server):
    server.respond = rejecting(
        "stop", {"message": "not allowed", "param": "stop", "code": "unsupported_parameter"}
    )
    model, request = server.model(), attrs.evolve(HI, hints={"stop": ["Observation:"]})
    with pytest.raises(ProviderError) as caught:
        await model.complete(request)
    assert caught.value.retryable
    assert (
        await model.complete(attrs.evolve(request, hints=request.hints | caught.value.hints))
    ).text == "ok"
    assert (await model.complete(request)).text == "ok"
    assert (await server.model("openai").complete(request)).text == "ok"


async def test_a_rejected_param_is_dropped_with_one_warning(server):
    server.respond = rejecting("temperature", {"message": "Unsupported parameter: 'temperature'"})
    agent = Agent(None, server.model("openai", temperature=0))
    with pytest.warns(UserWarning, match="no temperature"):
        assert await agent.ask("a") == "ok"
    assert await agent.ask("b") == "ok"


async def test_an_older_server_gets_the_older_fields(server):
    server.error(422, "Unrecognized request argument: stream_options")
    server.error(400, "Unknown parameter: max_completion_tokens")
    server.reply("ok")
    assert await agent_on(server, "xai", max_retries=2, max_tokens=9).ask("go") == "ok"
    assert server.requests[-1].body.keys() == {"model", "stream", "max_tokens", "messages"}


async def test_a_wrong_effort_is_left_for_the_user_to_correct(server):
    server.error(400, "Unsupported value: 'reasoning_effort' does not support 'xhigh'")
    with pytest.raises(ProviderError, match="xhigh"):
        await agent_on(server, max_retries=2, reasoning_effort="xhigh").ask("go")
