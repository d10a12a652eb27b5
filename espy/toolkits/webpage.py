"""Read a web page."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from typing import Any

import anyio
import httpx

from espy import Tool, ToolError, tool
from espy.errors import needs_extra
from espy.toolkits.addresses import AddressGuard
from espy.toolkits.http import Reply, Site, parse_url
from espy.toolkits.limits import MAX_CHARS, TIMEOUT, Limits, shorten

MAX_PAGE_BYTES = 4 * 2**20
_HTML = ("", "text/html", "application/xhtml+xml")


class WebPage:
    """The tool `read_webpage`, which gives a page's main text as Markdown. Needs the `web` extra.

    It refuses addresses that are not public, after every redirect, and connects to the very address
    that it checked. For that reason it uses no proxy, unless `allow_private` is `True`.

    Args:
        allow_private: `True` for every address, or the host names, addresses and networks to allow.
        user_agent: Your program's name and a contact, for sites that limit requests without one.
        timeout: The seconds that reading one page may take.
        max_chars: The length at which a result is cut. The model can ask for the rest.

    Attributes:
        tools: The one tool.
    """

    def __init__(
        self,
        *,
        allow_private: bool | Iterable[str] = False,
        user_agent: str | None = None,
        timeout: float = TIMEOUT,
        max_chars: int = MAX_CHARS,
    ) -> None:
        with needs_extra("web", "WebPage"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "SOCKS support")  # From its downloader, which is not used.
            import trafilatura
        self._extract = trafilatura.extract
        allowed = [allow_private] if isinstance(allow_private, str) else allow_private or ()
        guard = None if allowed is True else AddressGuard(allowed)
        limits = Limits(timeout, max_chars, MAX_PAGE_BYTES)
        self._site = Site(None, limits, guard=guard, user_agent=user_agent)
        self.tools: list[Tool[..., Any]] = [tool(self._read, name="read_webpage", repeatable=True)]

    async def _read(self, url: str, offset: int = 0) -> str:
        """Read the main text of a web page.

        Args:
            url: The page's http or https address.
            offset: Characters to skip, to go on after a cut.
        """
        limits = self._site.limits
        deadline = anyio.current_time() + limits.timeout
        try:
            address = parse_url(
                url if re.match(r"(?i)\s*[a-z][a-z+-]*:(?!\d)", url) else f"https://{url.strip()}"
            )
        except ValueError as error:
            raise ToolError(str(error)) from None
        reply = await self._site.send(httpx.Request("GET", address))
        if not reply.ok:
            raise ToolError(f"{reply.status_line} from {shorten(reply.url, 200)}.")
        with anyio.move_on_at(deadline) as extracting:
            text = await anyio.to_thread.run_sync(self._main_text, reply, abandon_on_cancel=True)
        if extracting.cancelled_caught:
            raise ToolError(f"Finding the page's text timed out after {limits.timeout:g} s.")
        if not 0 <= offset < len(text):
            raise ToolError(f"offset must be from 0 to {len(text) - 1}.")
        if len(text) - offset > limits.max_chars:
            advice = f"To go on, read it with offset={offset + limits.max_chars}."
        else:
            advice = f"Only the first {MAX_PAGE_BYTES >> 20} MiB of a page are downloaded."
        return limits.cut(text[offset:], advice, partial=reply.partial)

    def _main_text(self, reply: Reply) -> str:
        if reply.is_binary:
            raise ToolError(f"The page is not text but {shorten(reply.media_type, 60) or 'binary data'}.")
        text: str | None = reply.text
        if reply.media_type in _HTML:
            declared = "charset" in reply.headers.get("content-type", "").lower()
            page = text if declared or reply.partial else reply.body  # The library then finds the encoding.
            text = self._extract(page, url=str(reply.url), output_format="markdown", include_links=True)
        if not text or text.isspace():
            raise ToolError("The page has no readable text. It may need JavaScript or a login.")
        return text
