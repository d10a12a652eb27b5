"""An `Endpoint` is a server's address, and the SDK client that reaches it."""

from __future__ import annotations

import hashlib
import inspect
import math
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl, urlsplit

import anyio
import attrs

from espy._concurrency import LOOP_ENDS_SOON, in_forked_child
from espy._values.usage import Usage
from espy.errors import AuthError
from espy.providers.catalog import Provider
from espy.providers.credentials import ApiKey, Credentials, credentials_of, own_headers_of
from espy.providers.wires.quirks import Quirks

if TYPE_CHECKING:
    import httpx2

DEFAULT_TIMEOUT = 600.0
_CONNECT_TIMEOUT = 30.0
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


class Endpoint:
    """Sends requests to one server.

    The SDK is imported and the key is required only at the first request.

    Attributes:
        origin: The server's scheme, host and port.
        borrowed: Whether the client is the user's own, from `client=`.
    """

    def __init__(
        self,
        provider: Provider,
        base_url: str | None,
        api_key: ApiKey,
        client: Any,
        timeout: float | None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if provider.run_by_espy and (base_url or api_key or headers or client is not None):
            raise TypeError(
                f'"{provider.name}" runs its own server, so it takes no base_url, api_key, headers or '
                'client. To reach another server, use "openai-chat:NAME".'
            )
        self.provider = provider
        self.timeout = timeout or DEFAULT_TIMEOUT
        self._credentials = Credentials(provider, api_key, headers)
        self._used_in: int | None = None  # The process in which a borrowed client has opened connections.
        self._client: Any = None
        self._http_timeout: Any = None  # The timeout, in the form that the client takes.
        self._omitted_headers: dict[str, Any] = {}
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
            if not (self._url or provider.run_by_espy):
                variable = provider.url_variable
                raise ValueError(
                    f"{provider.name} needs your resource's address. Set {variable}, or pass base_url=."
                )
        self.origin = _origin(self._url) if self._url else ""
        if not self.borrowed:
            self._credentials.read_environment(self._url)

    def _borrow(self, client: Any, timeout: float | None) -> None:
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
        self._http_timeout = timeout or client.timeout
        if not timeout:
            own = getattr(client.timeout, "read", client.timeout)
            self.timeout = own if isinstance(own, int | float) else math.inf
        self._url = str(client.base_url)

    def __getstate__(self) -> dict[str, Any]:
        if self.borrowed:
            raise TypeError("A model with client= cannot be pickled, because the client holds credentials.")
        # The URL's user name, password and query may be secret too.
        url = self.origin + urlsplit(self._url).path
        unopened: dict[str, Any] = {"_client": None, "_transport": None, "_http_timeout": None}
        return {**vars(self), **unopened, "_url": url, "_omitted_headers": {}}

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
        has_headers = self._credentials.headers or self._credentials.has_lost_headers
        return self._url == self.provider.url and not (self.borrowed or has_headers)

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
        headers = dict(self._credentials.headers)
        query = sorted(parse_qsl(address.query, keep_blank_values=True))
        # A function may give any tenant's key for any request, so no two of its requests count as alike.
        key = os.urandom(16).hex() if self._credentials.function else self._credentials.key
        if self.borrowed:
            headers = {**own_headers_of(self._client), **headers}
            query += sorted((name, str(value)) for name, value in self._client.default_query.items())
            key = credentials_of(self._client)
        facts = [
            sorted((name.lower(), value) for name, value in headers.items()),
            query,
            address.netloc.rpartition("@")[0],
            None if self.is_providers_own else key,
            self._account_headers() if self._credentials.may_use_environment(self._url) else None,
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
            if url != self._url or key != self._credentials.key:
                self._url = url
                self._credentials.key = key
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

    def _make_client(self) -> Any:
        key = self._credentials.key_to_send(self._url)
        import httpx2

        from espy.providers.http.pool import Transport

        self._transport = Transport(self.origin)
        http = httpx2.AsyncClient(transport=self._transport, trust_env=False)
        http.headers.clear()
        self._http_timeout = httpx2.Timeout(self.timeout, connect=min(self.timeout, _CONNECT_TIMEOUT))
        options: dict[str, Any] = {
            "api_key": key,
            "base_url": self._url,
            "max_retries": 0,
            "timeout": self._http_timeout,
            "http_client": http,
        }
        quirks = self.provider.quirks
        if not self._credentials.may_use_environment(self._url):
            quirks = attrs.evolve(quirks, gets_account_headers=False)
        sdk = self.provider.wire().sdk
        self._omitted_headers = sdk.omitted_headers()
        return sdk.make_client(quirks, options)

    async def fresh_key(self) -> str | None:
        """The key for one request, if `api_key` is a function."""
        if self._credentials.function is None:
            return None
        with anyio.move_on_after(self.timeout):
            return await self._credentials.fresh_key(self._credentials.function)
        raise AuthError(f"The api_key function gave no key within {self.timeout:g} s.", usage=Usage())

    async def post(self, path: str, body: bytes, fresh_key: str | None) -> httpx2.Response:
        """Send a JSON body. The caller reads the response and closes it."""
        import httpx2

        # These go with each request. In older SDKs, a Bedrock client's `with_options` copy has connections
        # of its own, which nobody would close. It is also quicker than having the SDK copy its defaults.
        headers = {**self._omitted_headers, **self._key_headers(fresh_key), **self._credentials.headers}
        options = {"max_retries": 0, "timeout": self._http_timeout, "headers": headers}
        if self.borrowed:
            from pydantic_core import from_json

            # Azure, Bedrock and Vertex clients choose the URL from the body's fields, so they need it parsed.
            target = path
            if LOOP_ENDS_SOON.get():  # The client would keep the connection, which no other loop can use.
                options["headers"] = {**headers, "Connection": "close"}
            payload = {"body": from_json(body)}
            self._used_in = os.getpid()
        else:
            # Given a whole URL, the SDK skips its own slower joining of the base URL and the path.
            base, _, query = self._url.partition("?")
            target = f"{base.rstrip('/')}{path}"
            if query:
                target += f"&{query}" if "?" in path else f"?{query}"
            payload = {"content": body}
        result = await self._client.post(
            target, cast_to=httpx2.Response, stream=True, options=options, **payload
        )
        # Older versions of the SDKs wrap the response in a stream of their own.
        response: httpx2.Response = result if isinstance(result, httpx2.Response) else result.response
        return response

    def _key_headers(self, key: str | None) -> dict[str, str]:
        """The client's headers that hold its stand-in for a key, with `key` in its place."""
        stand_in = self._credentials.key
        if key is None or stand_in is None:
            return {}
        headers = {**self._client.auth_headers, **self._client.default_headers}
        return {
            name: value.replace(stand_in, key) for name, value in headers.items() if stand_in in str(value)
        }

    def secrets(self, sent_headers: Mapping[str, str]) -> list[object]:
        """What must not be shown in an error about a request with these headers."""
        return self._credentials.secrets(self._url, self._client, sent_headers)

    def advice_on_key(self) -> str | None:
        """What to tell a user whom the server has not let in, if the key is espy's to find."""
        is_ours = self.provider.key_variables and not self.borrowed
        return self._credentials.advice(self._url) if is_ours else None

    async def aclose(self) -> None:
        """Close the idle connections that this endpoint used last."""
        if self._transport is not None:
            await self._transport.aclose()


def _renew_lock() -> None:
    """Another thread may have held the lock when the process forked."""
    global _client_lock
    _client_lock = threading.Lock()


in_forked_child(_renew_lock)
