"""The `espy` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from espy.cli.terminal import Hangup, describe, say
from espy.errors import ungroup

__all__ = ["main"]

# Each is a module of this package, with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "ask": "answer one prompt",
    "chat": "talk with a model in the terminal",
    "view": "turn a trace into a web page",
    "batch": "run an action on every row of a file",
    "worker": "serve actions to a Temporal server",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See `{self.prog} --help`.")
        sys.exit(2)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"espy {version('espy-agents')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. An error or a warning is one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A paid answer must not be lost to a code page.
    earlier = set(threading.enumerate())
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(ungroup(error), BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit complains.
            return 141
        say(f"error: {describe(error)}")
        return 1
    finally:
        _outlast(set(threading.enumerate()) - earlier)
    return status


def _outlast(threads: set[threading.Thread]) -> None:
    """A stopped sync tool goes on in its thread. Python would wait for it in silence."""
    try:
        for thread in threads:
            if thread.name.startswith("AnyIO worker") and not thread.daemon:
                thread.join(0.5)
                if thread.is_alive():
                    say("waiting for a tool that is still running; Ctrl-C leaves now")
                    thread.join()
    except KeyboardInterrupt:
        os._exit(130)


def _run(argv: list[str]) -> int:
    parser = _Parser(prog="espy", description="Ask a model, chat with one, or look at a run.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:  # No command pays for another's imports.
            importlib.import_module(f"espy.cli.{name}").add_arguments(command)
    args = parser.parse_args(argv or ["--help"])
    try:
        status: int = importlib.import_module(f"espy.cli.{args.command}").run(args)
    except Hangup:
        raise
    except SystemExit as stop:  # It would end the command in silence, and perhaps with status 0.
        raise ValueError(
            f"Your tool or model called sys.exit({stop.code!r}). Have it raise an error."
        ) from None
    return status
