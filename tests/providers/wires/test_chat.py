import gzip
import json

import pytest

from espy import IncompleteReplyError, ProviderError, RefusalError
from tests.loopback import STALL
from tests.providers.driving import add, agent_on, ping, results
from tests.providers.rendering import delta, sse

END = (delta({}, "stop"), "[DONE]")


def call(name=None, arguments=None, **fields):
    function = {
        key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None
    }
    return delta({"tool_calls": [{**fields, "function": function}]})


async def run_calls(server, *events, provider="openai-chat"):
    server.events(*events, *END)
    server.reply("done")
    agent = agent_on(server, provider, tools=[add, ping])
    assert await agent.ask("go") == "done"
    return agent


FRAGMENTS = {
    "no index": ([call("add", '{"a":', id="c1"), call(None, "1}", id="")], ["1"]),
    "every index is 0": (
        [call("add", '{"a":1}', id="c1", index=0), call("add", '{"a":2}', id="c2", index=0)],
        ["1", "2"],
    ),
    "no index and no id": (
        [call("add", '{"a":1}'), call("add", '{"a":2}'), call("ping", "")],
        ["1", "2", "pong"],
    ),
    "one id for all": (
        [call("add", '{"a":1}', id="c", index=0), call("add", '{"a":2}', id="c", index=1)],
        ["1", "2"],
    ),
    "name and id repeated": (
        [call("add", '{"a":', id="c", index=0), call("add", "1}", id="c", index=0)],
        ["1"],
    ),
    "a new id each time": (
        [call("add", '{"a":', id="c1", index=0), call(None, "1}", id="c2", index=0)],
        ["1"],
    ),
    "name in pieces": ([call("a", id="c", index=0), call("dd", '{"a":1}', index=0)], ["1"]),
    "interleaved": (
        [
            call("add", '{"a":', id="c1", index=0),
            call("add", '{"a":', id="c2", index=1),
            call(None, "1}", index=0),
            call(None, "2}", index=1),
        ],
        ["1", "2"],
    ),
    "interleaved by id": (
        [
            call("add", '{"a":', id="c1"),
            call("add", '{"a":', id="c2"),
            call("add", "1}", id="c1"),
            call(None, "2}", id="c2"),
        ],
        ["1", "2"],
    ),
    "arguments as an object": ([call("add", {"a": 1}, id="c1", index=0)], ["1"]),
}


@pytest.mark.parametrize(("events", "expected"), FRAGMENTS.values(), ids=FRAGMENTS)
async def test_fragments_make_the_right_calls_even_when_the_reply_finishes_with_stop(
    server, events, expected
):
    assert results(await run_calls(server, *events)) == expected


async def test_a_call_with_no_id_shares_a_new_one_with_its_result(server):
    await run_calls(server, call("ping", "{}", id="", index=0))
    _, asked, answered = server.requests[1].messages
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"] != ""


async def test_empty_arguments_run_and_are_replayed_as_an_object(server):
    assert results(await run_calls(server, call("ping", "", id="c1", index=0))) == ["pong"]
    assert server.requests[1].messages[1]["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_reasoning_and_thought_signatures_go_back_with_their_call(server):
    extra = {"google": {"thought_signature": "s1"}}
    details = [{"type": "reasoning.encrypted", "data": "d1"}]
    thought = delta({"reasoning_content": "use ping", "reasoning_details": details})
    await run_calls(server, thought, call("ping", "{}", id="c1", extra_content=extra))
    sent = server.requests[1].messages[1]
    assert (sent["reasoning_content"], sent["reasoning_details"]) == ("use ping", details)
    assert sent["tool_calls"][0]["extra_content"] == extra


async def test_kimi_keeps_its_own_ids_and_always_gets_reasoning(server):
    await run_calls(server, call("ping", "{}", id="functions.ping:0"), provider="moonshot")
    sent = server.requests[1].messages[1]
    assert sent["tool_calls"][0]["id"] == "functions.ping:0"
    assert sent["reasoning_content"]


TEXTS = {
    "empty choices": [{"id": "", "choices": [], "prompt_filter_results": []}, delta({"content": "café"})],
    "keep-alives": [delta({"content": "ca"}), b": waiting\n\nretry: 500\n\n", delta({"content": "fé"})],
    "split character": [b'data: {"choices":[{"index":0,"delta":{"content":"caf\xc3', 0.02, b'\xa9"}}]}\n\n'],
    "windows": [
        b'\xef\xbb\xbfdata:{"choices":[{"delta":\r',
        0.02,
        '\ndata: {"content":"café"}}]}\r\n\r\n'.encode(),
    ],
    "nulls": [{"choices": [{"delta": None}], "usage": None}, delta({"content": "café", "tool_calls": None})],
    "a second choice": [delta({"content": "café"}), {"choices": [{"index": 1, "delta": {"content": "tea"}}]}],
}


@pytest.mark.parametrize("events", TEXTS.values(), ids=TEXTS)
async def test_odd_framing_leaves_the_text_alone(server, events):
    server.events(*events, *END)
    agent = agent_on(server)
    assert await agent.ask("go") == "".join(agent.data) == "café"
    assert all(agent.data)


async def test_content_in_parts_keeps_thinking_apart(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]}
    server.events(delta({"content": [thinking]}), delta({"content": [{"type": "text", "text": "4"}]}), *END)
    agent = agent_on(server)
    assert await agent.ask("2+2?") == "4"
    assert agent.messages[-1].reasoning == "hmm"


@pytest.mark.parametrize("tail", [(), (b'data: {"choices":[{"del',)])
async def test_a_stream_that_just_ends_is_not_kept(server, tail):
    server.events(delta({"content": "The total is"}), *tail)
    agent = agent_on(server)
    with pytest.raises(IncompleteReplyError) as caught:
        await agent.ask("go")
    assert caught.value.usage is None
    assert list(agent.messages) == []


@pytest.mark.parametrize("tail", [END[:1], END[1:], (b"data: [DONE]",), (*END, STALL)])
async def test_either_end_marker_ends_a_reply(server, tail):
    server.events(delta({"content": "hi"}), *tail)
    assert await agent_on(server).ask("go") == "hi"


async def test_usage_after_the_finish_reason_is_recorded(server):
    usage = {"choices": [], "usage": {"prompt_tokens": 8, "completion_tokens": 3}}
    server.events(delta({"content": "hi"}), END[0], 0.02, usage, END[1])
    agent = agent_on(server)
    await agent.ask("go")
    assert (agent.usage.input_tokens, agent.usage.output_tokens) == (8, 3)


async def test_null_usage_is_tolerated(server):
    details = {"prompt_tokens_details": {"cached_tokens": None}, "completion_tokens_details": None}
    for usage in (None, {"prompt_tokens": 8, "completion_tokens": 3, **details}):
        server.json({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}], "usage": usage})
    agent = agent_on(server, streamed=False)
    assert [await agent.ask("a"), await agent.ask("b")] == ["hi", "hi"]
    assert (agent.usage.requests, agent.usage.total_tokens, agent.messages[1].usage) == (2, 11, None)


async def test_a_refusal_says_why(server):
    server.events(delta({"refusal": "I cannot"}), delta({"refusal": " help."}), *END)
    with pytest.raises(RefusalError, match="I cannot help"):
        await agent_on(server).ask("go")


async def test_a_compressed_stream_is_read(server):
    body = gzip.compress(b"".join(map(sse, (delta({"content": "hi"}), *END))))
    server.raw(body, headers={"content-type": "text/event-stream", "content-encoding": "gzip"})
    assert await agent_on(server).ask("go") == "hi"


async def test_a_server_that_ignores_stream_still_streams(server):
    server.json({"choices": [{"message": {"content": "hi"}}]})
    agent = agent_on(server)
    await agent.ask("go")
    assert agent.data == ["hi"]


async def test_an_error_under_a_200_status_is_an_error(server):
    server.json({"error": {"message": "upstream down", "code": 502}})
    with pytest.raises(ProviderError, match="upstream down") as caught:
        await agent_on(server, streamed=False).ask("go")
    assert caught.value.retryable


@pytest.mark.parametrize(
    ("provider", "field"), [("xai", "max_completion_tokens"), ("openai-chat", "max_tokens")]
)
async def test_the_output_limit_has_each_servers_name(server, provider, field):
    server.reply("hi")
    await agent_on(server, provider, streamed=False, max_tokens=9).ask("go")
    assert {key: value for key, value in server.requests[0].body.items() if "max" in key} == {field: 9}


async def test_luna_is_given_the_effort_at_which_it_calls_tools(server):
    server.respond = lambda request: json.dumps(request.body.get("reasoning_effort"))
    assert await agent_on(server, "openai-chat:gpt-6-luna", tools=[ping]).ask("go") == '"none"'
    assert await agent_on(server, "openai-chat:gpt-6-luna").ask("go") == "null"


async def test_a_request_with_no_field_but_its_messages_is_valid_json(server):
    server.validate = False
    server.reply("hi")
    await agent_on(server, streamed=False, extra_body={"model": None}).ask("go")
    assert server.requests[0].body == {"messages": [{"role": "user", "content": "go"}]}


async def test_content_that_comes_already_parsed_is_read_as_json(server):
    server.json({"choices": [{"message": {"content": {"a": 1}}, "finish_reason": "stop"}]})
    assert await agent_on(server, streamed=False).ask("Hi", output=dict[str, int]) == {"a": 1}
