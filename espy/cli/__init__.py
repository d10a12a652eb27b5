"""The `espy` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from espy._tools.threads import wait_for_abandoned_tools
from espy.cli.terminal import Hangup, describe, say
from espy.errors import ungroup

__all__ = ["main"]

_COMMANDS = {
    "ask": "answer one prompt",
    "chat": "talk with a model in the terminal",
    "serve": "serve agents to a browser, and to OpenAI and MCP clients",
    "view": "turn a trace into a web page",
    "batch": "run an action on every row of a file",
    "eval": "score flows on a file of items, and compare them",
    "tune": "search for the recipe that scores best",
    "worker": "serve actions to a Temporal server",
}


class _Command(Protocol):
    """What the module of a command provides."""

    def add_arguments(self, parser: argparse.ArgumentParser, /) -> None: ...

    def run(self, args: argparse.Namespace, /) -> int: ...


def _load(name: str) -> _Command:
    """Import only the command that is run, so that none waits for another's imports."""
    match name:
        case "ask":
            from espy.cli import ask

            return ask
        case "chat":
            from espy.cli import chat

            return chat
        case "serve":
            from espy.cli import serve

            return serve
        case "view":
            from espy.cli import view

            return view
        case "batch":
            from espy.cli import batch

            return batch
        case "eval":
            from espy.cli import eval

            return eval
        case "tune":
            from espy.cli import tune

            return tune
        case "worker":
            from espy.cli import worker

            return worker
    raise ValueError(f"There is no command {name!r}.")


class _StoreOnce(argparse.Action):
    """Refuses a flag that is given two values. argparse would drop the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: Any, value: Any, flag: str | None = None
    ) -> None:
        given = vars(args).setdefault("given", {})
        if given.setdefault(self.dest, value) != value:
            parser.error(f"{flag} is given twice, and takes one value")
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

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
        _wait_for_tools()
    return status


def _wait_for_tools() -> None:
    """Say why the command has not ended, if a cancelled sync tool is still running in its thread."""
    try:
        if not wait_for_abandoned_tools(timeout=0.5):
            say("waiting for a tool that is still running; Ctrl-C leaves now")
            wait_for_abandoned_tools()
    except KeyboardInterrupt:
        os._exit(130)


def _run(argv: list[str]) -> int:
    parser = _Parser(prog="espy", description="Ask a model, chat with one, or look at a run.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            _load(name).add_arguments(command)
    args = parser.parse_args(argv or ["--help"])
    try:
        status = _load(args.command).run(args)
    except Hangup:
        raise
    except SystemExit as stop:  # It would end the command in silence, and perhaps with status 0.
        raise ValueError(
            f"Your tool or model called sys.exit({stop.code!r}). Have it raise an error."
        ) from None
    return status
