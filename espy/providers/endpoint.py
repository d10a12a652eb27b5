"""A server, its key and the SDK client that reaches it."""

from __future__ import annotations

import inspect
import os
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from espy._values.usage import REFUSED
from espy.errors import AuthError, ProviderError
from espy.providers.catalog import Provider

if TYPE_CHECKING:
    import httpx2

DEFAULT_TIMEOUT = 600.0
_CONNECT_TIMEOUT = 30.0
_NO_KEY = "no-key"
# The SDKs describe the computer in these. No server needs them, and headers are much of a call's cost.
_TELEMETRY = [
    f"X-Stainless-{name}"
    for name in ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Runtime-Version", "Async")
]
_opening = threading.Lock()


def _origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    except (ValueError, AttributeError):
        pass
    raise ValueError("base_url must be an http:// or https:// address, such as http://localhost:8000/v1.")


class Endpoint:
    """Makes single attempts. Constructing one imports nothing, opens nothing and needs no key."""

    def __init__(
        self,
        provider: Provider,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        timeout: float | None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if api_key is not None and not isinstance(api_key, str):
            raise TypeError(f"api_key must be a string, not {type(api_key).__name__}.")
        if provider.name == "local" and (base_url or api_key or client is not None):
            raise TypeError('"local" runs its own server. To reach another, use "openai-chat:NAME".')
        self.provider = provider
        self.timeout = timeout or DEFAULT_TIMEOUT
        self._key = (api_key or "").strip() or None
        self._client: Any = None
        self._transport: httpx2.AsyncBaseTransport | None = None
        self.borrowed = client is not None
        if self.borrowed:
            if base_url or api_key:
                raise TypeError("client= has its own base_url and api_key. Set them on the client.")
            self._borrow(client, timeout)
        else:
            self._url = base_url or provider.url_from_environment()
            self._key = self._key or provider.key_from_environment()
        self.origin = _origin(self._url) if self._url else ""

    def _borrow(self, client: Any, timeout: float | None) -> None:
        sdk = "anthropic" if self.provider.wire == "anthropic" else "openai"
        packages = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
        if sdk not in packages or not inspect.iscoroutinefunction(getattr(client, "post", None)):
            example = "AsyncAnthropic" if sdk == "anthropic" else "AsyncOpenAI"
            raise TypeError(
                f"{self.provider.name} needs an async client of the {sdk} package, such as {example}; "
                f"not {type(client).__name__}."
            )
        self._client = client
        # These go with each request. In older SDKs, a Bedrock client's `with_options` copy has
        # connections of its own, which nobody would close.
        self._request_options: dict[str, Any] = {"max_retries": 0}
        if timeout:
            self._request_options["timeout"] = timeout
        self._url = str(client.base_url)

    def __getstate__(self) -> dict[str, Any]:
        if self.borrowed:
            raise TypeError("A model with client= cannot be pickled, because the client holds credentials.")
        url = self.origin + urlsplit(self._url).path
        return {**vars(self), "_url": url, "_key": None, "_client": None, "_transport": None}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def move(self, url: str, key: str) -> None:
        """Point at the server that the `local` provider has started."""
        with _opening:
            if (url, key) != (self._url, self._key):
                self._url, self._key, self.origin, self._client = url, key, _origin(url), None

    def open(self) -> None:
        """Make the SDK client, if it is not yet made. Raises `AuthError` if there is no usable key."""
        if self._client is None:
            with _opening:
                self._client = self._client or self._make_client()

    def _find_key(self) -> str:
        provider = self.provider
        key = self._key = self._key or provider.key_from_environment()
        own_server = provider.name == "openai-chat" and self.origin != _origin(provider.url)
        if key is None and provider.key_variables and not own_server:
            raise AuthError(
                f"No API key for {provider.name}. Set {provider.key_variables[0]} or pass api_key=. "
                'To run with no key, use the model "local" (ESPY_MODEL=local).',
                code="missing_api_key",
                usage=REFUSED,
            )
        if key and not (key.isascii() and key.isprintable()):
            raise AuthError("The API key has a character that no key has. Copy it again.", usage=REFUSED)
        return key or _NO_KEY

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
        if self.provider.wire == "anthropic":
            import anthropic

            options["default_headers"] = dict.fromkeys(_TELEMETRY, anthropic.omit)
            return anthropic.AsyncAnthropic(**options, open_telemetry=False)
        import openai

        options["default_headers"] = dict.fromkeys(_TELEMETRY, openai.omit)
        if not self.provider.name.startswith("openai"):
            options["default_headers"].update(_without_openai_account(openai.omit, key))
        return openai.AsyncOpenAI(**options)

    async def post(self, path: str, body: bytes) -> httpx2.Response:
        """Send a JSON body. The response is unread, and the caller closes it."""
        import httpx2

        # Azure, Bedrock and Vertex clients route by the body's fields, so they need it parsed.
        if self.borrowed:
            from pydantic_core import from_json

            payload = {"body": from_json(body), "options": self._request_options}
        else:
            # A whole address spares the SDK from joining one for each request.
            base, mark, query = self._url.partition("?")
            path, payload = f"{base.rstrip('/')}{path}{mark}{query}", {"content": body}
        result = await self._client.post(path, cast_to=httpx2.Response, stream=True, **payload)
        # Older versions of the SDKs wrap the response in a stream of their own.
        response: httpx2.Response = result if isinstance(result, httpx2.Response) else result.response
        return response

    @property
    def client(self) -> Any:
        return self._client

    def blank(self, text: str, sent: Mapping[str, str] | None = None) -> str:
        """`text` without any credential of this endpoint, or of the request headers in `sent`."""
        secrets = [self._key, urlsplit(self._url).password]
        secrets += [getattr(self._client, name, None) for name in ("api_key", "auth_token")]
        secrets += [(sent or {}).get(name, "").rpartition(" ")[2] for name in ("authorization", "api-key")]
        for secret in secrets:
            if isinstance(secret, str) and secret:
                # A placeholder such as "x" is blanked only as a whole word.
                pattern = (
                    re.escape(secret) if len(secret) >= 8 else rf"(?<![\w-]){re.escape(secret)}(?![\w-])"
                )
                text = re.sub(pattern, "[key]", text)
        return text

    def sign(self, error: ProviderError, model: str, response: httpx2.Response | None) -> ProviderError:
        """Make `error` fit to show: one short line that names the model and holds no key.

        A second argument of the error is advice, which is kept whole however long the first is.
        """
        sent = response.request.headers if response is not None else None
        said, *advice = error.args
        said = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", self.blank(said, sent)).strip()
        said = said if len(said) <= 600 else f"{said[:600]}..."
        if isinstance(error, AuthError) and self.provider.key_variables and not self.borrowed:
            state = "it comes from" if self._key else "none was sent; set"
            advice = [f"Check the API key ({state} api_key= or {self.provider.key_variables[0]})."]
        error.args = (" ".join([f"{model}: {said}{'' if said[-1:] in '.!?' else '.'}", *advice]).strip(),)
        error.code = error.code and self.blank(error.code, sent)[:100]
        if response is not None and (
            id := response.headers.get("x-request-id", response.headers.get("request-id"))
        ):
            error.request_id = self.blank(id, sent)
        return error

    async def aclose(self) -> None:
        if self._transport is not None:
            await self._transport.aclose()


def _without_openai_account(omit: object, key: str) -> dict[str, object]:
    """Headers that undo what the SDK reads from the environment, which is meant for OpenAI alone."""
    custom = [
        line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    ]
    # This includes a lower-case "authorization", which older SDKs would send in place of the one below.
    names = [name for name in custom if name]
    return {
        **dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *names], omit),
        "Authorization": f"Bearer {key}",
    }
