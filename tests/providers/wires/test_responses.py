import pytest

from espy import IncompleteReplyError, ProviderError, RefusalError
from tests.loopback import Raw
from tests.providers.driving import HI, agent_on, ping
from tests.providers.rendering import sse

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "ping", "arguments": "{}"}


def said(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "content": content, **fields}


def stream_of(*items, **response):
    for item in items:
        yield {"type": "response.output_item.added", "item": {**item, "encrypted_content": "partial"}}
        if item["type"] == "message":
            yield {"type": "response.output_text.delta", "delta": item["content"][0].get("text")}
        yield {"type": "response.output_item.done", "item": item}
    yield {"type": f"response.{response.get('status', 'completed')}", "response": {"output": [], **response}}


async def replayed(server, streamed, *items):
    server.events(*stream_of(*items)) if streamed else server.json({"status": "completed", "output": items})
    server.reply("done")
    await agent_on(server, "openai", streamed=streamed, tools=[ping]).ask("go")
    assert server.requests[1].body["store"] is False
    return server.requests[1].messages[1:-1]


async def test_output_items_go_back_together_and_in_order(server, streamed):
    items = await replayed(server, streamed, REASONING, said("Checking.", phase="commentary"), CALL)
    assert [item["id"] for item in items] == ["rs_1", "msg_1", "fc_1"]
    assert (items[0], items[1]["phase"], items[2]) == (REASONING, "commentary", CALL)


async def test_reasoning_without_sealed_content_stays_behind_with_the_ids_tied_to_it(server, streamed):
    bare = {"type": "reasoning", "id": "rs_1", "summary": []}
    items = await replayed(server, streamed, bare, said("Checking."), CALL)
    assert [item["type"] for item in items] == ["message", "function_call"]
    assert not any("id" in item for item in items)


async def test_a_reply_cut_off_while_reasoning_can_be_followed(server):
    details = {"reason": "max_output_tokens"}
    server.json({"status": "incomplete", "incomplete_details": details, "output": [REASONING]})
    server.reply("hi")
    agent = agent_on(server, "openai", streamed=False, max_tokens=5)
    agent.messages.push(await agent.model.complete(HI))
    assert await agent.ask("b") == "hi"
    assert agent.messages[0].finish_reason == "length"
    assert server.requests[0].body["max_output_tokens"] == 16


async def test_several_messages_read_the_same_streamed_or_not(server):
    server.events(*stream_of(said("One."), said("Two.")))
    agent = agent_on(server, "openai")
    assert await agent.ask("go") == "".join(agent.data) == "One.\n\nTwo."


async def test_commentary_is_no_part_of_a_typed_value(server):
    def respond(request):
        [field] = request.body["text"]["format"]["schema"]["properties"]
        items = [said("Thinking.", phase="commentary"), said(f'{{"{field}": 4}}', phase="final_answer")]
        return Raw([sse(event) for event in stream_of(*items)], headers={"content-type": "text/event-stream"})

    server.respond = respond
    assert await agent_on(server, "openai").ask("2+2?", output=int) == 4


async def test_a_reply_that_used_its_whole_limit_was_cut_off_whatever_its_status(server):
    server.events(*stream_of(said("One, two"), usage={"input_tokens": 3, "output_tokens": 20}))
    agent = agent_on(server, "openai", max_tokens=20)
    await agent.ask("count")
    assert agent.messages[-1].finish_reason == "length"


@pytest.mark.parametrize(
    ("events", "error", "words"),
    [
        ([{"type": "error", "code": "server_error", "message": "oops"}], ProviderError, "oops"),
        (
            [*stream_of(status="failed", error={"code": "server_error", "message": "oops"})],
            ProviderError,
            "oops",
        ),
        ([*stream_of(status="failed", error={"code": "bio_policy", "message": "no"})], RefusalError, "no"),
        (
            [*stream_of(said("", content=[{"type": "refusal", "refusal": "I won't"}]))],
            RefusalError,
            "I won't",
        ),
        (
            [*stream_of(status="incomplete", incomplete_details={"reason": "steered"})],
            IncompleteReplyError,
            "steered",
        ),
    ],
)
async def test_each_way_to_fail_is_an_error(server, events, error, words):
    server.events(*events)
    with pytest.raises(error, match=words) as caught:
        await agent_on(server, "openai").ask("go")
    assert type(caught.value) is error
