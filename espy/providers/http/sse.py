"""Splits a stream of server-sent events or of JSON lines, and parses the JSON in each."""

from __future__ import annotations

from typing import Any

from pydantic_core import from_json

from espy.providers.failures import garbled, too_large

MAX_EVENT_BYTES = 16 * 2**20
DONE = {"type": "[DONE]"}


class Events:
    """Splits a stream into events, wherever the network happened to cut it."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = False

    def feed(self, block: bytes) -> list[bytes]:
        """The events that `block` completes."""
        # Turn every kind of line break into LF. A CRLF may be split between two blocks.
        if self._after_cr or b"\r" in block:
            block = block.removeprefix(b"\n") if self._after_cr else block
            self._after_cr = block.endswith(b"\r")
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        rest = self._rest
        if rest:
            seam = len(rest) - 1  # The earlier bytes have already been searched.
            rest += block
            if len(rest) > MAX_EVENT_BYTES + len(block):
                raise too_large("One event of the reply", MAX_EVENT_BYTES)
            if rest.find(b"\n\n", seam) < 0:
                return []
            block = bytes(rest)
        events = block.split(b"\n\n")
        unfinished = events.pop()
        if unfinished or rest:
            rest[:] = unfinished
        return events

    def end(self) -> list[bytes]:
        """The last event, if it is whole and lacks only its blank line."""
        last = bytes(self._rest)
        try:
            _parse_fields(last)
        except ValueError:
            return []
        return [last]


class Lines(Events):
    """Splits a stream that has one JSON value on each line, and gives each line as an event."""

    def __init__(self) -> None:
        super().__init__()
        super().feed(b"data:")

    def feed(self, block: bytes) -> list[bytes]:
        return super().feed(block.replace(b"\r", b"").replace(b"\n", b"\n\ndata:"))


def parse(event: bytes) -> Any:
    """An event's JSON, `DONE` for the end marker of Chat Completions, or `None` if it has no data."""
    try:
        return _parse_fields(event)
    except ValueError as error:
        raise garbled(f"an event is not JSON ({error})") from None


def _parse_fields(event: bytes) -> Any:
    if event.startswith(b"data: {") and b"\n" not in event:  # Nearly every event is like this.
        return from_json(event[6:])
    lines = []
    is_error = False
    for line in event.removeprefix(b"\xef\xbb\xbf").split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value)
        elif field == b"event":
            is_error = value.strip() == b"error"
    data = b"\n".join(lines).strip()
    if is_error:
        body = from_json(data) if data.startswith(b"{") else data.decode(errors="replace")
        return body if isinstance(body, dict) and body.get("error") else {"error": body or "no reason given"}
    if data == b"[DONE]":
        return DONE
    return from_json(data) if data else None
