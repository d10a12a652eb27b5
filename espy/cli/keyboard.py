"""Reading the lines that are typed at the terminal while the agent works."""

from __future__ import annotations

import asyncio
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def reading_lines(hear: Callable[[str | None], None]) -> Iterator[None]:
    """Call `hear` with each message that is typed inside the block, and with `None` at Ctrl-D."""
    loop = asyncio.get_running_loop()
    keyboard = sys.stdin.fileno()
    typed = bytearray()

    def pass_on() -> None:
        hear(typed.decode(sys.stdin.encoding, "replace").replace("\\\n", "\n").removesuffix("\n"))
        typed.clear()

    def read() -> None:
        # A question about a tool may have taken the line since the loop saw it, and a read would then block.
        while select.select([keyboard], [], [], 0)[0] and read_line():
            pass

    def read_line() -> bool:
        data = b""
        with suppress(OSError):  # The terminal has closed.
            data = os.read(keyboard, 65536)
        typed.extend(data)
        if not data:
            loop.remove_reader(keyboard)
            hear(None)
        elif typed.endswith(b"\n") and not typed.endswith(b"\\\n"):
            pass_on()
        return bool(data)

    if sys.platform == "win32":  # Its event loop cannot watch a console. The line becomes the next prompt.
        yield
        return
    loop.add_reader(keyboard, read)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        if typed:  # The first lines of a message that was to go on must not be lost.
            pass_on()
