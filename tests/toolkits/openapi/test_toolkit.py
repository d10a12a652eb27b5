import json

import pytest

from espy import Agent, Image, ToolCall, ToolError
from espy.testing import ScriptedModel
from espy.toolkits import OpenAPIToolkit
from tests.toolkits.openapi.specs import UNUSED, toolkit

PATHS = {"/boxes": {"get": {}, "post": {}, "delete": {}}}
SPEC = {"openapi": "3.1.0", "paths": PATHS}
KEY = {"X-Key": "test-key"}


def test_only_get_and_post_are_allowed_by_default():
    kit = OpenAPIToolkit(SPEC, base_url=UNUSED)
    assert {each.name: each.repeatable for each in kit.tools} == {
        "requests_get": True,
        "requests_post": False,
        "json_explorer": True,
    }
    assert [each.name for each in kit.operations] == ["get_boxes", "post_boxes"]
    assert "DELETE" not in kit.tools[-1]("delete boxes")
    with pytest.raises(ValueError, match="FETCH"):
        toolkit(PATHS, methods=["fetch"])


async def test_a_relative_server_is_on_the_specs_origin_and_a_file_asks_for_a_base_url(web, tmp_path):
    spec = SPEC | {"servers": [{"url": "/{version}", "variables": {"version": {"default": "v2"}}}]}
    web.on("/docs/spec.json", spec)
    await OpenAPIToolkit(f"{web.url}/docs/spec.json").operations[0].run({})
    assert web.last.target == "/v2/boxes"
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    with pytest.raises(ValueError, match=r"'/v2'.*base_url="):
        OpenAPIToolkit(tmp_path / "spec.json")


async def test_a_downloaded_spec_does_not_choose_who_gets_the_headers(web, other):
    web.on("/spec.json", SPEC | {"servers": [{"url": other.url}]})
    with pytest.raises(ValueError, match=r"another origin.*base_url="):
        OpenAPIToolkit(f"{web.url}/spec.json", headers=KEY)
    await OpenAPIToolkit(f"{web.url}/spec.json", base_url=other.url, headers=KEY).operations[0].run({})
    assert [each.headers["x-key"] for each in other.requests] == ["test-key"]


async def test_an_operations_own_server_is_used_without_the_headers(web, other):
    paths = {"/uploads": {"post": {"servers": [{"url": f"{other.url}/up"}]}}}
    kit = OpenAPIToolkit(SPEC | {"servers": [{"url": web.url}], "paths": paths}, headers=KEY)
    await kit.operations[0].run({})
    await kit.tools[1]("/uploads")
    assert [(each.target, each.headers["x-key"]) for each in other.requests] == [("/up/uploads", None)] * 2


@pytest.mark.parametrize(
    "url", ["/boxes?a=1", "boxes?a=1", "/v1/boxes?a=1", "{web}/v1/boxes?a=1", " '/boxes?a=1'"]
)
async def test_a_url_may_be_whole_or_a_path(web, url):
    get = toolkit(PATHS, f"{web.url}/v1/", headers=KEY).tools[0]
    await get.run({"url": url.format(web=web.url), "params": {"b": [2, 3]}})
    assert (web.last.target, web.last.headers["x-key"]) == ("/v1/boxes?a=1&b=2&b=3", "test-key")


@pytest.mark.parametrize(
    "url",
    [
        *(
            "{other}/v1/boxes",
            "//{other_host}/v1",
            "http://{host}@{other_host}/v1",
            "https://{host}/v1/boxes",
        ),
        *(
            "{web}/admin",
            "{web}/v10",
            "/../admin",
            "/%2e%2e/admin",
            "/%252e%252e/admin",
            "/..;/admin",
            "/a\\..\\..\\b",
        ),
        "file:///v1/boxes",
    ],
)
async def test_a_url_outside_the_api_is_refused(web, other, url):
    get = toolkit(PATHS, f"{web.url}/v1", headers=KEY).tools[0]
    with pytest.raises(ToolError, match="outside the API"):
        await get(url.format(web=web.url, other=other.url, host=web.url[7:], other_host=other.url[7:]))
    assert web.requests == other.requests == []


async def test_headers_follow_a_redirect_only_while_it_stays_on_the_origin(web, other):
    web.on("/boxes", status=307, location="/moved")
    web.on("/moved", status=302, location=f"{other.url}/away")
    other.on("/away", status=302, location=f"{web.url}/back")
    await toolkit(PATHS, web.url, headers=KEY).tools[1]("/boxes", {"a": 1})
    assert [
        (each.method, each.path, each.headers["x-key"], each.body) for each in web.requests + other.requests
    ] == [
        ("POST", "/boxes", "test-key", b'{"a":1}'),
        ("POST", "/moved", "test-key", b'{"a":1}'),
        ("GET", "/back", None, b""),
        ("GET", "/away", None, b""),
    ]


async def test_a_redirect_takes_no_body_elsewhere(web, other):
    web.on("/boxes", status=307, location=other.url)
    with pytest.raises(ToolError, match="not sent to another origin"):
        await toolkit(PATHS, web.url).tools[1]("/boxes", {"a": 1})
    assert other.requests == []


async def test_a_redirect_reaches_no_other_private_host(network):
    network.redirects["api.invalid"] = "http://10.1.2.3/"
    with pytest.raises(ToolError, match="not a public address"):
        await toolkit(PATHS).tools[0]("/boxes")
    assert network.reached == ["api.invalid"]


async def test_a_huge_response_is_cut_and_says_so(web):
    web.on("/boxes", [{"n": i} for i in range(200_000)])
    result = await toolkit(PATHS, web.url).operations[0].run({})
    assert result.startswith('[{"n": 0}')
    assert "[Cut after 20,000 of 2,888,890 characters" in result
    assert len(result) < 20_200


async def test_empty_picture_and_binary_responses(web):
    png = b"\x89PNG\r\n\x1a\n\0\0"
    web.on("/empty", status=204)
    web.on("/picture", png, content_type="image/png")
    web.on("/sound", b"ID3", content_type="audio/mpeg")
    get = toolkit(PATHS, web.url).tools[0]
    assert await get("/empty") == "HTTP 204 No Content"
    assert await get("/picture") == Image(png)
    assert await get("/sound") == "HTTP 200 OK: 3 bytes of audio/mpeg, not shown."


async def test_an_agent_gets_mistakes_back_as_results_and_never_sees_the_headers(web):
    web.on("/boxes", lambda request: f"{request.headers['x-key']} may not send {request.body.decode()}", 403)
    calls = [
        ToolCall("1", "requests_get", {"url": "/boxes/{id}"}),
        ToolCall("2", "requests_post", {"url": "/boxes", "data": '{"a": 1}'}),
    ]
    kit = toolkit(PATHS, web.url, headers=KEY)
    agent = Agent("", ScriptedModel([calls, "No luck."]), tools=kit)
    assert await agent.ask("Add a box.") == "No luck."
    unfilled, forbidden = (message.text for message in agent.messages.filter("tool"))
    assert "in place of {id}" in unfilled
    assert f'HTTP 403 Forbidden from {web.url}. [hidden] may not send {{"a":1}}' in forbidden
    assert "test-key" not in repr(
        [(each.description, each.parameters) for each in kit.tools + kit.operations]
    )
