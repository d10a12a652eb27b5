"""`espy tune`: search for the recipe that scores best on a file of items."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import redirect_stdout

from espy.batch.progress import say
from espy.cli import scoring, worker
from espy.cli.targets import load_model
from espy.evals import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scoring.add_arguments(parser)
    add = parser.add_argument
    add("--prompt", required=True, metavar="COLUMN", help="the column that holds each item's prompt")
    add("--target", metavar="COLUMN", help="the column of right answers (default: the scorer's)")
    add("--models", nargs="+", action="extend", default=[], metavar="MODEL", help="other models to try")
    add("--embedder", metavar="MODEL", help="finds the nearest examples by meaning, as `local` does")
    add("--seed", type=int, default=0, metavar="N", help="decides how the items are split")
    worker.add_agent_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = scoring.options_of(args)
    if options["budget"] is None:
        raise ValueError("Tuning needs a limit. Give --budget-requests 1000, say, or --budget-usd 5.")
    with redirect_stdout(sys.stderr):  # A user's file may print.
        job = tune(
            worker.load_agent(args),
            args.input,
            scoring.load_scorers(args),
            prompt=args.prompt,
            target=args.target,
            models=[load_model(model) for model in args.models],
            embedder=load_model(args.embedder),
            seed=args.seed,
            **options,
        )
    print(scoring.run_to_end(args, job), flush=True)
    if not args.quiet:
        say(f"wrote {os.path.join(args.output, 'recipe.json')}, and report.html beside it")
    return 0
