"""Chooses how to reach a server: with which TLS settings and proxy, and on which kind of connection."""

from __future__ import annotations

import ssl
from functools import cache

import httpx2
import sniffio

from espy._proxies import THIS_COMPUTER, proxy_for
from espy._values.usage import Usage
from espy.errors import ProviderError
from espy.providers.http.sockets import Connection


class Connector:
    """Makes the connections to one server. Only the kind that is needed is imported."""

    def __init__(self, origin: str) -> None:
        self._url = httpx2.URL(origin)
        self._context = _ssl_context() if self._url.scheme == "https" else None
        self._proxy = _proxy(self._url)
        self._is_direct = self._proxy is None and sniffio.current_async_library() == "asyncio"

    def make(self) -> Connection:
        if self._is_direct:
            from espy.providers.http.direct import DirectConnection

            return DirectConnection(self._url, self._context, on_unreadable=self._use_httpcore)
        from espy.providers.http.portable import PortableConnection

        return PortableConnection(self._url, self._context, self._proxy)

    def _use_httpcore(self) -> None:
        """It reads some responses that httptools refuses, such as one that states its length twice."""
        self._is_direct = False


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
