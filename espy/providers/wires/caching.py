"""The rules of the providers' prompt caches, and the marks that tell them what to keep."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

import attrs

from espy._values.request import Request

HINT = "cache_plan"
"""The key of a `CachePlan` in a request's hints. Hints are no part of a journal's key."""


@attrs.frozen
class CacheRules:
    """How a family of models caches the start of a request.

    Attributes:
        models: A regular expression that is found in the names of these models.
        least_tokens: The shortest prefix that is cached.
        mark: The field that asks for a prefix to be cached. Without one, every prefix is, at no charge.
    """

    models: str
    least_tokens: int
    mark: Literal["cache_control", "prompt_cache_breakpoint"] | None = None


AUTOMATIC = CacheRules("", 1024)
GPT = CacheRules(r"gpt-(5\.([6-9]|\d\d)|[6-9])", 1024, "prompt_cache_breakpoint")
CLAUDE = (
    CacheRules(r"claude.*(-5[-.]5|opus-5|fable)", 512, "cache_control"),
    CacheRules(r"claude.*(haiku|opus)", 4096, "cache_control"),
    CacheRules(r"claude", 1024, "cache_control"),
)


def rules_for(model: str, families: tuple[CacheRules, ...]) -> CacheRules | None:
    """The rules of the first family that the model belongs to."""
    return next((rules for rules in families if re.search(rules.models, model)), None)


@attrs.frozen(kw_only=True)
class CachePlan:
    """What the engine wants cached of one long request.

    Attributes:
        marks: Where its shared parts end, as numbers of messages. 0 is the end of the tools and the
            system prompt. There are at most three.
        whole: Whether to cache the whole request too.
        awaited: Whether other calls may wait for this reply to begin. It is then asked for as a stream.
        sending: The function to call once the SDK is loaded, which starts the time that others wait.
        began: The function to call when the reply begins, which is when the cache can be read.
    """

    marks: tuple[int, ...]
    whole: bool
    awaited: bool
    sending: Callable[[], None]
    began: Callable[[], None]


def plan_of(request: Request) -> CachePlan | None:
    plan: CachePlan | None = request.hints.get(HINT)
    return plan
