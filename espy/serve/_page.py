"""The chat page. It is one response, whose policy lets it reach nothing but this server."""

from __future__ import annotations

import functools
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from espy.observe import page as trace_page

ASSETS = Path(__file__).parent / "assets"
SCRIPTS = ("markdown.js", "server.js", "runs.js", "turns.js", "chat.js")
_HEADERS = {
    "content-security-policy": "frame-ancestors 'none'",  # Another site could steal a click on Approve.
    "x-dns-prefetch-control": "off",  # A browser would look up the host of a link that a model wrote.
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


async def chat_page(request: Request) -> Response:
    return Response(_assembled(), headers=_HEADERS, media_type="text/html")


@functools.cache
def _assembled() -> bytes:
    styles = [trace_page.ASSETS / "messages.css", ASSETS / "chat.css"]
    scripts = [trace_page.ASSETS / "dom.js", *(ASSETS / name for name in SCRIPTS)]
    return trace_page.assemble(ASSETS / "chat.html", styles, scripts, "")
