"""Joins the HTTP chunks that arrive in one network read into a single chunk.

Parsing each chunk separately takes half of the CPU time of a fast stream.
"""

from __future__ import annotations

import re

_HEAD = re.compile(rb"HTTP/1\.1 200[^\r\n]*\r\n(?:[^\r\n]+\r\n)*\r\n")
_SIZE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
_LONGEST_SIZE = 10


class Joiner:
    """Rewrites one response's reads so that the same body comes in fewer chunks.

    It does not validate. After anything that is not a plain chunk, it passes all bytes to httpcore unchanged.
    """

    def __init__(self) -> None:
        self._at_head = True
        self._next: int | None = None  # The offset of the first chunk in the next read, if it is known.
        self._cut = b""  # The end of the last read, if it may be the start of a chunk's size line.

    def join(self, data: bytes) -> bytes:
        """One read, with its whole chunks joined into one."""
        if self._at_head:
            self._at_head = False
            head = _HEAD.match(data)
            if head and b"\r\ntransfer-encoding: chunked\r\n" in head[0].lower():
                self._next = head.end()
        if self._cut:
            size = _SIZE.match(self._cut + data[:_LONGEST_SIZE])
            self._next = _chunk_end(size) - len(self._cut) if size else None
            self._cut = b""
        start = self._next
        if start is None:
            return data

        at = start
        bodies = []
        size = _SIZE.match(data, at)
        while size:
            end = size.end() + int(size[1], 16)
            if not data.startswith(b"\r\n", end):  # The rest of this chunk is in a later read.
                break
            bodies.append(data[size.end() : end])
            at = end + 2
            size = _SIZE.match(data, at)

        next_chunk = _chunk_end(size) if size else at
        offset = next_chunk - len(data)
        self._next = offset if offset >= 0 else None
        if not size and -_LONGEST_SIZE < offset < 0:
            self._cut = data[at:]
        if len(bodies) < 2:
            return data
        body = b"".join(bodies)
        return b"%b%x\r\n%b\r\n%b" % (data[:start], len(body), body, data[at:])


def _chunk_end(size: re.Match[bytes]) -> int:
    """Where the chunk with this size line ends, after its closing line break."""
    return size.end() + int(size[1], 16) + 2
