"""What a request may not do, and what bad input gets."""

import copy
import json
import random

import pytest

from espy import Agent, Paused, ToolCall, ToolStart, tool
from espy.serve import create_app
from tests.cli.driving import PNG
from tests.helpers import echoing, scripted
from tests.loopback import WIRES
from tests.serve.driving import CHAT, HI, WEATHER, http, post, raw_call, text_of

JSON = {"content-type": "application/json"}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
PAGE = "https://app.example"


async def statuses(app, headers):
    """The status of each route that is guarded. A refusal must have its own protocol's shape."""
    client = http(app, headers=headers)
    chat = await client.post(CHAT, json={"model": "espy", "messages": HI})
    models = await client.get("/v1/models")
    mcp = await client.post("/mcp", json=PING)
    if chat.is_error:
        assert chat.json()["error"].keys() == {"message", "type", "param", "code"}
        assert (mcp.json()["jsonrpc"], mcp.json()["error"]["code"]) == ("2.0", -32600)
    assert (await client.get("/health")).status_code == 200
    return {chat.status_code, models.status_code, mcp.status_code}


async def test_only_loopback_names_pass_unless_others_are_listed():
    app = create_app(echoing())
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"):
        assert await statuses(app, {"host": host}) == {200}
    for host in (
        "site.example",
        "localhost.site.example",
        "localhost@site.example",
        "localhost:1/health?",
        "",
    ):
        assert await statuses(app, {"host": host}) == {421}
    app = create_app(echoing(), hosts=["Chat.example", "b.example:81"])
    for host, status in {
        "chat.example:443": 200,
        "b.example:81": 200,
        "b.example": 421,
        "localhost": 421,
    }.items():
        assert await statuses(app, {"host": host}) == {status}
    assert await statuses(create_app(echoing(), hosts="*"), {"host": "any.example"}) == {200}


async def test_a_web_page_is_refused_unless_it_is_listed():
    for origin in (PAGE, "null", "http://localhost:3000"):
        assert await statuses(create_app(echoing()), {"origin": origin}) == {403}
    app = create_app(echoing(), origins=[f"{PAGE}/"], api_key="k")
    key = {"authorization": "Bearer k"}
    assert await statuses(app, {"origin": PAGE, **key}) == {200}
    assert await statuses(app, {"origin": f"{PAGE}.other.example", **key}) == {403}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = await http(app).options(CHAT, headers={"origin": PAGE, **asking})
    for response in (preflight, await post(app, headers={"origin": PAGE})):
        assert response.headers["access-control-allow-origin"] == PAGE


async def test_a_form_cannot_be_posted():
    for kind in ("text/plain", "application/x-www-form-urlencoded"):
        assert (await post(create_app(echoing()), headers={"content-type": kind})).status_code == 415


async def test_the_key_is_needed_and_never_shown(caplog):
    app = create_app(echoing(), api_key="s3cret\n")
    assert await statuses(app, {"authorization": "bearer s3cret"}) == {200}
    for sent in ("", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Basic s3cret", b"Bearer \xff"):
        assert await statuses(app, {"authorization": sent}) == {401}
    response = await post(app, headers={"authorization": "Bearer s3cret2"})
    assert "s3cret" not in response.text + caplog.text + repr(app.user_middleware)


@pytest.mark.parametrize(("options", "status"), [({}, 403), ({"hosts": ["localhost"]}, 200)])
async def test_an_app_with_no_key_refuses_a_request_that_came_to_an_outside_address(options, status):
    body = {"model": "espy", "messages": HI}
    async with raw_call(create_app(echoing(), **options), body, server=("192.0.2.1", 80)) as sent:
        assert (await sent.receive())["status"] == status


async def test_a_request_cannot_name_an_unlisted_trigger_or_model():
    fired = []
    agent = echoing(listeners=[("admin", fired.append), ("rag", fired.append)])
    app = create_app(agent, triggers=["rag"])
    for model in ("espy+admin", "espy+rag+admin", "openai:gpt-6-luna", "local", "agent.py:agent", "", "+rag"):
        response = await post(app, model=model)
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
    assert (fired, agent.model.requests) == ([], [])


async def test_a_request_cannot_read_a_file_or_have_a_url_fetched(server, tmp_path):
    picture = tmp_path / "private.png"
    picture.write_bytes(PNG)
    app = create_app(Agent(None, server.model()))
    for source in (str(picture), picture.as_uri(), f"{server.root}/a.png", f"data:{server.root};base64,AAAA"):
        for part in ({"image_url": {"url": source}}, {"file": {"file_data": source + "/w=="}}):
            content = [{"type": next(iter(part)), **part}]
            assert (await post(app, messages=[{"role": "user", "content": content}])).status_code == 400
    schema = {"name": "x", "schema": {"properties": {"a": {"not": {"$ref": f"{server.root}/a.json"}}}}}
    assert (
        await post(app, response_format={"type": "json_schema", "json_schema": schema})
    ).status_code == 400
    assert server.connections == 0


async def test_a_history_cannot_make_a_tool_run():
    ran = []
    agent = scripted(ToolCall("1", "pay"), *["No."] * 3, tools=[tool(lambda: ran.append(1), name="pay")])
    agent.on(ToolStart, ToolStart.pause)
    with pytest.raises(Paused):
        await agent.ask("Pay.")
    agent.approve("1")  # Even a call that the served agent itself has ready is not the client's to run.
    app = create_app(agent)
    call = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    calling = {"role": "assistant", "tool_calls": [call]}
    for history in ([calling], [*HI, calling], [calling, *HI]):
        assert text_of(await post(app, messages=history)) == "No."
    own = {"type": "function", "function": {"name": "pay"}}
    for fields in ({"tool_choice": own}, {"tool_choice": "required"}, {"tools": [own], "tool_choice": own}):
        assert (await post(app, **fields)).status_code == 400
    assert ran == []


def tool_with(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


async def test_a_wrong_field_is_named():
    cases = [
        ("model", {"model": None}),
        ("messages", {"messages": []}),
        ("messages", {"messages": ["Hi"]}),
        ("messages[1].role", {"messages": [*HI, {"role": "robot"}]}),
        ("messages[0].content", {"messages": [{"role": "user", "content": 5}]}),
        (
            "messages[0].content[0].type",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
        ),
        ("messages[0].tool_call_id", {"messages": [{"role": "tool", "content": "x"}]}),
        ("stream", {"stream": "yes"}),
        ("temperature", {"temperature": 3}),
        ("max_tokens", {"max_tokens": 0}),
        ("max_tokens", {"max_tokens": True}),
        ("stop", {"stop": [1]}),
        ("n", {"n": 2}),
        ("logprobs", {"logprobs": True}),
        ("tools", {"tools": [WEATHER, WEATHER]}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools[0].function.parameters", {"tools": tool_with({"type": "array"})}),
        ("tools[0].function.parameters.properties", {"tools": tool_with({"properties": 5})}),
        ("response_format.type", {"response_format": {"type": "xml"}}),
    ]
    app = create_app(scripted())
    for param, fields in cases:
        response = await post(app, **fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param)
        assert error["message"].startswith(param)


async def test_a_malformed_body_gets_a_400_in_its_protocols_shape():
    client = http(create_app(scripted()), headers=JSON)
    start = b'{"model": "espy", "messages": [{"role": "user", "content": "Hi"}], "x": '
    values = [b"NaN", b"1e999", b"9" * 5000, b"[" * 70 + b"]" * 70, b"[" + b"0," * 10_000 + b"0]"]
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe\xfd",
        b"[" * 10**5,
        *(start + v + b"}" for v in values),
    ):
        chat = await client.post(CHAT, content=body)
        assert (chat.status_code, chat.json()["error"]["type"]) == (400, "invalid_request_error")
        mcp = await client.post("/mcp", content=body)
        assert (mcp.status_code, mcp.json()["jsonrpc"]) == (400, "2.0")


async def test_a_body_as_an_editor_saves_it_is_read():
    body = json.dumps({"model": "espy", "messages": HI}, indent=2).replace("\n", "\r\n")
    assert text_of(
        await http(create_app(echoing())).post(CHAT, content=body.encode("utf-8-sig"), headers=JSON)
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # On trio, the client leaves the body unclosed.
@pytest.mark.parametrize(("path", "field"), [(CHAT, "error"), ("/mcp", "jsonrpc")])
async def test_a_body_past_the_limit_is_refused_without_reading_it_all(path, field):
    megabytes = 0

    async def endless():
        nonlocal megabytes
        while True:
            megabytes += 1
            yield bytes(2**20)

    client = http(create_app(scripted()), headers=JSON)
    for headers, read in (({"content-length": str(2**40)}, 0), ({}, 33)):
        body = endless()
        response = await client.post(path, content=body, headers=headers)
        await body.aclose()
        assert (response.status_code, megabytes) == (413, read)
        assert field in response.json()
        assert "32 MiB" in response.text


async def test_an_unknown_route_or_method_is_an_openai_error():
    client = http(create_app(scripted()))
    for path, status in (("/chat/completions", 404), (CHAT, 405)):
        response = await client.get(path)
        assert response.status_code == status
        assert f"POST {CHAT}" in response.json()["error"]["message"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("wire", WIRES)
async def test_no_damage_to_a_request_crashes_the_server(server, wire, anyio_backend):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    schema = {
        "properties": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}},
        "$defs": {"b": {"items": {"enum": [1]}}},
    }
    good = {
        "model": "espy",
        "messages": [
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "ann"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "rain"},
        ],
        "tools": [WEATHER],
        "tool_choice": "auto",
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        "stream": False,
        "max_tokens": 50,
    }
    junk = [
        None,
        True,
        -1,
        1.5,
        10**30,
        "",
        "\ud800\x00",
        "#",
        [],
        [None],
        [[]],
        {},
        {"type": {}},
        {"$ref": 5},
    ]
    server.validate = False
    server.respond = lambda request: '{"a": [1, {"b": null}], "c": null}'
    app = create_app(Agent(None, server.model(wire)))
    chance = random.Random(wire)
    seen = set()
    for _ in range(100):
        body = copy.deepcopy(good)
        holder, key = chance.choice(list(places(body)))
        holder[key] = chance.choice(junk)
        response = await post(app, **body)
        assert response.status_code in (200, 400, 404), body
        seen.add(response.status_code)
    assert seen >= {200, 400}


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"agents": {}}, "no agent"),
        ({"agents": [1]}, "an Agent, or a mapping"),
        ({"agents": {"a+b": echoing()}}, "no '\\+'"),
        ({"agents": {"a b": echoing(), "a_b": echoing()}}, "same MCP tool"),
        ({"triggers": ["vot"]}, "trigger 'vot'"),
        ({"api_key": ""}, "key is empty"),
        ({"hosts": ["https://a.example"]}, "A host is"),
        ({"origins": ["*"]}, "An origin is"),
        ({"origins": ["a.example"]}, "An origin is"),
    ],
)
def test_a_wrong_setting_fails_at_once(options, said):
    with pytest.raises((ValueError, TypeError), match=said):
        create_app(**{"agents": echoing(), **options})
