"""Reads the HTTP/1.1 responses of one connection, with httptools. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable

import httptools

_MOST_HEAD_BYTES = 100 * 2**10


class ResponseParser:
    """Holds the response that is being read. httptools calls the `on_` methods.

    Attributes:
        status: It is 0 until the whole head has come.
        pieces: The parts of the body that have not been taken yet.
        fault: Why nothing more can be read, if that is so.
    """

    def __init__(self, on_unreadable: Callable[[], None]) -> None:
        self._on_unreadable = on_unreadable
        self._parser = httptools.HttpResponseParser(self)
        # httpcore forgives these too. Only a proxy, which passes a message on, is endangered by them.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True,  # A length beside chunks.
            lenient_headers=True,  # A header that is folded over two lines.
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
            lenient_version=True,
        )
        self.fault = ""
        self.expect()

    def expect(self) -> None:
        """Get ready for the next response."""
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.pieces: list[bytes] = []
        self.is_complete = False
        self._keeps_alive = False
        self._bytes_without_body = 0

    @property
    def allows_another(self) -> bool:
        return self._keeps_alive and not self.fault

    def feed(self, block: bytes) -> None:
        try:
            self._parser.feed_data(block)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fault = f"the response is not valid HTTP: {error}"
            self._on_unreadable()
        self._bytes_without_body = 0 if self.pieces else self._bytes_without_body + len(block)
        if self._bytes_without_body > _MOST_HEAD_BYTES:
            self.fault = f"the response's headers are over {_MOST_HEAD_BYTES:,} bytes"

    def hang_up(self) -> None:
        """The server has closed the connection, which ends a body that has no stated length."""
        self.fault = "the server hung up"  # It is reported only if the response is not complete.
        names = {name.lower() for name, _ in self.headers}
        self.is_complete = bool(self.status) and names.isdisjoint((b"content-length", b"transfer-encoding"))

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("a second response")  # This stops the parser, and `feed` notes a fault.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Later ones are trailers.
            self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:  # It is an interim response, and the real one follows.
            self.headers.clear()
        else:
            self.status = status

    def on_body(self, piece: bytes) -> None:
        self.pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete = True
            self._keeps_alive = self._parser.should_keep_alive()
