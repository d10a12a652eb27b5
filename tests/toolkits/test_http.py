"""The bounds that the HTTP toolkits share, driven through one of them."""

import base64
import gzip
import logging
import os
import socket
from urllib.parse import quote_plus

import anyio
import pytest

from espy import ToolError
from espy.toolkits import OpenAPIToolkit

KEY = "sk-very/secret+key"


def requests(url, **options):
    kit = OpenAPIToolkit({"openapi": "3.1.0", "paths": {}}, base_url=url, **options)
    return kit.tools[:2]


async def test_a_slow_drip_times_out_and_a_write_is_marked_as_unknown(web):
    web.on("/slow", web.drip)
    get, post = requests(web.url, timeout=0.1)
    with pytest.raises(ToolError, match=r"timed out after 0\.1 s\.$"):
        await get("/slow")
    with pytest.raises(ToolError, match="may have taken effect"):
        await post("/slow")


async def test_an_endless_or_highly_compressed_body_is_cut(web):
    web.on("/endless", web.flood)
    web.on("/packed", gzip.compress(b"a" * 2**25, 1), content_encoding="gzip")
    get, _ = requests(web.url, max_chars=100)
    for path in ("/endless", "/packed"):
        assert "[Cut after 100 of over 8,388,608 characters" in await get(path)


async def test_bodies_are_decoded_as_declared(web):
    web.on(
        "/a",
        gzip.compress("café".encode("latin-1")),
        content_encoding="gzip",
        content_type="text/x; charset=latin-1",
    )
    web.on("/b", "café", content_type="text/plain; charset=nonsense")
    get, _ = requests(web.url)
    assert [await get("/a"), await get("/b")] == ["café", "café"]


async def test_failures_are_results_that_name_the_cause(web):
    web.on("/busy", "slow down", 429, retry_after="7")
    web.on("/circle", status=302, location="/circle")
    web.on("/short", "ab", content_length="10")
    web.on("/garbled", "ab", content_encoding="gzip")
    web.on("/scheme", status=302, location="gopher://127.0.0.1/")
    get, _ = requests(web.url)
    reasons = {"/busy": "HTTP 429 Too Many.*slow down.*Retry-After: 7", "/circle": "more than 10 times"}
    reasons |= {"/short": "complete message body", "/garbled": "decompressing", "/scheme": "http or https"}
    for path, reason in reasons.items():
        with pytest.raises(ToolError, match=reason):
            await get(path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ToolError, match="Could not connect"):
            await requests(f"http://127.0.0.1:{closed.getsockname()[1]}")[0]("/")


async def test_keys_are_in_no_result_error_or_log(web, caplog):
    caplog.set_level(logging.DEBUG)
    echo = f"{KEY} {quote_plus(KEY)} " + KEY.replace("/", "\\/") + " page 2 application/json"
    web.on("/echo", echo, x_echo=KEY)
    web.on("/fail", echo, 401)
    headers = {"Authorization": f"Bearer {KEY}\n", "X-Page": "2", "Accept": "application/json"}
    for get, _ in (requests(web.url, headers=headers), requests(f"{web.url}?api_key={quote_plus(KEY)}")):
        assert await get("/echo") == "[hidden] [hidden] [hidden] page 2 application/json"
        with pytest.raises(ToolError, match="HTTP 401") as error:
            await get("/fail")
        assert "secret" not in f"{error.value} {get.description}"
    assert web.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert web.last.query == {"api_key": [KEY]}
    assert "[hidden]" in caplog.text
    assert "secret" not in caplog.text


async def test_a_key_is_blanked_before_a_cut_could_split_it(web):
    web.on("/echo", f"key: {KEY} and more")
    get, _ = requests(web.url, headers={"X-Api-Key": KEY}, max_chars=12)
    assert "sk-" not in await get("/echo")


async def test_a_password_in_the_base_url_is_sent_as_basic_auth(web):
    web.on("/me", "you are ann:hunter22")
    get, _ = requests(web.url.replace("//", "//ann:hunter22@"))
    assert await get("/me") == "you are ann:[hidden]"
    assert web.last.headers["authorization"] == "Basic " + base64.b64encode(b"ann:hunter22").decode()
    assert "hunter22" not in get.description


@pytest.mark.parametrize("value", [None, "secret\nX-Other: 1", "secret\u2026"])
def test_a_bad_header_fails_at_once_without_being_shown(web, value):
    with pytest.raises(ValueError, match="header X-Key") as error:
        requests(web.url, headers={"X-Key": value})
    assert "secret" not in str(error.value)


async def test_the_proxy_variables_are_obeyed(web, other, monkeypatch):
    get, _ = requests(web.url)
    monkeypatch.setenv("http_proxy", other.url)
    await get("/a")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    await get("/b")
    assert (other.last.target, web.last.target) == (f"{web.url}/a", "/b")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_one_toolkit_serves_many_event_loops_and_leaves_no_socket(web):
    web.on("/slow", web.drip)
    get, _ = requests(web.url)

    async def use():
        with anyio.move_on_after(0.03):
            await get("/slow")
        return await get("/")

    def connections():
        with open("/proc/self/net/tcp") as table:
            rows = [line.split() for line in table]
        return [row for row in rows if row[2].endswith(f":{web.server_port:04X}") and row[9] != "0"]

    assert [anyio.run(use, backend=backend) for backend in ("asyncio", "trio", "asyncio")] == ["{}"] * 3
    assert connections() == []
