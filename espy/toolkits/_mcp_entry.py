"""The keys that editors and other clients write in an entry of an `mcpServers` file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
# The spellings of each setting.
_TYPE = ("type", "transport", "transportType")
_URL = ("serverUrl", "httpUrl")
_ONLY = ("includeTools",)
_EXCEPT = ("excludeTools", "disabledTools")
# These are for a client's own screens and approval prompts.
_IGNORED = ("name", "description", "icon", "autoApprove", "alwaysAllow", "trust")
_KNOWN = {*_TYPE, *_URL, *_ONLY, *_EXCEPT, *_IGNORED, "disabled", "enabled"}


@attrs.frozen
class Entry:
    """What an entry says besides `MCP`'s own arguments.

    Attributes:
        transport: `"stdio"`, `"http"` or `"sse"`, if the entry names one.
        only: The only tools to offer, if the entry lists them.
    """

    transport: str | None
    url: str | None
    disabled: bool
    only: list[str] | None
    left_out: list[str]

    def offers(self, tool: str) -> bool:
        return tool not in self.left_out and (self.only is None or tool in self.only)


def read_entry(keys: Mapping[str, Any]) -> Entry:
    """Raises `TypeError` for a key that espy would have to pass over, and `ValueError` for a bad type."""
    unknown = sorted(keys.keys() - _KNOWN)
    if unknown:
        raise TypeError(f"MCP does not know {unknown[0]!r:.60}. Take it out of the arguments or the entry.")

    def first(names: tuple[str, ...]) -> Any:
        return next((keys[name] for name in names if keys.get(name) is not None), None)

    for name in (*_ONLY, *_EXCEPT):
        if not isinstance(keys.get(name), list | tuple | None):
            raise TypeError(f"{name} is a list of tools' names, not {keys[name]!r:.60}.")
    kind = first(_TYPE)
    transport = _TRANSPORTS.get(re.sub("[-_]", "", str(kind).lower()))
    if kind is not None and transport is None:
        raise ValueError(f"An MCP server's type is 'stdio', 'http' or 'sse', not {kind!r:.60}.")
    disabled = bool(keys.get("disabled")) or keys.get("enabled") is False
    left_out = [tool for name in _EXCEPT for tool in keys.get(name) or ()]
    return Entry(transport, first(_URL), disabled, first(_ONLY), left_out)
