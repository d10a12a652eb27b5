"""Tools by name."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from espy import Tool
from espy.toolkits.arithmetic import calculator
from espy.toolkits.files import Files
from espy.toolkits.serpapi import SerpAPI
from espy.toolkits.webpage import WebPage
from espy.toolkits.wikipedia import Wikipedia

_TOOLKITS: dict[str, Any] = {
    "calculator": None,
    "llm-math": None,
    "files": Files,
    "serpapi": SerpAPI,
    "webpage": WebPage,
    "wikipedia": Wikipedia,
}


def load_tools(names: str | Iterable[str], llm: object = None, **options: Any) -> list[Tool[..., Any]]:
    """The tools of the named toolkits, in order, each once.

    Args:
        names: Any of `calculator` (or `llm-math`), `files` (the current folder, read-only), `serpapi`,
            `webpage` and `wikipedia`.
        llm: Ignored. LangChain's calculator needs a model, and this one does not.
        **options: Arguments for the named toolkits that take them, such as `language="de"` or
            `serpapi_api_key=...`. A toolkit's name in front keeps an option to that toolkit.

    Raises:
        ValueError: A name is unknown.
        TypeError: No named toolkit takes an option.
    """
    chosen = {}
    for name in [names] if isinstance(names, str) else names:
        if name.lower() not in _TOOLKITS:
            raise ValueError(f"There is no toolkit named {name!r}. Choose from {', '.join(_TOOLKITS)}.")
        chosen[_TOOLKITS[name.lower()]] = name.lower()
    tools: list[Tool[..., Any]] = []
    unused = set(options)
    for toolkit, name in chosen.items():
        if toolkit is None:
            tools.append(calculator)
            continue
        arguments = {"root": "."} if toolkit is Files else {}
        for parameter in inspect.signature(toolkit).parameters:
            for option in (parameter, f"{name}_{parameter}"):
                if option in options:
                    arguments[parameter] = options[option]
                    unused.discard(option)
        tools += toolkit(**arguments).tools
    if unused:
        raise TypeError(f"No toolkit among {list(chosen.values())} takes {', '.join(sorted(unused))}.")
    return tools
