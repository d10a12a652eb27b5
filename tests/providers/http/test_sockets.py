import socket
import ssl

import pytest
import trustme

from espy import ProviderError
from espy.providers.http import sockets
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
    sockets._ssl_context.cache_clear()
    with SecureServer() as server:
        server.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "0x7f000001").configure_cert(server.context)
        server.url = server.url.replace("http", "https")
        server.respond = lambda request: "ok"
        yield server
    sockets._ssl_context.cache_clear()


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
