import socket
import ssl
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
import trustme
from anyio.streams.tls import TLSListener

from tests.temporal.dev_server import free_port

temporal = pytest.importorskip("espy.temporal", reason="needs the `temporal` extra", exc_type=ImportError)
pytestmark = pytest.mark.xdist_group("temporal")
SECRET = "temporal-key-0123456789"


@asynccontextmanager
async def behind_tls(address, authority):
    """The dev server has no TLS of its own. Gives the address of a proxy that has."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["h2"])
    authority.issue_cert("127.0.0.1").configure_cert(context)

    async def pump(source, sink):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for data in source:
                await sink.send(data)

    async def relay(client):
        upstream = await anyio.connect_tcp("127.0.0.1", int(address.split(":")[1]))
        async with client, upstream, anyio.create_task_group() as pumps:
            pumps.start_soon(pump, client, upstream)
            await pump(upstream, client)

    port = free_port()
    plain = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    async with TLSListener(plain, context, False) as listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, relay)
        yield f"127.0.0.1:{port}"
        group.cancel_scope.cancel()


async def test_the_sdks_variables_give_the_namespace_key_and_certificates(address, monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("TEMPORAL_API_KEY", SECRET)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "other")
    async with behind_tls(address, authority) as secure:
        monkeypatch.setenv("TEMPORAL_ADDRESS", secure)
        client = await temporal.connect()
    assert (client.namespace, client.api_key) == ("other", SECRET)


async def test_a_key_turns_tls_on_and_is_never_shown(address, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", SECRET)
    assert (await temporal.connect(address, tls=False)).api_key is None  # It is not for this address.
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    with pytest.raises(ConnectionError, match="uses TLS") as caught:
        await temporal.connect(address)
    assert SECRET not in str(caught.value)
    assert (await temporal.connect(address, tls=False)).api_key == SECRET


async def test_a_missing_namespace_says_what_to_do(address):
    with pytest.raises(ConnectionError, match="Create the namespace 'nowhere'"):
        await temporal.connect(address, namespace="nowhere")


async def test_an_unreachable_server_says_what_to_do(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"refused.*temporal server start-dev"):
            await temporal.submit_batch("a", [1], tmp_path / "out", f"127.0.0.1:{closed.getsockname()[1]}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("wrong", ["", "127.0.0.1", "http://127.0.0.1:1"])
async def test_an_address_is_host_and_port(wrong):
    with pytest.raises(ValueError, match="HOST:PORT"):
        await temporal.connect(wrong)


def test_trio_is_told_to_use_asyncio():
    with pytest.raises(RuntimeError, match="only on asyncio"):
        anyio.run(temporal.connect, "127.0.0.1:1", backend="trio")
