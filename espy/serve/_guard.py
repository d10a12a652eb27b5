"""Decides which requests get in, and cancels a request whose client has hung up."""

from __future__ import annotations

import functools
import hmac
import ipaddress
import re
from collections.abc import Iterable
from contextlib import aclosing

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from espy.serve._refusals import Refusal
from espy.serve._sse import cancel_at_hangup

MAX_BODY_BYTES = 32 * 2**20
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_HOST = re.compile(r"(?P<name>\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:[0-9]+)?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*?#@\s]+")


class Rules:
    """Who may use the app. `has_page` says whether it serves one, and the rest are `create_app`'s."""

    def __init__(
        self, api_key: str | None, hosts: Iterable[str] | None, origins: Iterable[str], *, has_page: bool
    ) -> None:
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key.strip()):
            raise ValueError("The server's key is empty, or has a space or a character that is not ASCII.")
        self._key = None if api_key is None else api_key.strip().encode()
        self._local_only = api_key is None and hosts is None
        self._hosts = set(map(_allowed_host, _listed(LOOPBACK_HOSTS if hosts is None else hosts)))
        self.origins = list(map(_allowed_origin, _listed(origins)))
        self._has_page = has_page

    def check(self, request: Request, route: str) -> None:
        """Raise a `Refusal` unless the request may come in."""
        self._check_address(request)
        self._check_host(request)
        for origin in request.headers.getlist("origin"):
            if origin.lower() not in self.origins and not self._is_own_page(origin, request):
                advice = "The server allows one with origins= or --allow-origin."
                raise Refusal(403, f"Pages at {origin!r:.100} may not use this server. {advice}")
        if not (self._has_page and route == "/"):  # The page is where a person types the key.
            self._check_key(request)

    def _is_own_page(self, origin: str, request: Request) -> bool:
        """With any host allowed and no key, a stranger's page could pass for it by pointing its name here."""
        host = request.headers.get("host", "").lower()
        is_trusted = self._key is not None or _is_among(host, {*self._hosts, *LOOPBACK_HOSTS})
        # A proxy that ends TLS leaves the app unable to tell its own scheme.
        return self._has_page and is_trusted and origin.lower() in (f"http://{host}", f"https://{host}")

    def _check_address(self, request: Request) -> None:
        """Any program can send `Host: localhost`, so that header cannot protect an app that has no key."""
        address = request.scope.get("server")
        if self._local_only and address and _is_outside_address(address[0]):
            advice = "To answer on other addresses, it needs api_key= or hosts=."
            raise Refusal(403, f"This server answers only on loopback. {advice}")

    def _check_host(self, request: Request) -> None:
        """A page whose own name now points at this machine sends that name, and may send no `Origin`."""
        host = ",".join(request.headers.getlist("host"))
        if not ("*" in self._hosts or _is_among(host.lower(), self._hosts)):
            advice = "It allows a name with hosts= or --allow-host."
            raise Refusal(421, f"This server does not answer to the host {host!r:.100}. {advice}")

    def _check_key(self, request: Request) -> None:
        if self._key is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._key):
            raise Refusal(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                code="invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )


def _is_among(host: str, allowed: set[str]) -> bool:
    found = _HOST.fullmatch(host)
    return bool(found and allowed & {found[0], found["name"]})


def _listed(values: Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values


def _allowed_host(host: str) -> str:
    name = host.lower()
    if name.count(":") > 1 and not name.startswith("["):  # A header has an IPv6 address in brackets.
        name = f"[{name}]"
    if name != "*" and not _HOST.fullmatch(name):
        raise ValueError(f"A host is a name such as chat.example.com, or * for any; not {host!r}.")
    return name


def _allowed_origin(origin: str) -> str:
    plain = origin.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(plain):
        raise ValueError(f"An origin is a scheme and a host, such as https://example.com; not {origin!r}.")
    return plain


@functools.lru_cache(maxsize=16)
def _is_outside_address(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:  # It is a Unix socket's path, or a test client's name.
        return False


class Guard:
    """Middleware that applies the `Rules`, reads the body, and then watches for a hang-up."""

    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self._app = app
        self._rules = rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        # A load balancer asks for /health by address, and has no key.
        if scope["type"] != "http" or route == "/health":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            self._rules.check(request, route)
            if request.method == "POST" and not route.startswith("/threads/"):  # Those take no body.
                _check_is_json(request)
            body = await _read_body(request)
        except Refusal as refusal:
            response = refusal.for_mcp() if route == "/mcp" else refusal.for_openai()
            await response(scope, receive, send)
            return
        except ClientDisconnect:
            return
        if route.startswith(("/agui/", "/threads/")):  # What these have begun, they finish.
            await self._app(scope, replay(body, then=receive), send)
            return
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_at_hangup, receive, group.cancel_scope)
            await self._app(scope, replay(body), send)
            group.cancel_scope.cancel()


def _check_is_json(request: Request) -> None:
    """A page can post a form or plain text to any address without asking first, but it cannot post JSON."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise Refusal(415, "Send JSON, with the header `Content-Type: application/json`.")


async def _read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared))
    body = bytearray()
    async with aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            body += chunk
            _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise Refusal(413, message, code="request_too_large")


def replay(body: bytes, then: Receive | None = None) -> Receive:
    """A `receive` that gives the body once. Without `then` it next waits, as the guard has the hang-up."""
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        if unread:
            return unread.pop()
        while then is None:
            await anyio.sleep_forever()
        return await then()

    return receive
