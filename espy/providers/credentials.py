"""A server's key and headers: where the key comes from, and keeping both out of errors and pickles."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias
from urllib.parse import parse_qsl, unquote, urlsplit

import anyio

from espy._values.usage import REFUSED, Usage
from espy.errors import AuthError
from espy.providers.catalog import Provider

ApiKey: TypeAlias = str | Callable[[], str | Awaitable[str]] | None
_NO_KEY = "no-key"  # The SDKs require a key, even for a server that takes none.
_SHORTEST_SECRET = 6  # A shorter value in a header or a query is a setting, such as "1" or "true".
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Credentials:
    """What the user gave to be let in at one provider's server. Each `url` is that server's address."""

    def __init__(self, provider: Provider, api_key: ApiKey, headers: Mapping[str, str] | None) -> None:
        if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
            raise TypeError(f"api_key must be a string or a function, not {type(api_key).__name__}.")
        self._provider = provider
        self.function = api_key if callable(api_key) else None
        # With a function, the client is made with a stand-in, which each request replaces.
        self.key = os.urandom(16).hex() if callable(api_key) else (api_key or "").strip() or None
        self.headers = {} if headers is None else _checked_headers(headers)
        self.has_lost_headers = False

    def __getstate__(self) -> dict[str, Any]:
        has_lost_headers = self.has_lost_headers or bool(self.headers)
        emptied: dict[str, Any] = {"key": None, "function": None, "headers": {}}
        return {**vars(self), **emptied, "has_lost_headers": has_lost_headers}

    def may_use_environment(self, url: str) -> bool:
        """Whether the provider's variables are meant for this server."""
        return self._provider.run_by_espy or self._provider.shares_environment_with(url)

    def read_environment(self, url: str) -> None:
        if self.key is None and self.may_use_environment(url):
            self.key = self._provider.key_from_environment()

    def key_to_send(self, url: str) -> str:
        """Raises `AuthError` if the server needs a key and there is no usable one."""
        provider = self._provider
        if self.has_lost_headers:
            raise AuthError(
                "This model came from a pickle, which never holds headers=. Make it in this process.",
                code="missing_headers",
                usage=Usage(),
            )
        self.read_environment(url)  # The variable may have been set after the model was made.
        if self.key is None:
            if not self._needs_key(url):
                return _NO_KEY
            raise AuthError(
                f"No API key for {provider.name}. Set {provider.key_variables[0]} or pass api_key=. "
                'To run with no key, use the model "local" (ESPY_MODEL=local).',
                code="missing_api_key",
                usage=REFUSED,
            )
        return _printable(self.key)

    @staticmethod
    async def fresh_key(function: Callable[[], Any]) -> str:
        """The key for one request. A sync function runs in a thread, as it may block."""
        key: object
        try:
            if inspect.iscoroutinefunction(function):
                key = function()
            else:  # The result is in a list, since trio won't let a thread return a coroutine.
                [key] = await anyio.to_thread.run_sync(lambda: [function()], abandon_on_cancel=True)
            key = await key if inspect.isawaitable(key) else key
        except Exception as error:
            raise AuthError(f"The api_key function raised {type(error).__name__}.", usage=Usage()) from error
        if not (isinstance(key, str) and key.strip()):
            given = "no text" if isinstance(key, str) else type(key).__name__
            raise AuthError(f"The api_key function must return the key, and gave {given}.", usage=Usage())
        return _printable(key.strip())

    def _needs_key(self, url: str) -> bool:
        provider = self._provider
        if not self.may_use_environment(url) or (provider.is_imitated and not provider.runs(url)):
            return False
        is_in_headers = "authorization" in map(str.lower, self.headers)
        return bool(provider.key_variables) and not is_in_headers

    def advice(self, url: str) -> str:
        """What to tell a user whom the server has not let in."""
        provider = self._provider
        variable = provider.key_variables[0]
        if self.function:
            return "Check the function that was given as api_key=."
        if self.key:
            return f"Check the API key (it comes from api_key=, or at its own address {variable})."
        if self.may_use_environment(url):
            return f"Check the API key (none was sent; set api_key= or {variable})."
        named = f", or the one in {provider.url_variable}" if provider.url_variable else ""
        return (
            f"No key was sent: {variable} goes only to the provider's own address{named}. "
            "Pass this server's key as api_key= (a pickle never holds one)."
        )

    def secrets(self, url: str, client: Any, sent_headers: Mapping[str, str]) -> list[object]:
        """All that must not be shown: its own values, and those of the address, the client and a request."""
        address = urlsplit(url)
        secrets: list[object] = [self.key, address.password, unquote(address.password or "")]
        for value in (*self.headers.values(), *dict(parse_qsl(address.query)).values()):
            last_word = value.rpartition(" ")[2]  # A server may quote "Bearer TOKEN" without "Bearer".
            secrets += [each for each in (value, last_word) if len(each) >= _SHORTEST_SECRET]
        secrets += [getattr(client, name, None) for name in ("api_key", "auth_token")]
        secrets += [sent_headers.get(name, "").rpartition(" ")[2] for name in ("authorization", "api-key")]
        return secrets


def _printable(key: str) -> str:
    if not (key.isascii() and key.isprintable()):
        raise AuthError(
            "The API key contains an invisible or non-ASCII character. Copy it again.", usage=REFUSED
        )
    return key


def redacted(text: str, secrets: Iterable[object]) -> str:
    """`text`, with `[key]` in place of each secret."""
    for secret in secrets:
        if not isinstance(secret, str) or not secret:
            continue
        pattern = re.escape(secret)
        if len(secret) < 8:  # A placeholder key such as "x" is replaced only where it is a whole word.
            pattern = rf"(?<![\w-]){pattern}(?![\w-])"
        text = re.sub(pattern, "[key]", text)
    return text


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A copy of the user's headers. No error here quotes a value, or a name that may be a misplaced value."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a dict, not {type(headers).__name__}.")
    checked = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise ValueError("headers has an illegal name. A name has no spaces or colons, as in X-Team.")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ValueError(f"headers cannot set {name}, which espy writes itself.")
        if not isinstance(value, str):
            raise TypeError(f"The header {name} must be a string, not {type(value).__name__}.")
        checked[name] = value.strip()
        if not (checked[name].isascii() and checked[name].isprintable()):
            raise ValueError(f"The header {name} has a line break, or an invisible or non-ASCII character.")
    return checked


def own_headers_of(client: Any) -> dict[str, str]:
    """The headers of an SDK's client, without its key and those that name the SDK's version."""
    left_out = ("x-stainless", "user-agent", *_KEY_HEADERS)
    headers = client.default_headers.items()
    return {
        name: value
        for name, value in headers
        if isinstance(value, str) and not name.lower().startswith(left_out)
    }


def credentials_of(client: Any) -> str:
    """All the text by which an SDK's client can say who is calling. The SDKs have no one place for it."""
    settings = [
        value for name, value in vars(client).items() if isinstance(value, str) and name != "_version"
    ]
    headers = [value for name, value in client.default_headers.items() if name.lower() in _KEY_HEADERS]
    http = vars(client)["_client"]
    own = [each for each in http.headers.multi_items() if each[0] != "user-agent"]
    return repr([settings, [each for each in headers if isinstance(each, str)], own, str(http.params)])
