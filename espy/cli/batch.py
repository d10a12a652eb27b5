"""`espy batch`: run an action on every item of a file, here or on Temporal's workers."""

from __future__ import annotations

import argparse
from contextlib import closing
from typing import TYPE_CHECKING, Any

from espy.cli import worker

if TYPE_CHECKING:
    from espy.batch import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    worker.add_shared_arguments(parser, needs_temporal=False)
    add = parser.add_argument
    add("input", metavar="INPUT", help="a JSON Lines, .json, .csv, .tsv or .xlsx file")
    add("-o", "--output", required=True, metavar="FILE", help="one JSON row an item; a rerun resumes it")
    add("--concurrency", type=int, metavar="N", help="items at once (default 16, or 256 on Temporal)")
    add("--retry-failed", action="store_true", help="run the items whose rows are errors again")
    add("--timeout", type=float, metavar="SECONDS", help="fail an item that takes longer")
    add("--encoding", metavar="NAME", help="the input's, if it is not UTF-8")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group(
        "the budget", "It covers the whole job, earlier runs included."
    ).add_argument
    add("--budget-usd", type=float, metavar="DOLLARS")
    add("--budget-tokens", type=int, metavar="N")
    add("--budget-requests", type=int, metavar="N")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if any item failed."""
    import asyncio

    from espy import Budget
    from espy.batch.progress import say

    worker.check_temporal_arguments(args)
    if args.temporal is not None and args.cache:
        raise ValueError("With --temporal the workers make the calls. Give --cache to them.")
    limits = {"usd": args.budget_usd, "tokens": args.budget_tokens, "requests": args.budget_requests}
    options = {
        "budget": Budget(**limits) if any(limit is not None for limit in limits.values()) else None,
        "retry_failed": args.retry_failed,
        "timeout": args.timeout,
        "encoding": args.encoding,
        "progress": not args.quiet,
        **({} if args.concurrency is None else {"concurrency": args.concurrency}),
    }
    # Loaded before the loop starts, since the file may call asyncio.run itself.
    action, name = worker.load_action(args)
    if args.temporal is None:
        from espy.batch import run_batch

        job = run_batch(action, args.input, args.output, agent=worker.load_agent(args), name=name, **options)
    else:
        job = _submit(name, args, options)
    try:
        with closing(job), worker.cache_of(args):
            summary = asyncio.run(job)
    except KeyboardInterrupt:
        say("stopped; the same command carries on")
        raise
    if summary.failed:
        say(f"{summary.failed:,} failed; their errors are in {args.output}. --retry-failed runs them again.")
    return 1 if summary.failed else 0


async def _submit(name: str, args: argparse.Namespace, options: dict[str, Any]) -> Summary:
    from espy.temporal import submit_batch

    client = await worker.connect(args)
    return await submit_batch(name, args.input, args.output, client, task_queue=args.task_queue, **options)
