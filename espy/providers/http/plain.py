"""A client for an API that needs no SDK: one POST, with the key in a header."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import anyio
import httpx2


class PlainClient:
    """Takes the options of an SDK's client, and has the few parts of it that espy uses."""

    def __init__(self, credentials: Mapping[str, str], options: Mapping[str, Any]) -> None:
        self.auth_headers = credentials
        self.default_headers = {"content-type": "application/json", **credentials}
        self._http: httpx2.AsyncClient = options["http_client"]
        self._timeout = options["timeout"]

    async def post(
        self, url: str, *, content: bytes, options: Mapping[str, Any] | None = None, **_: object
    ) -> httpx2.Response:
        """The response, with its body still to be read. An error status raises `httpx2.HTTPStatusError`."""
        headers = httpx2.Headers(self.default_headers)
        headers.update((options or {}).get("headers"))
        request = self._http.build_request(
            "POST", url, content=content, headers=headers, timeout=self._timeout
        )
        response = await self._http.send(request, stream=True)
        if response.is_success:
            return response
        try:
            await response.aread()
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()
        raise httpx2.HTTPStatusError(f"HTTP {response.status_code}", request=request, response=response)
