import json
import random
import re

import pytest

from espy import Image, Message, Request, Schema, ToolCall
from tests.providers.driving import add, agent_on, blocks, results

PNG = Image(b"\x89PNG\r\n\x1a\nnot really")
TOOLS = (Schema("add", "Add.", {"type": "object", "properties": {"a": {"type": "integer"}}}),)


def calling(*ids):
    return Message("assistant", tool_calls=[ToolCall(id, "add", {"a": n}) for n, id in enumerate(ids)])


def result(id, text):
    return Message("tool", text, tool_call_id=id)


async def send(server, provider, *messages):
    server.reply("ok")
    await server.model(provider).complete(Request(messages=messages))
    return server.requests[-1]


async def test_empty_text_is_never_sent(server):
    empty = [Message("assistant", [""]), Message("user", " \n"), Message("assistant", "")]
    sent = await send(server, "anthropic", Message("user", "a"), *empty, Message("user", ["", "b"]))
    assert [block["text"] for block in blocks(sent, "text")] == ["a", "b"]


async def test_foreign_ids_stay_distinct_and_paired(server):
    ids = "functions.add:0", "functions_add_0"
    sent = await send(server, "anthropic", calling(*ids), result(ids[1], "second"), result(ids[0], "first"))
    answers = {block["tool_use_id"]: block["content"] for block in blocks(sent, "tool_result")}
    assert [answers[block["id"]] for block in blocks(sent, "tool_use")] == ["first", "second"]
    assert all(re.fullmatch(r"[\w-]+", id) for id in answers)


async def test_reused_ids_keep_their_own_results(server, wire):
    for a in (101, 202):
        server.reply(tool_calls=[("add", {"a": a, "b": 1}, "c0")])
    server.reply("done")
    agent = agent_on(server, wire, tools=[add])
    await agent.ask("go")
    assert results(agent) == ["102", "203"]
    assert re.findall(r"\b[12]0\d\b", json.dumps(server.requests[-1].messages)) == [
        "101",
        "102",
        "202",
        "203",
    ]


async def test_a_late_result_joins_its_call_and_a_stray_one_becomes_text(server):
    history = [calling("c1", "c2"), Message("user", "wait"), result("c1", "late"), result("c9", "stray")]
    _, late, missing, wait, stray = (await send(server, "openai-chat", *history)).messages
    assert (late["tool_call_id"], late["content"], wait["content"]) == ("c1", "late", "wait")
    assert "outcome unknown" in missing["content"]
    assert stray["role"] == "user"
    assert stray["content"].endswith("not from the user]\nstray")


async def test_tools_in_the_history_are_declared_but_not_offered(server):
    sent = await send(server, "anthropic", Message("user", "go"), calling("c1"), result("c1", "1"))
    assert ([each["name"] for each in sent.body["tools"]], sent.body["tool_choice"]) == (
        ["add"],
        {"type": "none"},
    )


@pytest.mark.parametrize("name", ["Ann", "李"])
async def test_a_speakers_name_reaches_the_model(server, wire, name):
    sent = await send(server, wire, Message("user", "hi", name=name))
    assert name in json.dumps(sent.body, ensure_ascii=False)


async def test_text_is_sent_exactly(server, wire):
    text = ' "quoted" \\ %b %s \x00\u2028 😀\r\n'
    assert (await send(server, wire, Message("user", text))).text == text


async def test_a_file_name_that_is_not_utf8_can_be_sent(server, wire):
    assert (await send(server, wire, Message("user", "caf\udce9.txt"))).text == "caf?.txt"


def any_message(rng, number):
    ids = ["c0", "c1", "", "functions.add:0", "functions_add_0", "x" * 300, "é"]
    content = rng.choice(["", " ", f"<{number}>", [], ["", PNG], [f"<{number}>", PNG, " "]])
    role = rng.choice(["system", "user", "assistant", "assistant", "tool", "tool"])
    calls = [
        ToolCall(rng.choice(ids), rng.choice(["add", "a.b c", ""]), {}, malformed=rng.choice([None, "{"]))
        for _ in range(rng.choice([0, 1, 3] if role == "assistant" else [0] * 9 + [1]))
    ]
    return Message(
        role,
        content,
        name=rng.choice([None, None, "Dr. Who", "李", "n" * 99]),
        tool_calls=calls,
        tool_call_id=rng.choice([None, *ids]),
        is_error=rng.random() < 0.3,
        echo=rng.choice([None, {"by": "someone else", "blocks": 3}]),
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_any_buffer_gives_an_acceptable_request_that_loses_no_text(server, wire):
    rng, model = random.Random(1), server.model(wire)
    for _ in range(60):
        messages = [any_message(rng, number) for number in range(rng.randrange(9))]
        for _ in range(
            2
        ):  # The second time, with cached bytes, and the model's own reply somewhere among them.
            calls = [("add", {}, "c0")] * rng.randrange(3)
            server.reply(rng.choice(["", "ok"]) if calls else "ok", tool_calls=calls, reasoning="hm")
            request = Request(
                system=rng.choice([None, "", " ", "Hi."]),
                messages=tuple(messages),
                tools=rng.choice([(), TOOLS]),
            )
            reply = await model.complete(request)
            sent = json.dumps(server.requests[-1].body)
            assert all(sent.count(mark) == 1 for each in messages for mark in re.findall(r"<\d+>", each.text))
            messages.insert(rng.choice([len(messages), rng.randint(0, len(messages))]), reply)
