"""The providers that espy knows, and the parameters that a call may have."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs

from espy._values.prices import ListPrice, Price


@attrs.frozen
class Provider:
    """Where a provider is and what it speaks. One with no key variables runs on the user's own machine."""

    name: str
    wire: Literal["chat", "responses", "anthropic"]
    url: str = ""
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    price_list: str | None = None
    default_model: str = ""

    def key_from_environment(self) -> str | None:
        return next(filter(None, (os.environ.get(name, "").strip() for name in self.key_variables)), None)

    def url_from_environment(self) -> str:
        url = os.environ.get(self.url_variable, "").strip()
        if not url or self.name != "ollama":
            return url or self.url
        # OLLAMA_HOST is the server's own setting, so it may be a bare host, or only a port.
        if "://" not in url:
            parts = urlsplit(f"http://{'localhost' if url.startswith(':') else ''}{url}")
            url = f"http://{parts.netloc}{'' if parts.port else ':11434'}{parts.path}"
        return url.rstrip("/").removesuffix("/v1") + "/v1"

    def price(self, model: str, given: Price | None) -> Price | ListPrice:
        if given is not None and not isinstance(given, Price):
            raise TypeError(f"price is a Price(input, output) in dollars per million tokens, not {given!r}.")
        return given or (ListPrice(self.price_list, model) if self.key_variables else Price(0, 0))


_OPENAI = ("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), "openai", "gpt-6-luna")
PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("openai", "responses", *_OPENAI),
        Provider("openai-chat", "chat", *_OPENAI),
        Provider(
            "anthropic",
            "anthropic",
            "https://api.anthropic.com",
            "ANTHROPIC_BASE_URL",
            ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            "anthropic",
            "claude-haiku-5-5",
        ),
        Provider(
            "moonshot",
            "chat",
            "https://api.moonshot.ai/v1",
            "MOONSHOT_BASE_URL",
            ("MOONSHOT_API_KEY",),
            "moonshotai",
            "kimi-k3",
        ),
        Provider("ollama", "chat", "http://localhost:11434/v1", "OLLAMA_HOST"),
        Provider("local", "chat"),
    )
}

_NUMBER = ("a number", (int, float))
PARAMS: dict[str, tuple[str, tuple[type, ...]]] = {
    "temperature": _NUMBER,
    "max_tokens": ("a whole number", (int,)),
    "top_p": _NUMBER,
    "stop": ("a string or a list of strings", (str, list, tuple)),
    "presence_penalty": _NUMBER,
    "frequency_penalty": _NUMBER,
    "seed": ("a whole number", (int,)),
    "reasoning_effort": ("a string", (str,)),
    "extra_body": ("a dict", (Mapping,)),
}


def _suggest(word: str, choices: Iterable[str]) -> str:
    import difflib

    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(word.lower(), choices, 1))


def parse_spec(spec: str) -> tuple[Provider, str]:
    """The provider and the model name in `"PROVIDER:NAME"`. Only `local` may leave the name out."""
    if not isinstance(spec, str):
        raise TypeError(f'A model is named by a "PROVIDER:NAME" string, not by {type(spec).__name__}.')
    prefix, _, name = (part.strip() for part in spec.partition(":"))
    if prefix not in PROVIDERS:
        raise ValueError(
            f"Unknown provider {prefix[:20]!r}.{_suggest(prefix, PROVIDERS)} "
            f'Write "PROVIDER:NAME", where PROVIDER is one of {", ".join(PROVIDERS)}.'
        )
    provider = PROVIDERS[prefix]
    if not name and prefix != "local":
        raise ValueError(f'{spec!r} names no model. Write "{prefix}:{provider.default_model or "NAME"}".')
    return provider, name


def check_params(params: Mapping[str, Any]) -> None:
    """Raise `TypeError` for an unknown param or a value of the wrong type. `None` means unset."""
    for name, value in params.items():
        if name not in PARAMS:
            raise TypeError(
                f"Unknown param {name!r}.{_suggest(name, [*PARAMS, 'base_url', 'api_key', 'timeout'])} "
                f"The params are {', '.join(PARAMS)}; a provider's own go in extra_body."
            )
        if value is None:
            continue
        wanted, types = PARAMS[name]
        wrong = isinstance(value, bool) or not isinstance(value, types)
        if wrong or (name == "stop" and not all(isinstance(each, str) for each in value)):
            raise TypeError(f"{name} must be {wanted}, not {value!r:.60}.")
        if name == "max_tokens" and value < 1:
            raise ValueError(f"max_tokens must be at least 1, not {value}.")
        if name == "extra_body" and (taken := {"messages", "input", "stream"} & set(value)):
            raise ValueError(f"extra_body cannot set {min(taken)!r}, which espy writes itself.")


def check_retries(max_retries: int) -> int:
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValueError(f"max_retries must be a whole number, 0 or more; not {max_retries!r}.")
    return max_retries
