"""The options that `eval` and `tune` share."""

from __future__ import annotations

import argparse
import asyncio
import sys
from collections.abc import Coroutine
from contextlib import nullcontext, redirect_stdout
from typing import Any, TypeVar

from espy import Budget, cache
from espy.batch.progress import say
from espy.cli.targets import load_model, load_object
from espy.evals import exact, judge, number

T = TypeVar("T")
SCORERS = "exact:COLUMN, number:COLUMN, judge:RUBRIC or FILE.py:NAME"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="ITEMS", help="a JSON Lines, .json, .csv, .tsv or .xlsx file")
    add("--score", required=True, help=SCORERS)
    add("-o", "--output", required=True, metavar="FOLDER", help="the same command resumes from it")
    add("--judge-model", metavar="MODEL", help="the model of judge:RUBRIC (default: the agent's)")
    add("--cache", metavar="FILE", help="reuse the model replies in this file, and add to them")
    add("--concurrency", type=int, default=16, metavar="N", help="items at once (default 16)")
    add("--timeout", type=float, metavar="SECONDS", help="fail an item that takes longer")
    add("--encoding", metavar="NAME", help="the input's, if it is not UTF-8")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("the budget", "It covers every call, earlier runs included.").add_argument
    add("--budget-usd", type=float, metavar="DOLLARS")
    add("--budget-tokens", type=int, metavar="N")
    add("--budget-requests", type=int, metavar="N")


def load_scorer(args: argparse.Namespace) -> Any:
    kind, _, rest = args.score.partition(":")
    if args.judge_model and kind != "judge":
        raise ValueError("--judge-model needs --score judge:RUBRIC.")
    if kind == "judge":
        return judge(rest, load_model(args.judge_model))
    if kind in ("exact", "number") and rest:
        return exact(rest) if kind == "exact" else number(rest)
    if ".py:" in args.score:
        return load_object(args.score)
    raise ValueError(f"--score takes {SCORERS}, not {args.score!r}.")


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `evaluate` and `tune` both take."""
    limits = {"usd": args.budget_usd, "tokens": args.budget_tokens, "requests": args.budget_requests}
    return {
        "output": args.output,
        "budget": Budget(**limits) if any(limit is not None for limit in limits.values()) else None,
        "concurrency": args.concurrency,
        "timeout": args.timeout,
        "encoding": args.encoding,
        "progress": not args.quiet,
    }


def run_to_end(args: argparse.Namespace, job: Coroutine[Any, Any, T]) -> T:
    """Run the job, with the cache if one is named. What it prints goes to stderr."""
    try:
        with cache(args.cache) if args.cache else nullcontext(), redirect_stdout(sys.stderr):
            return asyncio.run(job)
    except KeyboardInterrupt:
        again = " without --rerun" if getattr(args, "rerun", None) else ""
        say(f"stopped; the same command{again} carries on")
        raise
    finally:
        job.close()
