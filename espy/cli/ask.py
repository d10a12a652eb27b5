"""`espy ask`: one prompt, one answer."""

from __future__ import annotations

import argparse
import sys
from contextlib import AsyncExitStack

import anyio

from espy import ActionCancelledError, Agent, File, Image
from espy.cli.answering import Answerer
from espy.cli.options import add_agent_arguments, agent_options, attachments_of, check_price, number

MAX_STDIN_BYTES = 16 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", nargs="*", help="what to ask; piped input is added to it")
    add_agent_arguments(parser)
    parser.add_argument("--recipe", metavar="FILE", help="answer as this recipe from `espy tune` says")
    parser.add_argument(
        "--confirm", action="store_true", help="ask before a tool that isn't repeatable, as chat does"
    )
    add = parser.add_argument
    add("--check", metavar="COMMAND", help="with --workspace: an attempt passes if this command succeeds")
    add("--tries", metavar="N", type=number(int, "a whole number"), help="with --check: the most attempts")
    add("--apply", action="store_true", help="with --workspace: write the patch into the folder")


def run(args: argparse.Namespace) -> int:
    for name in ("check", "tries", "apply", "read_only"):
        if getattr(args, name) and args.workspace is None:
            raise ValueError(
                f"--{name.replace('_', '-')} is for a workspace. Name a folder with --workspace."
            )
    attached = attachments_of(args)
    text = "\n\n".join(part for part in (" ".join(args.prompt), _piped()) if part.strip())
    if not (text or attached):
        raise ValueError('There is nothing to ask. Give a prompt, as in `espy ask "Why?"`, or pipe one in.')
    try:
        if args.workspace is not None:
            from espy.cli.workspace import ask_in_workspace

            return anyio.run(ask_in_workspace, args, text, attached)
        anyio.run(_ask, args, text, attached)
    except ActionCancelledError:
        return 130
    return 0


def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise ValueError(f"The piped input is over the limit of {MAX_STDIN_BYTES >> 20} MiB. Send a part.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"The piped input is not UTF-8 text (at byte {error.start}). "
            "Convert it, or use --file or --image."
        ) from None


async def _ask(args: argparse.Namespace, text: str, attached: list[Image | File]) -> None:
    recipe = None
    if args.recipe:
        from espy.evals import Recipe

        recipe = Recipe.load(args.recipe)
        args.model = args.model or recipe.model
    answerer = Answerer(votes=args.vote, confirm=args.confirm, verbose=args.verbose, flow=recipe)
    async with AsyncExitStack() as stack:
        options = await agent_options(args, stack)
        options["listeners"] += answerer.listeners
        agent = Agent(**options)
        check_price(args, agent.model)
        await answerer.answer(agent, text, attached)
