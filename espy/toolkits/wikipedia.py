"""Search Wikipedia."""

from __future__ import annotations

import logging
import re
from typing import Any

import httpx

from espy import Tool, ToolError, tool
from espy.toolkits.http import Site, parse_url
from espy.toolkits.limits import TIMEOUT, Limits, shorten

_SEARCH = {
    "action": "query",
    "format": "json",
    "generator": "search",
    "gsrlimit": "3",
    "prop": "extracts|info",
    "inprop": "url",
    "exintro": "1",
    "explaintext": "1",
}


class Wikipedia:
    """The tool `wikipedia`, which gives the introductions of the three articles that best fit a query.

    Args:
        language: The edition's code, such as `"de"`.
        base_url: Another MediaWiki: its origin, or the URL of its `api.php`.
        user_agent: Your program's name and a contact, as in `"my-bot/1.0 (me@example.com)"`. Wikipedia
            allows 200 requests a minute with a contact, and 10 without.
        timeout: The seconds that one search may take.
        max_chars: The length at which a result is cut.

    Attributes:
        tools: The one tool.
    """

    def __init__(
        self,
        language: str = "en",
        *,
        base_url: str | None = None,
        user_agent: str | None = None,
        timeout: float = TIMEOUT,
        max_chars: int = 6000,
    ) -> None:
        if not re.fullmatch(r"simple|[a-z]{2,3}(-[a-z]+)*", language.lower()):
            raise ValueError(f"language must be a Wikipedia code, such as 'en' or 'de', not {language!r}.")
        url = parse_url(base_url or f"https://{language}.wikipedia.org", "base_url")
        if not url.path.endswith(".php"):
            url = url.copy_with(path=url.path.rstrip("/").removesuffix("/w") + "/w/api.php")
        self._url = url
        self._site = Site(url, Limits(timeout, max_chars), confined=True, user_agent=user_agent)
        self.tools: list[Tool[..., Any]] = [tool(self._search, name="wikipedia", repeatable=True)]

    async def _search(self, query: str) -> str:
        """Look up people, places, events and ideas on Wikipedia.

        Args:
            query: A title or a few keywords.
        """
        if not query.strip():
            raise ToolError("The query is empty. Give a title or a few keywords.")
        reply = await self._site.send(httpx.Request("GET", self._url, params={**_SEARCH, "gsrsearch": query}))
        if reply.status in (403, 429) and self._site.is_anonymous:
            # A tool's error goes to the model, and only the user can act on this.
            logging.getLogger("espy").warning(
                "Wikipedia limits requests that give no contact. Pass "
                'Wikipedia(user_agent="my-bot/1.0 (me@example.com)").'
            )
        if not reply.ok:
            raise self._site.failure(reply)
        answer = reply.json_object()
        error = answer.get("error")
        if error:
            reason = error.get("info", error) if isinstance(error, dict) else error
            raise ToolError(
                f"Wikipedia refused the search: {shorten(self._site.secrets.blank(str(reason)), 500)}"
            )
        pages = answer.get("query", {}).get("pages", [])
        ranked = sorted(
            pages.values() if isinstance(pages, dict) else pages, key=lambda page: page.get("index", 0)
        )
        articles = [
            "\n".join(
                filter(None, [f"# {page.get('title')}", page.get("fullurl"), page.get("extract")])
            ).strip()
            for page in ranked
        ]
        text = "\n\n".join(articles) or f"No Wikipedia article fits {shorten(query, 100)!r}. Try other words."
        return self._site.limits.cut(self._site.secrets.blank(text))
