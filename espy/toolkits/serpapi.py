"""Search the web through SerpAPI."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import httpx

from espy import Tool, ToolError, tool
from espy.toolkits.http import Site, parse_url
from espy.toolkits.limits import TIMEOUT, Limits, shorten

_ORIGIN = "https://serpapi.com"
_ANSWER_FIELDS = ("result", "answer", "snippet", "description", "list", "definitions")


class SerpAPI:
    """The tool `Search`, which gives Google's direct answer to a query, if any, and its first five results.

    Args:
        api_key: The key. At SerpAPI's own address, it is `SERPAPI_API_KEY` by default.
        location: Where to search from, such as `"Austin, Texas"`.
        hl: The language of the results, such as `"en"`.
        gl: Their country, such as `"us"`.
        base_url: Another server: its origin, or the URL of its search endpoint.
        timeout: The seconds that one search may take.
        max_chars: The length at which a result is cut.

    Attributes:
        tools: The one tool.
    """

    def __init__(
        self,
        api_key: str | None = None,
        *,
        location: str | None = None,
        hl: str | None = None,
        gl: str | None = None,
        base_url: str | None = None,
        timeout: float = TIMEOUT,
        max_chars: int = 6000,
    ) -> None:
        url = parse_url(base_url or _ORIGIN, "base_url")
        if not api_key and (url.scheme, url.host) != ("https", "serpapi.com"):
            raise ValueError(f"SERPAPI_API_KEY goes only to {_ORIGIN}. Pass this server's key as api_key=.")
        key = (api_key or os.environ.get("SERPAPI_API_KEY", "")).strip()
        if not key:
            raise ValueError("SerpAPI needs a key. Set SERPAPI_API_KEY, or pass api_key=.")
        if not url.path.endswith(("/search", "/search.json")):
            url = url.copy_with(path=url.path.rstrip("/") + "/search.json")
        self._url = url
        self._site = Site(url.copy_set_param("api_key", key), Limits(timeout, max_chars), confined=True)
        settings = {"engine": "google", "location": location, "hl": hl, "gl": gl}
        self._settings = {name: value for name, value in settings.items() if value}
        self.tools: list[Tool[..., Any]] = [tool(self._search, name="Search", repeatable=True)]

    async def _search(self, query: str) -> str:
        """Search the web, for current events and facts.

        Args:
            query: What you would type into a search engine.
        """
        if not query.strip():
            raise ToolError("The query is empty. Say what to search for.")
        reply = await self._site.send(httpx.Request("GET", self._url, params={**self._settings, "q": query}))
        if not reply.ok:
            raise self._site.failure(reply)
        answer = reply.json_object()
        # A search that found nothing has an `error` too.
        if answer.get("error") and answer.get("search_metadata", {}).get("status") != "Success":
            raise ToolError(
                f"The search failed: {shorten(self._site.secrets.blank(str(answer['error'])), 500)}"
            )
        text = "\n\n".join(_findings(answer)) or f"No results for {shorten(query, 100)!r}. Try other words."
        return self._site.limits.cut(self._site.secrets.blank(text))


def _findings(answer: dict[str, Any]) -> Iterator[str]:
    boxes = answer.get("answer_box") or []
    for box in boxes[:1] if isinstance(boxes, list) else [boxes]:
        # Boxes for weather, prices and the like have fields of their own.
        direct = next((box[field] for field in _ANSWER_FIELDS if box.get(field)), None)
        yield f"Answer: {direct or _facts(box)}"
    graph = answer.get("knowledge_graph")
    if graph:
        yield _facts(graph)
    for result in (answer.get("organic_results") or [])[:5]:
        yield "\n".join(str(result[field]) for field in ("title", "snippet", "link") if result.get(field))


def _facts(box: dict[str, Any]) -> str:
    return "; ".join(
        f"{name}: {value}"
        for name, value in box.items()
        if isinstance(value, str | int | float) and not str(value).startswith(("http", "data:", "/"))
    )
