"""Chooses how to reach a server: with which TLS settings, and through which proxy."""

from __future__ import annotations

import ssl
from functools import cache

import httpx2

from espy._proxies import THIS_COMPUTER, proxy_for
from espy._values.usage import Usage
from espy.errors import ProviderError
from espy.providers.http.connection import Connection


class Connector:
    """Makes the connections to one server."""

    def __init__(self, origin: str) -> None:
        self._url = httpx2.URL(origin)
        self._context = _ssl_context() if self._url.scheme == "https" else None
        self._proxy = _proxy(self._url)

    def make(self) -> Connection:
        return Connection(self._url, self._context, self._proxy)


@cache
def _ssl_context() -> ssl.SSLContext:
    """All connections share one, because loading the certificates takes tens of milliseconds."""
    context = httpx2.create_ssl_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def _proxy(url: httpx2.URL) -> httpx2.Proxy | None:
    if url.host in THIS_COMPUTER:
        return None
    try:
        proxy = proxy_for(url.scheme, url.host, url.port)
    except ValueError as error:
        raise ProviderError(str(error), code="connection_error", usage=Usage()) from None
    return httpx2.Proxy(proxy) if proxy else None
