"""One HTTP exchange for a tool: bounded in time and size, with keys sent to one origin and never shown.

Each exchange opens and closes its own connection, so a toolkit belongs to no event loop and needs no
closing. It drives httpx's transport, not its client, which would log each URL with its key and
decompress without a limit.
"""

from __future__ import annotations

import base64
import functools
import json
import re
import ssl
import zlib
from collections.abc import Mapping
from typing import Any

import anyio
import attrs
import httpx

from espy import ToolError
from espy._charsets import browser_encoding
from espy._proxies import proxy_for
from espy.toolkits.addresses import AddressGuard
from espy.toolkits.limits import Limits, shorten
from espy.toolkits.secrets import Secrets

USER_AGENT = "espy-agents/0.2 (Python agent library)"
MAX_REDIRECTS = 10
READING_METHODS = ("GET", "HEAD", "OPTIONS")
_BINARY = r"image/(?!svg)|audio/|video/|font/|application/(pdf|g?zip)"


def parse_url(text: str, what: str = "The URL") -> httpx.URL:
    """`text` as an absolute http or https URL, else a `ValueError`, which leaves out a URL's possible key."""
    try:
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ValueError(f"{what} must be a full http or https URL, such as https://example.com/path.")


def origin(url: httpx.URL) -> str:
    """The scheme, host and port of `url`, which are safe to show."""
    return f"{url.scheme}://{url.netloc.decode()}"


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """`headers` under lower-case names. A bad one fails here, since httpx's own error would quote it."""
    checked = {}
    for name, value in (headers or {}).items():
        if not re.fullmatch(r"(?a)[\w!#$%&'*+.^`|~-]+", name):
            raise ValueError("A header's name is not valid. Give headers as {'Name': 'value'}.")
        if not isinstance(value, str) or not re.fullmatch(r"[\t -~]*", value.strip()):
            raise ValueError(f"The header {name} must be one line of ASCII text. Is its value set?")
        checked[name.lower()] = value.strip()
    return checked


@attrs.frozen(repr=False)
class Reply:
    """A response, with at most `max_bytes` of its body; `partial` says that there was more."""

    url: httpx.URL
    status: int
    headers: httpx.Headers
    body: bytes
    partial: bool

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def status_line(self) -> str:
        return f"HTTP {self.status} {httpx.codes.get_reason_phrase(self.status)}".strip()

    @property
    def media_type(self) -> str:
        return str(self.headers.get("content-type", "")).partition(";")[0].strip().lower()

    @property
    def is_binary(self) -> bool:
        return bool(re.match(_BINARY, self.media_type)) or "\0" in self.text[:8000]

    @functools.cached_property
    def text(self) -> str:
        declared = [(name, value) for name, value in self.headers.raw if name.lower() == b"content-type"]
        encoding = httpx.Response(200, headers=declared).encoding or "utf-8"
        return self.body.decode(browser_encoding(encoding), "replace")

    def json_object(self) -> dict[str, Any]:
        """The body, if it is a JSON object; else a `ToolError`."""
        try:
            value = json.loads(self.body)
            if isinstance(value, dict):
                return value
        except (ValueError, RecursionError):
            pass
        problem = "too large" if self.partial else "not the JSON that was expected"
        raise ToolError(f"The answer of {origin(self.url)} ({self.status_line}) is {problem}.")


class Site:
    """Sends requests. `headers`, and any query or password in `url`, go to the origin of `url` alone.

    Args:
        url: The service's address, if there is one service.
        headers: The user's headers.
        limits: The bounds of one exchange, redirects included.
        guard: Checks each connection, except those to the host of `url`.
        confined: Refuse a redirect to another origin.
        user_agent: What every origin is told of who is asking.
    """

    def __init__(
        self,
        url: httpx.URL | None,
        limits: Limits,
        *,
        headers: Mapping[str, str] | None = None,
        guard: AddressGuard | None = None,
        confined: bool = False,
        user_agent: str | None = None,
    ) -> None:
        if user_agent:
            self._user_agent = checked_headers({"user-agent": user_agent})["user-agent"]
        else:
            self._user_agent = USER_AGENT
        self.headers = checked_headers(headers)
        self.query = url.params if url else httpx.QueryParams()
        if url and url.userinfo:
            login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self.headers.setdefault("authorization", f"Basic {login}")
        self.url = url.copy_with(userinfo=b"", query=None, fragment=None) if url else None
        self.limits = limits
        self.secrets = Secrets([*self.headers.items(), *self.query.multi_items()])
        self._guard = guard
        self._confined = confined

    @property
    def is_anonymous(self) -> bool:
        """Whether its User-Agent is espy's own, which names no contact."""
        return self._user_agent == USER_AGENT

    async def send(self, request: httpx.Request) -> Reply:
        """The final response, whatever its status. Any failure is a `ToolError` with no key in it."""
        try:
            with self.secrets.kept_out_of_logs(), anyio.fail_after(self.limits.timeout):
                return await self._follow(request)
        except TimeoutError:
            problem = f"timed out after {self.limits.timeout:g} s."
        except httpx.ConnectError as error:
            raise ToolError(
                self.secrets.blank(f"Could not connect to {origin(request.url)}: {error}")
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, zlib.error) as error:
            problem = f"failed: {str(error).rstrip('.') or type(error).__name__}."
        if request.method not in READING_METHODS:
            problem += " It may have taken effect: check before sending it again."
        raise ToolError(shorten(self.secrets.blank(f"The request to {origin(request.url)} {problem}"), 1000))

    def failure(self, reply: Reply) -> ToolError:
        """The error for a response that is not a success."""
        detail = shorten(self.secrets.blank(reply.text), min(self.limits.max_chars, 2000))
        wait = reply.headers.get("retry-after")
        if wait:
            detail += f" (Retry-After: {shorten(self.secrets.blank(wait), 40)})"
        return ToolError(f"{reply.status_line} from {origin(reply.url)}. {detail}".strip())

    async def _follow(self, request: httpx.Request) -> Reply:
        trusted = True
        for _ in range(MAX_REDIRECTS + 1):
            # Trust is not regained: another origin must not steer a request that carries the keys.
            trusted = trusted and self.url is not None and _shares_keys(self.url, request.url)
            if self._confined and not trusted:
                raise ValueError(f"it was redirected to another origin, {origin(request.url)}")
            reply = await self._connect(request, trusted)
            if reply.status not in (301, 302, 303, 307, 308) or "location" not in reply.headers:
                return reply
            request = _redirected(request, reply)
        raise ValueError(f"it was redirected more than {MAX_REDIRECTS} times")

    async def _connect(self, request: httpx.Request, trusted: bool) -> Reply:
        url = request.url.copy_with(userinfo=b"")
        headers = httpx.Headers({"user-agent": self._user_agent, "accept": "*/*"})
        headers.update(request.headers)
        if trusted:
            headers.update(self.headers)
            if "cookie" in self.headers and "cookie" in request.headers:
                headers["cookie"] += f"; {request.headers['cookie']}"
            if self.query:
                url = url.copy_merge_params(self.query)
        headers["accept-encoding"] = "gzip"
        host = url.raw_host.decode()
        if self._guard is None or (self.url and self.url.host == url.host):
            targets = [url]
            proxy = proxy_for(url.scheme, url.host, url.port)
        else:  # A proxy would look the name up again, out of the guard's sight.
            targets = [url.copy_with(host=each) for each in await self._guard.resolve(host)]
            proxy = None
        while True:
            # With several addresses, a dead one must leave time for the next.
            extensions: dict[str, Any] = {"timeout": {"connect": 5 if len(targets) > 1 else None}}
            if targets[0] is not url:
                extensions["sni_hostname"] = host  # The certificate must still be the name's.
            hop = httpx.Request(
                request.method, targets.pop(0), headers=headers, content=request.read(), extensions=extensions
            )
            try:
                return attrs.evolve(await self._exchange(hop, proxy), url=request.url)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not targets:
                    raise

    async def _exchange(self, request: httpx.Request, proxy: str | None) -> Reply:
        limit = self.limits.max_bytes
        raw = bytearray()
        transport = httpx.AsyncHTTPTransport(verify=ssl_context(), proxy=proxy)
        try:
            response = await transport.handle_async_request(request)
            with anyio.CancelScope() as reading:
                async for chunk in response.aiter_raw():
                    raw += chunk
                    if len(raw) > limit:
                        reading.cancel()  # A break would leave httpx's nested generators unfinished.
        finally:
            with anyio.CancelScope(shield=True):
                await transport.aclose()
        body = bytes(raw)
        if body and response.headers.get("content-encoding", "identity").lower() in (
            "gzip",
            "x-gzip",
            "deflate",
        ):
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, limit + 1)
        partial = max(len(raw), len(body)) > limit
        return Reply(request.url, response.status_code, response.headers, body[:limit], partial)


@functools.cache
def ssl_context() -> ssl.SSLContext:
    """One context for every request, since making one takes tens of milliseconds."""
    return httpx.create_ssl_context()


def _shares_keys(home: httpx.URL, url: httpx.URL) -> bool:
    upgraded = home.port is None and origin(url) == origin(home.copy_with(scheme="https"))
    return origin(url) == origin(home) or upgraded


def _redirected(request: httpx.Request, reply: Reply) -> httpx.Request:
    url = parse_url(str(request.url.join(reply.headers["location"])), "a redirect's target")
    stays = _shares_keys(request.url, url)
    headers = {name: value for name, value in request.headers.items() if stays and name != "host"}
    if request.method != "HEAD" and (
        reply.status == 303 or (reply.status < 303 and request.method == "POST")
    ):
        return httpx.Request(
            "GET", url, headers={k: v for k, v in headers.items() if not k.startswith("content-")}
        )
    if not stays and request.method not in READING_METHODS:
        raise ValueError(
            f"it was redirected to {origin(url)}, and a {request.method} is not sent to another origin"
        )
    return httpx.Request(request.method, url, headers=headers, content=request.read())
