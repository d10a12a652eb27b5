"""The options that `ask` and `chat` share, and the agent that they describe."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, redirect_stdout
from typing import Any

from espy import Agent, Budget, File, Image, Model, Toolbox, Usage, cache
from espy.cli.targets import load_model, load_object


def number(kind: Callable[[str], float], wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
            if 0 < value < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"takes {wanted} above 0, not {text!r}")

    return parse


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-m", "--model", help="PROVIDER:NAME, local, or file.py:name (default: ESPY_MODEL, else by your keys)"
    )
    add("-s", "--system", metavar="TEXT", help="the system prompt")
    add(
        "-t",
        "--tool",
        action="append",
        default=[],
        help="calculator, files, serpapi, webpage, wikipedia, or file.py:name; may be repeated",
    )
    add("--image", action="append", default=[], help="a picture's file or URL; may be repeated")
    add("--file", action="append", default=[], help="a PDF or a text file, or a PDF's URL; may be repeated")
    add("--docs", metavar="FOLDER", help="answer from this folder's documents, and list the sources")
    add("--embedder", help="for --docs: PROVIDER:NAME, local or none (default: local, if it is installed)")
    add(
        "--workspace",
        metavar="FOLDER",
        help="let it edit a copy of this folder, and run commands in a sandbox",
    )
    add(
        "--read-only",
        metavar="PATTERN",
        action="append",
        default=[],
        help="paths there that it may not change",
    )
    add("--vote", metavar="N", type=number(int, "a whole number"), help="keep the commonest of N answers")
    add("--budget-usd", metavar="USD", type=number(float, "a number"), help="the most dollars to spend")
    add("-v", "--verbose", action="store_true", help="show each step on stderr")
    add("--cache", metavar="PATH", help="reuse the model replies in this file, and add to them")
    add("--trace", metavar="FILE", help="append the run to this trace, for `espy view`")


def attachments_of(args: argparse.Namespace) -> list[Image | File]:
    return [*map(Image, args.image), *map(File, args.file)]


async def agent_options(args: argparse.Namespace, stack: AsyncExitStack) -> dict[str, Any]:
    """The arguments for `Agent` or `Agent.load`. What they open stays open until `stack` closes."""
    if args.cache:
        stack.enter_context(cache(args.cache))
    with redirect_stdout(sys.stderr):  # A user's file may print, and stdout is for the answer.
        tools = await _tools(args.tool, stack)
        model = load_model(args.model)
    risky = [tool.name for tool in tools if not tool.repeatable] if args.vote else []
    if risky:
        raise ValueError(
            f"--vote would run {', '.join(risky)} once for each sample. Leave out --vote, or mark the tool "
            "@tool(repeatable=True) if running it twice is harmless."
        )
    options: dict[str, Any] = {"model": model, "tools": tools, "verbose": args.verbose, "listeners": []}
    if args.system is not None:
        options["system"] = args.system
    if args.budget_usd is not None:
        options["budget"] = Budget(usd=args.budget_usd)
    if args.trace:
        from espy.observe import Trace

        paths = (args.trace, os.environ.get("ESPY_TRACE", ""))
        if len({os.path.realpath(os.path.expanduser(path)) for path in paths}) == 2:
            options["listeners"] = [stack.enter_context(Trace(args.trace))]
    if args.docs is not None:
        from espy.cli.docs import retriever_for

        options["listeners"] = [*options["listeners"], await retriever_for(args, stack)]
    elif args.embedder is not None:
        raise ValueError("--embedder is for searching a folder. Name one with --docs.")
    return options


async def _tools(names: list[str], stack: AsyncExitStack) -> Toolbox:
    tools = Toolbox()
    built_in = [name for name in names if ":" not in name and not name.endswith(".py")]
    if built_in:
        from espy.toolkits import load_tools

        tools.extend(load_tools(built_in))
    for name in dict.fromkeys(name for name in names if name not in built_in):
        found = load_object(name)
        if isinstance(found, AbstractAsyncContextManager):  # An MCP server has no tools until it is open.
            found = await stack.enter_async_context(found)
        try:
            tools.extend(found.as_tool() if isinstance(found, Agent) else found)
        except TypeError as error:
            raise ValueError(f"--tool {name}: {error}") from error
    return tools


def check_price(args: argparse.Namespace, model: Model) -> None:
    """Refuse `--budget-usd` now, in the command's words, if it could not be kept."""
    price = getattr(model, "price", None)
    if args.budget_usd is not None and (price is None or price.cost(Usage(input_tokens=1)) is None):
        raise ValueError(
            f"--budget-usd needs the price of {model.name}, which is not known. Leave it out, or use "
            "-m file.py:name to name a CompletionModel(..., price=Price(input=1, output=4))."
        )
