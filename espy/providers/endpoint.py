"""An `Endpoint` is a server's address, its key, and the SDK client that reaches it."""

from __future__ import annotations

import hashlib
import inspect
import math
import os
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from espy._concurrency import LOOP_ENDS_SOON, in_forked_child
from espy._values.usage import REFUSED, Usage
from espy.errors import AuthError, ProviderError
from espy.providers.catalog import Provider
from espy.providers.wires.quirks import Quirks

if TYPE_CHECKING:
    import httpx2

DEFAULT_TIMEOUT = 600.0
_CONNECT_TIMEOUT = 30.0
_NO_KEY = "no-key"  # The SDKs require a key, even for a server that takes none.
_LONGEST_ERROR_TEXT = 600
_SHORTEST_SECRET = 6  # A shorter value in a header or a query is a setting, such as "1" or "true".
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_client_lock = threading.Lock()


def _origin(url: str) -> str:
    """The scheme, host and port of `url`, without any user name or password."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    except (ValueError, AttributeError):
        pass
    raise ValueError("base_url must be an http:// or https:// address, such as http://localhost:8000/v1.")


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


class Endpoint:
    """Sends requests to one server, and keeps its key and headers out of errors and pickles.

    The SDK is imported and the key is required only at the first request.

    Attributes:
        origin: The server's scheme, host and port.
        borrowed: Whether the client is the user's own, from `client=`.
    """

    def __init__(
        self,
        provider: Provider,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        timeout: float | None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if api_key is not None and not isinstance(api_key, str):
            raise TypeError(f"api_key must be a string, not {type(api_key).__name__}.")
        if provider.run_by_espy and (base_url or api_key or headers or client is not None):
            raise TypeError(
                f'"{provider.name}" runs its own server, so it takes no base_url, api_key, headers or '
                'client. To reach another server, use "openai-chat:NAME".'
            )
        self.provider = provider
        self.timeout = timeout or DEFAULT_TIMEOUT
        self._key = (api_key or "").strip() or None
        self._headers = {} if headers is None else _checked_headers(headers)
        self._lost_headers = False  # A pickle leaves them out.
        self._used_in: int | None = None  # The process in which a borrowed client has opened connections.
        self._client: Any = None
        self._transport: httpx2.AsyncBaseTransport | None = None
        self.borrowed = client is not None
        if self.borrowed:
            if base_url or api_key:
                raise TypeError("client= has its own base_url and api_key. Set them on the client.")
            self._borrow(client, timeout)
        else:
            if base_url:
                _origin(base_url)  # This refuses what is no address.
            self._url = provider.read_url(base_url) if base_url else provider.url_from_environment()
        self.origin = _origin(self._url) if self._url else ""
        if not self.borrowed and self._shares_environment():
            self._key = self._key or provider.key_from_environment()

    def _borrow(self, client: Any, timeout: float | None) -> None:
        """Use the user's client, with the SDK's own retries turned off."""
        sdk = self.provider.wire().sdk
        if not sdk.package:
            raise TypeError(f"{self.provider.name} takes no client. Give it base_url, api_key or headers.")
        packages = {base.__module__.partition(".")[0] for base in type(client).__mro__}
        is_async = inspect.iscoroutinefunction(getattr(client, "post", None))
        if sdk.package not in packages or not is_async:
            raise TypeError(
                f"{self.provider.name} needs an async client of the {sdk.package} package, "
                f"such as {sdk.client_name}; not {type(client).__name__}."
            )
        self._client = client
        # These go with each request. In older SDKs, a Bedrock client's `with_options` copy has
        # connections of its own, which nobody would close.
        self._request_options: dict[str, Any] = {"max_retries": 0}
        if timeout:
            self._request_options["timeout"] = timeout
        else:
            own = getattr(client.timeout, "read", client.timeout)
            self.timeout = own if isinstance(own, int | float) else math.inf
        if self._headers:
            self._request_options["headers"] = self._headers
        self._url = str(client.base_url)

    def __getstate__(self) -> dict[str, Any]:
        if self.borrowed:
            raise TypeError("A model with client= cannot be pickled, because the client holds credentials.")
        # The URL's user name, password and query may be secret too.
        url = self.origin + urlsplit(self._url).path
        return {
            **vars(self),
            "_url": url,
            "_key": None,
            "_headers": {},
            "_lost_headers": self._lost_headers or bool(self._headers),
            "_client": None,
            "_transport": None,
        }

    def __deepcopy__(self, memo: object) -> Self:
        # Without this, a deep copy would go through __getstate__ and lose the key.
        return self

    @property
    def client(self) -> Any:
        """The SDK client, or `None` before `open`."""
        return self._client

    @property
    def is_standard(self) -> bool:
        """Whether this is the provider's own server, with no address, client or headers from the user."""
        if self.provider.run_by_espy:
            return True
        return self._url == self.provider.url and not (self.borrowed or self._headers or self._lost_headers)

    @property
    def is_providers_own(self) -> bool:
        """Whether the provider runs the server, or espy does."""
        return self.provider.run_by_espy or self.provider.runs(self._url)

    def destination(self) -> str:
        """Its address, and a digest of all else by which a gateway may pick a tenant or a deployment.

        At the provider's own server, a key picks neither. A local model has no destination.
        """
        if self.provider.run_by_espy:
            return ""
        address = urlsplit(self._url)
        headers = dict(self._headers)
        query = sorted(parse_qsl(address.query, keep_blank_values=True))
        key = self._key
        if self.borrowed:
            headers = {**_own_headers_of(self._client), **headers}
            query += sorted((name, str(value)) for name, value in self._client.default_query.items())
            key = _credentials_of(self._client)
        facts = [
            sorted((name.lower(), value) for name, value in headers.items()),
            query,
            address.netloc.rpartition("@")[0],
            None if self.is_providers_own else key,
            self._account_headers() if self._shares_environment() else None,
        ]
        server = self.origin + address.path.rstrip("/")
        return f"{server} {hashlib.sha256(repr(facts).encode()).hexdigest()}" if any(facts) else server

    def _account_headers(self) -> str | None:
        """What the SDK will add to each request from the environment."""
        variable = f"{self.provider.wire().sdk.package.upper()}_CUSTOM_HEADERS"
        return os.environ.get(variable) if self.provider.quirks.gets_account_headers else None

    @property
    def quirks(self) -> Quirks:
        """How this server departs from its wire."""
        quirks = self.provider.quirks
        if self.provider.is_imitated and not self.is_providers_own:
            # It may be any compatible server. Many ignore the newer field, but none ignores this one.
            return attrs.evolve(quirks, output_limit_field="max_tokens")
        return quirks

    def point_at(self, url: str, key: str) -> None:
        """Use the server that espy has started for a local model. A restarted one has a new URL and key."""
        with _client_lock:
            if url != self._url or key != self._key:
                self._url = url
                self._key = key
                self.origin = _origin(url)
                self._client = None

    def open(self) -> None:
        """Make the SDK client, if there is none yet. Raises `AuthError` if there is no usable key."""
        if self._client is None:
            with _client_lock:
                self._client = self._client or self._make_client()
        elif self._used_in is not None and self._used_in != os.getpid():
            raise AuthError(
                "This process was forked from one that had used the model's client=, so the two would "
                "share connections. Make the client and the model in this process.",
                code="forked_client",
                usage=Usage(),
            )

    def _shares_environment(self) -> bool:
        return self.provider.run_by_espy or self.provider.shares_environment_with(self._url)

    def _needs_key(self) -> bool:
        provider = self.provider
        if provider.is_imitated and not self.is_providers_own:
            return False
        is_in_headers = "authorization" in map(str.lower, self._headers)
        return bool(provider.key_variables) and not is_in_headers

    def _find_key(self) -> str:
        provider = self.provider
        if self._lost_headers:
            raise AuthError(
                "This model came from a pickle, which never holds headers=. Make it in this process.",
                code="missing_headers",
                usage=Usage(),
            )
        if self._key is None and not self._shares_environment():
            return _NO_KEY
        # The variable may have been set after the model was made.
        self._key = self._key or provider.key_from_environment()
        if self._key is None:
            if not self._needs_key():
                return _NO_KEY
            raise AuthError(
                f"No API key for {provider.name}. Set {provider.key_variables[0]} or pass api_key=. "
                'To run with no key, use the model "local" (ESPY_MODEL=local).',
                code="missing_api_key",
                usage=REFUSED,
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise AuthError(
                "The API key contains an invisible or non-ASCII character. Copy it again.", usage=REFUSED
            )
        return self._key

    def _make_client(self) -> Any:
        key = self._find_key()
        import httpx2

        from espy.providers.http.pool import Transport

        self._transport = Transport(self.origin)
        http = httpx2.AsyncClient(transport=self._transport, trust_env=False)
        http.headers.clear()
        options: dict[str, Any] = {
            "api_key": key,
            "base_url": self._url,
            "max_retries": 0,
            "timeout": httpx2.Timeout(self.timeout, connect=min(self.timeout, _CONNECT_TIMEOUT)),
            "http_client": http,
        }
        quirks = self.provider.quirks
        if not self._shares_environment():
            quirks = attrs.evolve(quirks, gets_account_headers=False)
        return self.provider.wire().sdk.make_client(quirks, options)

    async def post(self, path: str, body: bytes) -> httpx2.Response:
        """Send a JSON body. The caller reads the response and closes it."""
        import httpx2

        if self.borrowed:
            from pydantic_core import from_json

            # Azure, Bedrock and Vertex clients choose the URL from the body's fields, so they need it parsed.
            target = path
            options = self._request_options
            if LOOP_ENDS_SOON.get():  # The client would keep the connection, which no other loop can use.
                options = {**options, "headers": {**self._headers, "Connection": "close"}}
            payload = {"body": from_json(body), "options": options}
            self._used_in = os.getpid()
        else:
            # Given a whole URL, the SDK skips its own slower joining of the base URL and the path.
            base, _, query = self._url.partition("?")
            target = f"{base.rstrip('/')}{path}"
            if query:
                target += f"&{query}" if "?" in path else f"?{query}"
            payload = {"content": body}
            if self._headers:
                payload["options"] = {"headers": self._headers}
        result = await self._client.post(target, cast_to=httpx2.Response, stream=True, **payload)
        # Older versions of the SDKs wrap the response in a stream of their own.
        response: httpx2.Response = result if isinstance(result, httpx2.Response) else result.response
        return response

    def redact(self, text: str, sent_headers: Mapping[str, str] | None = None) -> str:
        """`text` with `[key]` in place of each credential of this endpoint or of `sent_headers`."""
        address = urlsplit(self._url)
        secrets = [self._key, address.password, unquote(address.password or "")]
        for value in (*self._headers.values(), *dict(parse_qsl(address.query)).values()):
            last_word = value.rpartition(" ")[2]  # A server may quote "Bearer TOKEN" without "Bearer".
            secrets += [each for each in (value, last_word) if len(each) >= _SHORTEST_SECRET]
        for attribute in ("api_key", "auth_token"):
            secrets.append(getattr(self._client, attribute, None))
        for header in ("authorization", "api-key"):
            value = (sent_headers or {}).get(header, "")
            secrets.append(value.rpartition(" ")[2])
        for secret in secrets:
            if not isinstance(secret, str) or not secret:
                continue
            pattern = re.escape(secret)
            if len(secret) < 8:  # A placeholder key such as "x" is replaced only where it is a whole word.
                pattern = rf"(?<![\w-]){pattern}(?![\w-])"
            text = re.sub(pattern, "[key]", text)
        return text

    def finish_error(self, error: ProviderError, model: str, response: httpx2.Response | None) -> None:
        """Make `error` ready to show: its message becomes one short line that names the model and has no key.

        If the error has a second argument, that is advice for the user, and it is never cut off.
        """
        sent_headers = response.request.headers if response is not None else None
        reason, *advice = error.args
        reason = _as_short_sentence(self.redact(reason, sent_headers))
        if isinstance(error, AuthError) and self.provider.key_variables and not self.borrowed:
            advice = [self._advice_on_key()]
        error.args = (" ".join([f"{model}: {reason}", *advice]).strip(),)
        error.model = model
        if error.code:
            error.code = self.redact(error.code, sent_headers)[:100]
        if response is not None:
            request_id = response.headers.get("x-request-id", response.headers.get("request-id"))
            if request_id:
                error.request_id = self.redact(request_id, sent_headers)

    def _advice_on_key(self) -> str:
        provider = self.provider
        variable = provider.key_variables[0]
        if self._key:
            return f"Check the API key (it comes from api_key=, or at its own address {variable})."
        if self._shares_environment():
            return f"Check the API key (none was sent; set api_key= or {variable})."
        named = f", or the one in {provider.url_variable}" if provider.url_variable else ""
        return (
            f"No key was sent: {variable} goes only to the provider's own address{named}. "
            "Pass this server's key as api_key= (a pickle never holds one)."
        )

    async def aclose(self) -> None:
        """Close the idle connections that this endpoint used last."""
        if self._transport is not None:
            await self._transport.aclose()


_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


def _own_headers_of(client: Any) -> dict[str, str]:
    """The headers of an SDK's client, without its key and those that name the SDK's version."""
    left_out = ("x-stainless", "user-agent", *_KEY_HEADERS)
    headers = client.default_headers.items()
    return {
        name: value
        for name, value in headers
        if isinstance(value, str) and not name.lower().startswith(left_out)
    }


def _credentials_of(client: Any) -> str:
    """All the text by which an SDK's client can say who is calling. The SDKs have no one place for it."""
    settings = [
        value for name, value in vars(client).items() if isinstance(value, str) and name != "_version"
    ]
    headers = [value for name, value in client.default_headers.items() if name.lower() in _KEY_HEADERS]
    http = vars(client)["_client"]
    own = [each for each in http.headers.multi_items() if each[0] != "user-agent"]
    return repr([settings, [each for each in headers if isinstance(each, str)], own, str(http.params)])


def _as_short_sentence(text: str) -> str:
    """`text` on one line, without control characters, cut if it is long, and with closing punctuation."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    if len(text) > _LONGEST_ERROR_TEXT:
        return f"{text[:_LONGEST_ERROR_TEXT]}..."
    if text and not text.endswith((".", "!", "?")):
        return f"{text}."
    return text


def _renew_lock() -> None:
    """Another thread may have held the lock when the process forked."""
    global _client_lock
    _client_lock = threading.Lock()


in_forked_child(_renew_lock)
