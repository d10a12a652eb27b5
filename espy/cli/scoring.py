"""The options that `eval` and `tune` share."""

from __future__ import annotations

import argparse
import asyncio
import re
import sys
from collections.abc import Coroutine
from contextlib import nullcontext, redirect_stdout
from typing import Any, TypeVar

from espy import Budget, cache
from espy.batch.progress import say
from espy.cli.targets import load_model, load_object
from espy.evals import exact, f1, fields, judge, number

T = TypeVar("T")
SCORERS = "exact:COLUMN, number:COLUMN, f1:COLUMN, fields:COLUMN, judge:RUBRIC or FILE.py:NAME"
_OF_A_COLUMN = {"exact": exact, "number": number, "f1": f1, "fields": fields}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="ITEMS", help="a JSON Lines, .json, .csv, .tsv or .xlsx file")
    add(
        "--score",
        required=True,
        action="append",
        help=f"{SCORERS}; COLUMN=FIELD scores one field; repeat it for more",
    )
    add("-o", "--output", required=True, metavar="FOLDER", help="the same command resumes from it")
    add("--judge-model", metavar="MODEL", help="the model of judge:RUBRIC (default: the agent's)")
    add("--cache", metavar="FILE", help="reuse the model replies in this file, and add to them")
    add("--concurrency", type=int, default=16, metavar="N", help="items at once (default 16)")
    add("--timeout", type=float, metavar="SECONDS", help="fail an item that takes longer")
    add("--encoding", metavar="NAME", help="the input's, if it is not UTF-8")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group(
        "the budget", "It covers every new call, stopped runs included."
    ).add_argument
    add("--budget-usd", type=float, metavar="DOLLARS")
    add("--budget-tokens", type=int, metavar="N")
    add("--budget-requests", type=int, metavar="N")


def load_scorers(args: argparse.Namespace) -> Any:
    """The one scorer, or several by name. `NAME=` before one names it."""
    scorers = {}
    has_judge = False
    for given in args.score:
        named = re.fullmatch(r"([\w -]+)=(.*:.*)", given, re.DOTALL)
        text = named[2] if named else given
        name = named[1] if named else text if len(text) <= 30 else f"{text[:27]}..."
        if name in scorers:
            raise ValueError(f"Two scorers are called {name!r}. Name one, as in --score other={text:.40}.")
        scorers[name] = _load_scorer(text, args.judge_model)
        has_judge = has_judge or text.startswith("judge:")
    if args.judge_model and not has_judge:
        raise ValueError("--judge-model needs --score judge:RUBRIC.")
    return scorers if len(scorers) > 1 or named else scorers[name]


def _load_scorer(text: str, judge_model: str | None) -> Any:
    kind, _, rest = text.partition(":")
    if kind == "judge":
        return judge(rest, load_model(judge_model))
    if kind in _OF_A_COLUMN and rest:
        column, _, field = rest.partition("=")
        return _OF_A_COLUMN[kind](column, field=field or None)
    if ".py:" in text:
        return load_object(text)
    raise ValueError(f"--score takes {SCORERS}, not {text!r}.")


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
