import os

import anyio
import httpx
import pytest

from tests.toolkits.servers import FakeNetwork, WebServer


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def other():
    with WebServer() as server:
        yield server


@pytest.fixture
def network(monkeypatch):
    fake = FakeNetwork()
    monkeypatch.setattr(anyio, "getaddrinfo", fake.getaddrinfo)
    monkeypatch.setattr(httpx, "AsyncHTTPTransport", fake.transport)
    return fake
