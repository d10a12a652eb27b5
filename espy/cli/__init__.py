"""The `espy` command."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence

from espy import EspyError
from espy.cli.terminal import say
from espy.errors import ungroup

__all__ = ["main"]

# Each is a module of this package, with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "batch": "run an action on every row of a file",
    "worker": "serve actions to a Temporal server",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. An error is one line on stderr."""
    parser = argparse.ArgumentParser(prog="espy")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        if importlib.util.find_spec(f"espy.cli.{name}"):
            module = importlib.import_module(f"espy.cli.{name}")
            module.add_arguments(commands.add_parser(name, help=summary))
    args = parser.parse_args(argv)
    try:
        status: int = importlib.import_module(f"espy.cli.{args.command}").run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as group:
        error = ungroup(group)
        plain = isinstance(error, EspyError | ValueError | OSError)
        say(f"error: {error}" if plain else f"error: {type(error).__name__}: {error}")
        return 1
    return status
