"""A spec and the documents that it refers to, read only from its own folder or origin."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

import anyio.from_thread
import httpx

from espy import ToolError
from espy.toolkits.http import Site, origin, parse_url
from espy.toolkits.limits import Limits, shorten
from espy.toolkits.openapi.parsing import parse, plain

MAX_SPEC_BYTES = 64 * 2**20
MAX_DOCUMENTS = 5000
Source = str | os.PathLike[str] | Mapping[str, Any]


def mapping(value: Any) -> dict[str, Any]:
    """`value` if it is an object, else an empty one: real specs leave many parts null."""
    return value if isinstance(value, dict) else {}


def sequence(value: Any) -> list[Any]:
    """`value` if it is a list, else an empty one."""
    return value if isinstance(value, list) else []


class Spec:
    """Reads a spec. `headers` are sent for it only if it lies on the origin of `api`.

    Attributes:
        root: The main document.
        uri: Where it came from; empty for a dict.
        broken: The references that led nowhere.
    """

    def __init__(
        self, source: Source, api: httpx.URL | None, headers: Mapping[str, str] | None, timeout: float
    ) -> None:
        self.broken: dict[str, None] = {}
        self._room = MAX_SPEC_BYTES
        self._timeout = timeout
        self._deadline = time.monotonic() + 10 * timeout
        self._api = api
        self._headers = headers
        self._url: httpx.URL | None = None
        self._folder: Path | None = None
        if isinstance(source, Mapping):
            self.uri = ""
            name = "the dict"
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"A spec is a path, a URL or a dict, not a {type(source).__name__}.")
        elif "\n" in os.fspath(source).strip() or os.fspath(source).startswith("{"):
            raise ValueError("A spec is a path, a URL or a dict. Parse this text, or save it to a file.")
        elif isinstance(source, str) and "://" in source:
            self._url = parse_url(source, "The spec's URL")
            self.uri = name = origin(self._url) + self._url.raw_path.decode().partition("?")[0]
        else:
            path = Path(os.path.realpath(os.path.expanduser(source)))
            self._folder = path.parent
            self.uri = path.as_uri()
            name = os.fspath(source)
        try:
            root = plain(source) if isinstance(source, Mapping) else self._load_root()
            _check_version(root)
        except ValueError as error:
            raise ValueError(f"Cannot load {shorten(name, 200)} as an OpenAPI spec: {error}.") from None
        self.root: dict[str, Any] = root
        self.is_swagger = "openapi" not in root
        self._documents = {self.uri: root}

    def lookup(self, reference: str, base: str) -> tuple[str, Any, str]:
        """What `reference` means in the document `base`: its full name, its value or `None`, its document."""
        location, _, pointer = reference.partition("#")
        uri = urljoin(base, location) if location else base
        if uri not in self._documents:
            try:
                if len(self._documents) >= MAX_DOCUMENTS:
                    raise ValueError(f"the spec has over {MAX_DOCUMENTS:,} files")
                self._documents[uri] = parse(self._read(uri))
            except ValueError as error:
                raise ValueError(
                    f"Cannot follow the spec's $ref {shorten(reference, 200)!r}: {error}."
                ) from None
        node = self._documents[uri] if pointer[:1] in ("", "/") else None
        for step in unquote(pointer).split("/")[1:] if pointer != "/" else ():
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = (
                    node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
                )
            else:
                node = mapping(node).get(step)
        if node is None:
            self.broken[reference] = None
        return f"{uri}#{unquote(pointer)}", node, uri

    def follow(self, node: Any, base: str) -> tuple[dict[str, Any], str]:
        """The object that `node` is or refers to, and the document that holds it."""
        node = mapping(node)
        for _ in range(32):
            reference = node.get("$ref")
            if not isinstance(reference, str):
                return node, base
            _, target, base = self.lookup(reference, base)
            node = mapping(target) | {key: value for key, value in node.items() if key != "$ref"}
        self.broken[reference] = None
        return {}, base

    def _load_root(self) -> Any:
        if self._url is None:
            return parse(self._read(self.uri))
        data, final = self._download(self._url, confined=False)
        # Relative servers and references start from where the spec really is.
        self.uri = str(final.copy_with(userinfo=b"", query=None, fragment=None))
        self._url = self._url if origin(final) == origin(self._url) else final
        return parse(data)

    def _read(self, uri: str) -> bytes:
        parts = urlsplit(uri)
        if self._folder and parts.scheme == "file" and not parts.netloc:
            path = Path(os.path.realpath(url2pathname(parts.path)))
            if path.is_relative_to(self._folder) and not any(p.is_symlink() for p in (path, *path.parents)):
                return self._read_file(path)
        elif (
            self._url
            and parts.scheme in ("http", "https")
            and origin(url := parse_url(uri)) == origin(self._url)
        ):
            return self._download(url.copy_with(userinfo=self._url.userinfo), confined=True)[0]
        if not self.uri:
            raise ValueError("a spec given as a dict has no folder or origin; give its path or URL instead")
        raise ValueError("it leads outside the spec's own folder or origin; bundle the spec into one file")

    def _read_file(self, path: Path) -> bytes:
        try:
            if not path.is_file():
                raise ValueError("there is no such file")
            self._spend(path.stat().st_size)
            return path.read_bytes()
        except OSError as error:
            raise ValueError(error.strerror) from None

    def _download(self, url: httpx.URL, *, confined: bool) -> tuple[bytes, httpx.URL]:
        if time.monotonic() > self._deadline:
            raise ValueError(f"downloading the spec's files took over {10 * self._timeout:g} s")
        headers = self._headers if self._api and origin(self._api) == origin(url) else None
        site = Site(url, Limits(self._timeout, max_bytes=self._room), headers=headers, confined=confined)
        try:
            # A thread with its own loop, since the caller may or may not be inside one.
            with anyio.from_thread.start_blocking_portal() as portal:
                reply = portal.call(site.send, httpx.Request("GET", url))
        except ToolError as error:
            raise ValueError(str(error).rstrip(".")) from None
        if not reply.ok:
            hint = "; headers are sent for it only if base_url has its origin" * (reply.status in (401, 403))
            raise ValueError(f"the server answered {reply.status_line}{hint}")
        self._spend(len(reply.body) + reply.partial)
        return reply.body, reply.url

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueError(f"the spec is over the limit of {MAX_SPEC_BYTES >> 20} MiB")


def _check_version(root: Any) -> None:
    if not isinstance(root, dict) or not {"openapi", "swagger", "paths"} & root.keys():
        raise ValueError(
            "it has no 'openapi' or 'swagger' field. Give the JSON or YAML spec, not a page about it"
        )
    version = root.get("openapi", root.get("swagger"))
    if str(version).partition(".")[0] != ("3" if "openapi" in root else "2"):
        raise ValueError(
            f"it needs `openapi: 3.x` or `swagger: '2.0'`, and its version is {shorten(version, 20)}"
        )
    if not isinstance(root.get("paths"), dict):
        raise ValueError("it has no 'paths', so there is nothing to call")
