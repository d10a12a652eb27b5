"""`espy eval`: score flows on a file of items, and compare them."""

from __future__ import annotations

import argparse
import math
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from espy.batch.progress import say
from espy.cli import scoring, worker
from espy.cli.targets import load_object
from espy.evals import Recipe, Report, evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "flows",
        nargs="+",
        metavar="FLOW",
        help="FILE.py:NAME or RECIPE.json; put NAME= before it to rename it",
    )
    scoring.add_arguments(parser)
    add("--repeats", type=int, default=1, metavar="N", help="run each item this often")
    add("--rerun", action="append", default=[], metavar="NAME", help="delete this flow's results first")
    add("--retry-failed", action="store_true", help="run the items that failed again")
    add("--fail-under", type=_score, metavar="SCORE", help="exit with 1 if any flow scores less: 0.9 or 90%%")
    worker.add_agent_arguments(parser)
    worker.add_temporal_arguments(parser, required=False)


def _score(text: str) -> float:
    try:
        score = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if math.isfinite(score):
            return score
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"takes a score such as 0.9 or 90%, not {text!r}")


def run(args: argparse.Namespace) -> int:
    """The status is 1 if a flow scores under `--fail-under`."""
    worker.check_temporal_arguments(args)
    if args.task_queue:
        raise ValueError("Each flow has workers and a task queue of its own. Leave out --task-queue.")
    targets = _named(args.flows)
    with redirect_stdout(sys.stderr):  # A user's file may print.
        flows = {name: _load(target) for name, target in targets.items()}
        scorer = scoring.load_scorer(args)
        agent = worker.load_agent(args)

    async def submit(flow: Any, items: Path, output: Path, **options: Any) -> None:
        from espy.temporal import submit_batch

        target = next(targets[name] for name in flows if flows[name] is flow)
        await submit_batch(os.path.basename(target), items, output, await worker.connect(args), **options)

    if args.temporal is not None and any(map(_is_recipe, targets.values())):
        raise ValueError("A worker serves FILE.py:NAME. Load the recipe in a Python file, and name that.")
    job = evaluate(
        flows,
        args.input,
        scorer,
        agent=agent,
        repeats=args.repeats,
        rerun=args.rerun,
        retry_failed=args.retry_failed,
        submit=None if args.temporal is None else submit,
        **scoring.options_of(args),
    )
    report = scoring.run_to_end(args, job)
    print(report, flush=True)
    if not args.quiet:
        say(f"the page is {os.path.join(args.output, 'report.html')}")
    return _gate(report, args.fail_under)


def _is_recipe(target: str) -> bool:
    return target.lower().endswith(".json")


def _load(target: str) -> Any:
    return Recipe.load(target) if _is_recipe(target) else load_object(target)


def _named(given: list[str]) -> dict[str, str]:
    """Each target under its name: the function's, or the recipe file's, or for `recipe.json` its folder's."""
    targets: dict[str, str] = {}
    for text in given:
        name, _, target = text.partition("=")
        if not target or "/" in name:
            target = text
            path = Path(text).resolve()
            file_name = path.parent.name if path.stem == "recipe" else path.stem
            name = file_name if _is_recipe(text) else text.rpartition(":")[2]
        if name in targets:
            raise ValueError(f"Two flows are called {name!r}. Rename one, as in other={target}.")
        targets[name] = target
    return targets


def _gate(report: Report, least: float | None) -> int:
    for flow in report.values():
        if flow.failed:
            say(f"{flow.name}: {flow.failed:,} failed and scored 0. --retry-failed runs them again.")
    under = [flow for flow in report.values() if least is not None and round(flow.score - least, 12) < 0]
    for flow in under:
        say(f"{flow.name} scores {flow.score:.6g}, which is under {least:.6g}")
    return 1 if under else 0
