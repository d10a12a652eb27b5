import asyncio
import socket
import ssl

import anyio
import pytest
import trustme
from anyio.abc import SocketAttribute

from espy import CompletionModel, ProviderError
from espy.providers.http import connecting
from tests.loopback import Server
from tests.providers.driving import HI


class SecureServer(Server):
    """Serves TLS, directly or as the far end of a proxy's tunnel."""

    tunnel = None

    def get_request(self):
        connection, address = super().get_request()
        if connection.recv(7, socket.MSG_PEEK) == b"CONNECT":
            self.tunnel = connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return self.context.wrap_socket(connection, server_side=True), address


@pytest.fixture
def secure(no_credentials, monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    connecting._ssl_context.cache_clear()
    with SecureServer() as server:
        server.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "0x7f000001").configure_cert(server.context)
        server.url = server.url.replace("http", "https")
        server.respond = lambda request: "ok"
        yield server
    connecting._ssl_context.cache_clear()


async def test_a_tls_connection_is_used_again(secure):
    model = secure.model()
    assert [(await model.complete(HI)).text for _ in range(3)] == ["ok"] * 3
    assert secure.connections == 1


async def test_an_untrusted_certificate_is_refused_and_not_worth_a_retry(secure, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(ProviderError, match="certificate") as caught:
        await secure.model().complete(HI)
    assert (caught.value.retryable, secure.requests) == (False, [])


async def test_tls_goes_through_a_proxys_tunnel(secure, monkeypatch):
    monkeypatch.setenv("https_proxy", secure.root.replace("//", "//me:secret@"))
    monkeypatch.setenv("no_proxy", "")
    # Another spelling of the server's own address.
    assert (
        await secure.model(base_url=secure.url.replace("127.0.0.1", "0x7f000001")).complete(HI)
    ).text == "ok"
    assert b"Proxy-Authorization: Basic" in secure.tunnel
    assert b"Bearer" not in secure.tunnel


async def test_a_proxy_in_the_environment_is_used_unless_the_host_is_exempt(server, monkeypatch):
    server.respond = lambda request: request.path
    monkeypatch.setenv("http_proxy", server.root)
    monkeypatch.setenv("no_proxy", "127.0.1")
    # Short spellings of the server's own address, which is never proxied under its usual names.
    proxied, exempt = (server.url.replace("127.0.0.1", host) for host in ("127.1", "127.0.1"))
    assert (await server.model(base_url=proxied).complete(HI)).text == f"{proxied}/chat/completions"
    assert (await server.model(base_url=exempt).complete(HI)).text == "/v1/chat/completions"
    assert (await server.model().complete(HI)).text == "/v1/chat/completions"


async def test_a_server_that_goes_silent_under_tls_times_out(secure):
    secure.stall()
    with pytest.raises(ProviderError) as caught:
        await secure.model(timeout=1).complete(HI)
    assert caught.value.code == "timeout"


async def test_a_handshake_that_gets_no_answer_is_a_failure_to_connect(no_credentials):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/v1"
        with pytest.raises(ProviderError, match="Could not connect"):
            await CompletionModel("openai-chat:test", base_url=url, timeout=0.2).complete(HI)


async def test_https_to_a_server_without_tls_is_a_failure_to_connect(no_credentials):
    async def answer_in_plain_text(stream):
        async with stream:
            await stream.receive()
            await stream.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        url = f"https://127.0.0.1:{listener.extra(SocketAttribute.local_port)}/v1"
        async with anyio.create_task_group() as group:
            group.start_soon(listener.serve, answer_in_plain_text)
            with pytest.raises(ProviderError, match=r"Could not connect.*SSL"):
                await CompletionModel("openai-chat:test", base_url=url).complete(HI)
            group.cancel_scope.cancel()


async def test_a_server_is_reached_by_its_name(server):
    server.reply("ok")
    model = server.model(base_url=server.url.replace("127.0.0.1", "localhost"))
    assert (await model.complete(HI)).text == "ok"


async def test_a_certificate_for_another_name_is_refused(secure):
    with pytest.raises(ProviderError, match="certificate"):
        await secure.model(base_url=secure.url.replace("127.0.0.1", "localhost")).complete(HI)
    assert not secure.requests


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("turns", range(6))
async def test_a_cancellation_holds_while_a_slower_address_is_given_up(server, monkeypatch, turns):
    loop = asyncio.get_running_loop()
    connect = loop.sock_connect
    connected = asyncio.Event()
    attempts = []

    async def two_addresses(*_, **__):
        return socket.getaddrinfo(*server.server_address, type=socket.SOCK_STREAM) * 2

    async def first_is_silent(sock, address):
        attempts.append(address)
        if len(attempts) == 1:
            await anyio.sleep_forever()
        await connect(sock, address)
        connected.set()

    monkeypatch.setattr(loop, "getaddrinfo", two_addresses)
    monkeypatch.setattr(loop, "sock_connect", first_is_silent)
    server.respond = lambda request: "ok"
    call = asyncio.create_task(
        server.model(base_url=server.url.replace("127.0.0.1", "localhost")).complete(HI)
    )
    await connected.wait()
    for _ in range(turns):
        await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled()
    await server.wait_for_connections(0)
