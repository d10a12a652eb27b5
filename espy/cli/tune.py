"""`espy tune`: search for the recipes that score best on a file of items, for a prompt or a flow."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import redirect_stdout

from espy.batch.progress import say
from espy.cli import scoring, worker
from espy.cli.targets import load_model, load_object
from espy.evals import tune
from espy.evals.tuning.tuned import file_name_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("flow", nargs="?", metavar="FILE.py:NAME", help="the flow whose steps are to be tuned")
    scoring.add_arguments(parser)
    add("--prompt", metavar="COLUMN", help="in place of a flow, the column that holds each item's prompt")
    add("--target", metavar="COLUMN", help="the column of right answers (default: the scorer's)")
    add("--models", nargs="+", action="extend", default=[], metavar="MODEL", help="other models to try")
    add("--embedder", metavar="MODEL", help="finds the nearest examples by meaning, as `local` does")
    add("--seed", type=int, default=0, metavar="N", help="decides how the items are split")
    worker.add_agent_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = scoring.options_of(args)
    if options["budget"] is None:
        raise ValueError("Tuning needs a limit. Give --budget-requests 1000, say, or --budget-usd 5.")
    if (args.flow is None) == (args.prompt is None):
        raise ValueError("Name either a flow, as FILE.py:NAME before the items, or --prompt COLUMN.")
    with redirect_stdout(sys.stderr):  # A user's file may print.
        job = tune(
            worker.load_agent(args),
            args.input,
            scoring.load_scorers(args),
            prompt=args.prompt,
            flow=args.flow and load_object(args.flow),
            target=args.target,
            models=[load_model(model) for model in args.models],
            embedder=load_model(args.embedder),
            seed=args.seed,
            **options,
        )
    tuned = scoring.run_to_end(args, job)
    print(tuned, flush=True)
    if not args.quiet:
        files = [*map(file_name_of, tuned.steps), "report.html"]
        say(f"wrote {', '.join(os.path.join(args.output, name) for name in files)}")
    return 0
