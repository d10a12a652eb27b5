"""Keeping the user's keys out of results, errors and logs."""

from __future__ import annotations

import base64
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from urllib.parse import quote, quote_plus

_SECRET_NAME = re.compile(r"(?i)auth|key|token|secret|passw|passphrase|cookie|session|credential|signature")
_PLAIN_NAME = re.compile(r"(?i)^(accept|content-|user-agent|cache-control)|version")
_LOGGERS = ("httpcore.http11", "httpcore2.http11", "httpx2", "mcp.client.streamable_http", "mcp.client.sse")
_in_use: ContextVar[Secrets | None] = ContextVar("espy_secrets", default=None)


def is_secret_name(name: str) -> bool:
    """Whether a header or variable of this name is likely to hold a key."""
    return bool(_SECRET_NAME.search(name))


class Secrets:
    """Blanks the values of named settings, such as headers, however a server echoes them.

    A short value under a harmless name stays: blanking the `2` of `X-Page: 2` would garble every result.
    """

    def __init__(self, settings: Iterable[tuple[str, str]] = ()) -> None:
        self._keys: set[str] = set()
        self._pattern = re.compile("(?!)")
        self.add(settings)

    def add(self, settings: Iterable[tuple[str, str]]) -> None:
        """Blank the values of these settings too."""
        keys = set(self._keys)
        for name, value in settings:
            if is_secret_name(name):
                keys |= {part for part in _parts(name, value) if len(part) >= 4} - {"true", "false"}
            elif len(value) >= 8 and not _PLAIN_NAME.search(name):
                keys.add(value)
        if keys == self._keys:
            return
        self._keys = keys
        forms = {form for key in keys for form in _spellings(key)}
        self._pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))

    def blank(self, text: str) -> str:
        """`text` with `[hidden]` in place of each key."""
        return self._pattern.sub("[hidden]", text)

    @contextmanager
    def kept_out_of_logs(self) -> Iterator[None]:
        """Blank what the HTTP libraries log from this task and the tasks that it starts."""
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_blank_record)
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


def _parts(name: str, value: str) -> Iterator[str]:
    yield value
    scheme, _, credential = value.partition(" ")
    yield credential
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(credential).decode().partition(":")
            yield password or user
    if name.lower() == "cookie":
        yield from re.findall(r"=([^;]{8,})", value)


def _spellings(key: str) -> set[str]:
    in_json = json.dumps(key)[1:-1]
    return {key, quote(key), quote(key, safe=""), quote_plus(key), in_json, in_json.replace("/", "\\/")}


def _blank_record(record: logging.LogRecord) -> bool:
    secrets = _in_use.get()
    if secrets:
        record.msg = secrets.blank(record.getMessage())
        record.args = None
    return True
