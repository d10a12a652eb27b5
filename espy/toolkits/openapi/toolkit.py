"""The toolkit: where an API lives, which URLs belong to it, and the tools that call it."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

import httpx

from espy import Image, Tool, ToolError, tool
from espy._warnings import warn
from espy.toolkits.addresses import AddressGuard
from espy.toolkits.http import READING_METHODS, Site, checked_headers, origin, parse_url
from espy.toolkits.limits import MAX_CHARS, Limits, shorten
from espy.toolkits.openapi.arguments import Arguments
from espy.toolkits.openapi.encoding import build_request, fill_path
from espy.toolkits.openapi.explorer import Explorer
from espy.toolkits.openapi.operations import (
    JSON,
    METHODS,
    PLACEHOLDER,
    Body,
    Operation,
    Parameter,
    read_operations,
    server_url,
)
from espy.toolkits.openapi.schemas import Schemas
from espy.toolkits.openapi.spec import Source, Spec, mapping


class OpenAPIToolkit:
    """Tools for the API that an OpenAPI 3 or Swagger 2 spec describes.

    The spec is read here and now, so from a URL this blocks until it has come.

    Args:
        spec: A path, URL or dict; JSON or YAML. Its `$ref`s may reach only its own folder or origin.
        base_url: The API's URL, in place of the spec's servers. A query in it, such as a key, goes with
            every request.
        headers: Sent to the API's own origin only, and blanked in results.
        methods: The HTTP methods to allow, or `"all"`.
        timeout: The seconds that one request may take.
        max_chars: The length at which a result is cut.

    Attributes:
        tools: `requests_get` and its like for each allowed method, and `json_explorer`.
        operations: One typed tool for each allowed operation, named after its `operationId`.

    Raises:
        ValueError: The spec cannot be read, is past a limit, or does not say where the API is.
    """

    def __init__(
        self,
        spec: Source,
        *,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        methods: str | Iterable[str] = ("GET", "POST"),
        timeout: float = 60.0,
        max_chars: int = MAX_CHARS,
    ) -> None:
        allowed = _methods(methods)
        limits = Limits(timeout, max_chars)
        headers = checked_headers(headers)
        given = parse_url(str(base_url), "base_url") if base_url else None
        document = Spec(spec, given, headers, timeout)
        preset = [f"header:{name}" for name in headers] + [
            f"query:{n.lower()}" for n in (given.params if given else ())
        ]
        preset += [f"cookie:{name.lower()}" for name in re.findall(r"([^\s;=]+)=", headers.get("cookie", ""))]
        self._schemas = Schemas(document)
        self._operations = read_operations(document, self._schemas, allowed, preset)
        if document.broken:
            missing = shorten(", ".join(document.broken), 300)
            warn(f"These $refs of the spec lead nowhere, and are left open: {missing}")

        own_servers = [each.server for each in self._operations if each.server]
        home = given or _absolute(server_url(document) or next(iter(own_servers), "/"), document)
        if headers and not given:
            _check_who_gets_headers(spec, home)
        self._site = Site(home, limits, headers=headers, guard=AddressGuard())
        self._base = _prefix(home)
        self._servers = {
            each: self._base if given else _prefix(_absolute(each, document)) for each in own_servers
        }

        title = shorten(mapping(document.root.get("info")).get("title") or "the API", 80)
        explorer = Explorer(self._operations, self._schemas, limits)
        self.tools: list[Tool[..., Any]] = [
            *(self._request_tool(method, title) for method in allowed),
            tool(explorer.explore, name="json_explorer", repeatable=True),
        ]
        self.operations: list[Tool[..., Any]] = [self._operation_tool(each) for each in self._operations]

    def _request_tool(self, method: str, title: str) -> Tool[..., Any]:
        async def read(url: str, params: dict[str, Any] | None = None) -> str | Image:
            """Send a request.

            Args:
                url: The operation's path with its {placeholders} filled in, or a full URL.
                params: Query parameters.
            """
            return await self._request(method, url, params or {}, None)

        async def write(
            url: str,
            data: dict[str, Any] | list[Any] | str | None = None,
            params: dict[str, Any] | None = None,
        ) -> str | Image:
            """Send a request.

            Args:
                url: The operation's path with its {placeholders} filled in, or a full URL.
                data: The body, as JSON. It is sent in the format that the spec asks for.
                params: Query parameters.
            """
            return await self._request(method, url, params or {}, data)

        return tool(
            read if method in READING_METHODS else write,
            name=f"requests_{method.lower()}",
            description=f"Send a {method} request to {title} at {self._base}. Find the operation with "
            "json_explorer first. Any key is added for you.",
            repeatable=method in READING_METHODS,
        )

    def _operation_tool(self, operation: Operation) -> Tool[..., Any]:
        arguments = functools.cache(lambda: Arguments(operation, self._schemas))

        async def call(**given: Any) -> str | Image:
            values, body, data = arguments().split(given)
            url = self._inside(self._server(operation) + fill_path(operation.path, values))
            return await self._send(build_request(operation.method, url, values, body, data, self._schemas))

        about = [operation.summary, operation.description, "Deprecated." * operation.deprecated]
        return tool(
            call,
            name=operation.name,
            description=shorten(f"{operation.route}: {' '.join(dict.fromkeys(about))}", 1024).rstrip(":"),
            parameters=lambda: arguments().schema(),
            repeatable=operation.method in READING_METHODS,
        )

    async def _request(self, method: str, target: str, params: dict[str, Any], data: Any) -> str | Image:
        target = target.strip().strip("\"'")
        placeholder = PLACEHOLDER.search(target.partition("?")[0])
        if placeholder:
            raise ToolError(f"Put a value in place of {shorten(placeholder[0], 60)} in the URL.")
        if re.match(r"(?i)[a-z][a-z\d+.-]*://|//", target):
            candidates = [target]
        else:
            path = "/" + target.removeprefix("/")
            candidates = [server + path for server in dict.fromkeys([self._base, *self._servers.values()])]
            # Models write a path both with and without the base URL's own, such as /v1.
            whole = origin(httpx.URL(self._base)) + path
            if whole.startswith(self._base + "/"):
                candidates.insert(0, whole)
        urls = [self._inside(each) for each in candidates]
        matches = ((url, operation) for url in urls if (operation := self._match(method, url)))
        url, operation = next(matches, (urls[0], None))

        declared = (
            {each.name: each for each in operation.parameters if each.place != "path"} if operation else {}
        )
        values = [(declared.get(name) or Parameter(name, "query"), value) for name, value in params.items()]
        body = None if data is None else (operation and operation.body) or Body(JSON)
        if body and isinstance(data, str):
            with suppress(ValueError, RecursionError):  # Small models send JSON as a string.
                value = json.loads(data) if re.search("json|form", body.media_type) else None
                if isinstance(value, dict | list):
                    data = value
        return await self._send(build_request(method, url, values, body, data, self._schemas))

    def _server(self, operation: Operation) -> str:
        return self._servers.get(operation.server or "", self._base)

    def _match(self, method: str, url: httpx.URL) -> Operation | None:
        """The operation that `url` names. A fixed path comes before a template, as the specification says."""
        segments = _prefix(url).split("/")
        for operation in sorted(self._operations, key=lambda each: (each.path.count("{"), "?" in each.path)):
            template = (self._server(operation) + re.split("[?#]", operation.path)[0]).rstrip("/").split("/")
            if operation.method == method and len(template) == len(segments):
                pairs = zip(template, segments, strict=True)
                if all(
                    part == got or ("{" in part and got.endswith(part.rpartition("}")[2]))
                    for part, got in pairs
                ):
                    return operation
        return None

    def _inside(self, text: str) -> httpx.URL:
        """`text` as a URL, if it lies under one of the API's servers, however its path might be read."""
        with suppress(ValueError):
            url = parse_url(text)
            climbs = re.search(r"(^|[/\\])\.\.([/\\;]|$)", unquote(url.path))
            under = (_prefix(url) + "/").startswith(
                tuple(f"{each}/" for each in (self._base, *self._servers.values()))
            )
            if under and not climbs and not url.userinfo:
                return url
        raise ToolError(f"Refused: that URL is outside the API. Use a path under {self._base}.")

    async def _send(self, request: httpx.Request) -> str | Image:
        reply = await self._site.send(request)
        if not reply.ok:
            raise self._site.failure(reply)
        if not reply.body:
            return reply.status_line
        if not reply.is_binary:
            advice = "Ask for less, with a filter or a smaller page."
            return self._site.limits.cut(self._site.secrets.blank(reply.text), advice, partial=reply.partial)
        if not reply.partial:
            with suppress(ValueError):
                return Image(reply.body)
        size = f"{'over ' * reply.partial}{len(reply.body):,} bytes"
        return f"{reply.status_line}: {size} of {shorten(reply.media_type, 60) or 'binary data'}, not shown."


def _methods(methods: str | Iterable[str]) -> list[str]:
    names = [
        name.upper() for name in (re.findall(r"[^\s,]+", methods) if isinstance(methods, str) else methods)
    ]
    if names == ["ALL"]:
        return list(METHODS)
    if not names or set(names) - set(METHODS):
        raise ValueError(f"methods must be 'all' or some of {', '.join(METHODS)}, not {names}.")
    return [method for method in METHODS if method in names]


def _check_who_gets_headers(source: object, home: httpx.URL) -> None:
    """Whoever serves a spec can change it at any time, so it must not choose where a key goes."""
    if isinstance(source, str) and "://" in source and origin(parse_url(source)) != origin(home):
        raise ValueError(
            f"The spec names a server on another origin than its own, {origin(home)}, so your headers were "
            "not sent there. If that is the API, pass its URL as base_url=."
        )


def _absolute(server: str, spec: Spec) -> httpx.URL:
    with suppress(ValueError):
        if not PLACEHOLDER.search(server):
            return parse_url(urljoin(spec.uri, server))
    raise ValueError(
        f"The spec does not say where the API is: its server is {shorten(server, 100)!r}. "
        "Pass the API's full URL as base_url=."
    )


def _prefix(url: httpx.URL) -> str:
    return origin(url) + url.raw_path.decode().partition("?")[0].rstrip("/")
