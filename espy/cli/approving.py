"""Asking at the terminal whether a tool call may run."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from espy.cli.terminal import exact, say

REFUSED = "The user did not allow this call."
UNASKED = "There is no terminal at which to ask the user."


@contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    """Give Ctrl-C to `handler` inside the block."""
    earlier = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def objection_to(name: str, args: Mapping[str, Any]) -> str | None:
    """Show the whole call and return why it must not run; `None` only if the user then types yes.

    It blocks the event loop, so that neither output nor another question comes between.

    Raises:
        KeyboardInterrupt: The user pressed Ctrl-C.
    """
    shown = exact(name)[1:-1]
    with ExitStack() as stack:
        try:  # Use the terminal itself: stdin may be a document, and stderr may be a log that nobody sees.
            keyboard: TextIO = stack.enter_context(open("/dev/tty", errors="replace"))
            screen: TextIO = stack.enter_context(open("/dev/tty", "w", errors="backslashreplace"))
        except OSError:
            keyboard = sys.stdin
            screen = sys.stderr
            if not (keyboard and keyboard.isatty() and screen.isatty()):
                say(f"denied {shown}: there is no terminal at which to ask")
                return UNASKED
        with suppress(ImportError):
            import termios

            # Discard what was typed before the question, so that it is not taken as the answer.
            termios.tcflush(keyboard, termios.TCIFLUSH)
        with on_interrupt(signal.default_int_handler):
            print(f"{shown} {exact(args, 2)}\nAllow {shown}? [y/N] ", end="", file=screen, flush=True)
            answer = keyboard.readline()
        if not answer.endswith("\n"):
            print(file=screen, flush=True)
    return None if answer.lower().lstrip(" ").rstrip(" \n") in ("y", "yes") else REFUSED
