"""The SDKs that carry the wires' requests, and how to make a client of each."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

import attrs

from espy.providers.wires.quirks import Quirks

# The SDKs describe the computer in these headers. No server needs them, and each one costs CPU time.
_TELEMETRY_HEADERS = [
    f"X-Stainless-{name}"
    for name in ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Runtime-Version", "Async")
]
# They add these to each request that does not itself leave them out.
_PER_REQUEST_HEADERS = ("x-stainless-retry-count", "x-stainless-read-timeout")


@attrs.frozen
class Sdk:
    """A library whose client sends a request with the provider's authentication.

    espy encodes and decodes the JSON itself, and uses only the client's `post` method.

    Attributes:
        package: The package that a user's own `client=` must come from. It is empty if none can be used.
        client_name: Its async client class, for error messages.
        make_client: Makes a client from the provider's quirks and these options: `api_key`, `base_url`,
            `max_retries`, `timeout` and `http_client`.
    """

    package: str
    client_name: str
    make_client: Callable[[Quirks, dict[str, Any]], Any]

    def omitted_headers(self) -> dict[str, Any]:
        """What to give as a request's headers, so that the SDK adds none about its own retries."""
        if not self.package:
            return {}
        return dict.fromkeys(_PER_REQUEST_HEADERS, importlib.import_module(self.package).omit)


def _make_anthropic_client(quirks: Quirks, options: dict[str, Any]) -> Any:
    import anthropic

    headers: dict[str, Any] = dict.fromkeys(_TELEMETRY_HEADERS, anthropic.omit)
    if not quirks.gets_account_headers:
        headers.update(dict.fromkeys(_names_in("ANTHROPIC_CUSTOM_HEADERS"), anthropic.omit))
        _restore_key(headers, options["api_key"])
    return anthropic.AsyncAnthropic(**options, default_headers=headers, open_telemetry=False)


def _make_openai_client(quirks: Quirks, options: dict[str, Any]) -> Any:
    import openai

    headers: dict[str, Any] = dict.fromkeys(_TELEMETRY_HEADERS, openai.omit)
    if not quirks.gets_account_headers:
        names = ["OpenAI-Organization", "OpenAI-Project", *_names_in("OPENAI_CUSTOM_HEADERS")]
        headers.update(dict.fromkeys(names, openai.omit))
        _restore_key(headers, options["api_key"])
    return openai.AsyncOpenAI(**options, default_headers=headers)


def _names_in(variable: str) -> list[str]:
    """The names of the headers that an SDK reads from this environment variable."""
    lines = os.environ.get(variable, "").splitlines()
    return [name for line in lines if (name := line.partition(":")[0].strip())]


def _restore_key(headers: dict[str, Any], key: str) -> None:
    """The environment may name an Authorization header, and leaving that out must not drop the key."""
    headers["Authorization"] = f"Bearer {key}"


def _make_gemini_client(quirks: Quirks, options: dict[str, Any]) -> Any:
    # Google's SDK would bring google-auth, requests and websockets, and would add nothing to one POST.
    from espy.providers.http.plain import PlainClient

    return PlainClient({"x-goog-api-key": options["api_key"]}, options)


def _make_ollama_client(quirks: Quirks, options: dict[str, Any]) -> Any:
    from espy.providers.http.plain import PlainClient

    return PlainClient({"authorization": f"Bearer {options['api_key']}"}, options)


OLLAMA = Sdk("", "", _make_ollama_client)
GEMINI = Sdk("", "", _make_gemini_client)
ANTHROPIC = Sdk("anthropic", "AsyncAnthropic", _make_anthropic_client)
OPENAI = Sdk("openai", "AsyncOpenAI", _make_openai_client)
