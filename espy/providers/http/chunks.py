"""Joins the HTTP chunks that one read brings, since parsing each apart is half the cost of a fast stream."""

from __future__ import annotations

import re

_HEAD = re.compile(rb"HTTP/1\.1 200[^\r\n]*\r\n(?:[^\r\n]+\r\n)*\r\n")
_SIZE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
_LONGEST_SIZE = 10


class Joiner:
    """Rewrites one response's reads so that the same body comes in fewer chunks.

    It judges nothing. From the first thing that is not a plain chunk, the bytes reach httpcore as they came.
    """

    def __init__(self) -> None:
        self._at_head = True
        self._next: int | None = None  # Where in the next read a chunk begins, while that is known.
        self._cut = b""  # The last read's end, if that may be half of a chunk's size.

    def join(self, data: bytes) -> bytes:
        if self._at_head:
            self._at_head, head = False, _HEAD.match(data)
            if head and b"\r\ntransfer-encoding: chunked\r\n" in head[0].lower():
                self._next = head.end()
        if self._cut:
            size = _SIZE.match(self._cut + data[:_LONGEST_SIZE])
            self._next = size.end() - len(self._cut) + int(size[1], 16) + 2 if size else None
            self._cut = b""
        if (start := self._next) is None:
            return data
        at, bodies = start, []
        while size := _SIZE.match(data, at):
            end = size.end() + int(size[1], 16)
            if not data.startswith(b"\r\n", end):
                break
            bodies.append(data[size.end() : end])
            at = end + 2
        following = (end + 2 if size else at) - len(data)
        self._next = following if following >= 0 else None
        if not size and -_LONGEST_SIZE < following < 0:
            self._cut = data[at:]
        if len(bodies) < 2:
            return data
        body = b"".join(bodies)
        return b"%b%x\r\n%b\r\n%b" % (data[:start], len(body), body, data[at:])
