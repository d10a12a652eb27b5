"""`espy eval`: score flows on a file of items, and compare them."""

from __future__ import annotations

import argparse
import math
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from espy import Usage
from espy.batch.progress import say
from espy.cli import scoring, worker
from espy.cli.targets import load_model, load_object
from espy.evals import Recipe, Report, evaluate
from espy.evals.report import results_of, tables_of
from espy.evals.scores import has_too_few_scores
from espy.evals.tables import aligned, amount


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
    add("--limit", type=int, metavar="N", help="run only the first items, and say what all would cost")
    add("--by", action="append", default=[], metavar="COLUMN", help="give the scores for each of its values")
    add("--baseline", metavar="FOLDER", help="compare with the flows of another evaluation")
    add("--rerun", action="append", default=[], metavar="NAME", help="reuse none of this flow's replies")
    add("--retry-failed", action="store_true", help="try failed runs and interrupted tools afresh")
    add("--fail-under", type=_score, metavar="SCORE", help="exit with 1 if any flow scores less: 0.9 or 90%%")
    add("--fail-if-worse", action="store_true", help="exit with 1 if any flow is worse than its baseline")
    worker.add_agent_arguments(parser, many_models=True)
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
    """The status is 1 if a flow scores under `--fail-under`, or is worse under `--fail-if-worse`."""
    if args.fail_if_worse and args.baseline is None:
        raise ValueError("--fail-if-worse needs --baseline FOLDER to compare with.")
    worker.check_temporal_arguments(args)
    if args.task_queue:
        raise ValueError("Each flow has workers and a task queue of its own. Leave out --task-queue.")
    targets = _named(args.flows)
    with redirect_stdout(sys.stderr):  # A user's file may print.
        flows = {name: _load(target) for name, target in targets.items()}
        scorer = scoring.load_scorers(args)
        first, *others = args.model or [None]
        args.model = first  # The first is the judge's too.
        agent = worker.load_agent(args)
        models = [agent.model, *map(load_model, others)] if others else []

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
        models=models,
        repeats=args.repeats,
        baseline=args.baseline,
        by=args.by,
        limit=args.limit,
        rerun=args.rerun,
        retry_failed=args.retry_failed,
        submit=None if args.temporal is None else submit,
        **scoring.options_of(args),
    )
    report = scoring.run_to_end(args, job)
    print(report, flush=True)
    for column in args.by:
        print(f"\n{aligned(tables_of(report).slices(column, report.by(column)))}", flush=True)
    _estimate_whole_run(report)
    if not args.quiet:
        say(f"the page is {os.path.join(args.output, 'report.html')}")
    return _gate(report, args.fail_under, args.fail_if_worse)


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


def _estimate_whole_run(report: Report) -> None:
    results = results_of(report)
    if results.count < results.total:
        used = sum((report[name].usage + report[name].judge_usage for name in results.flows), Usage())
        times = results.total / results.count
        say(
            f"this is {results.count:,} of {results.total:,} items. All of them would take about "
            f"{times * used.requests:,.0f} requests and {amount(used, times)}, these included."
        )


def _gate(report: Report, least: float | None, if_worse: bool) -> int:
    """The gates go by the first scorer. An outage must not get a flow through them."""
    results = results_of(report)
    problems = []
    for flow in map(report.__getitem__, results.flows):
        if flow.failed:
            say(f"{flow.name}: {flow.failed:,} failed, and took the lowest score. Try --retry-failed.")
        if least is not None and has_too_few_scores(flow.unscored, flow.items * report.repeats):
            problems.append(f"{flow.name} has {flow.unscored:,} unscored runs, which is too many to pass")
        elif least is not None and round(flow.score - least, 12) < 0:
            problems.append(f"{flow.name} scores {flow.score:.6g}, which is under {least:.6g}")
    for pair in report.comparisons:
        if if_worse and pair.against in results.baselines:
            if pair.verdict == "worse":
                problems.append(f"{pair.flow} is worse than {pair.against}")
            elif 2 * pair.items < results.count:
                problems.append(f"{pair.against} has under half of the items, so evaluate it on these first")
            elif has_too_few_scores(pair.unscored, pair.items):
                problems.append(f"{pair.flow} and {pair.against} have too few scores to compare")
    for problem in problems:
        say(problem)
    return 1 if problems else 0
