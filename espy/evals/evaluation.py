"""`evaluate`: run each flow as a batch, and then score the stored results."""

from __future__ import annotations

import itertools
import os
import weakref
from array import array
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anyio
import attrs

from espy import Agent, Budget, StorageError, Usage
from espy._layers.budget.limits import charge_earlier_run
from espy._replay.cache import section
from espy.batch import run_batch
from espy.batch.item import Action, name_of
from espy.batch.items import Source
from espy.batch.progress import say
from espy.batch.runner import check_options
from espy.evals.fingerprint import fingerprint
from espy.evals.grading import Grader, check_scorer, in_groups
from espy.evals.page import write_page
from espy.evals.recipe import Recipe
from espy.evals.report import Report, Scored
from espy.evals.results import FlowResults, checked_items, copy_items
from espy.evals.scorers import ColumnScorer, Judge, Scorer, scorer_name
from espy.storage import locked

# The folders whose stored grades each budget already counts, since a program may use a budget again.
_counted: weakref.WeakKeyDictionary[Budget, set[Path]] = weakref.WeakKeyDictionary()


async def evaluate(
    flows: Mapping[str, Action],
    items: Source,
    scorer: Scorer,
    output: str | os.PathLike[str],
    *,
    agent: Agent | None = None,
    repeats: int = 1,
    rerun: Collection[str] = (),
    concurrency: int = 16,
    budget: Budget | None = None,
    retry_failed: bool = False,
    timeout: float | None = None,
    encoding: str | None = None,
    progress: bool = True,
    submit: Callable[..., Awaitable[object]] | None = None,
) -> Report:
    """Run every flow on every item, score the results, and write `report.html` in the folder `output`.

    Results are stored apart from scores. Called again, it runs only what has no result yet, so a new scorer
    costs nothing, and a new flow only itself. The arguments not listed here are `run_batch`'s.

    Args:
        flows: An `async def action(agent, item)` under each name.
        scorer: `score(item, result)`, sync or async, which gives a bool or a number. The result is as JSON.
        repeats: How often each flow runs each item.
        rerun: The names of the flows whose stored results are to be deleted first.
        budget: Limits on all the flows and the judge together, earlier runs included.
        submit: What runs each batch in place of `run_batch`, such as `partial(submit_batch, client=...)`.

    Raises:
        ValueError: The items cannot be read, or lack what the scorer needs. Nothing has run.
        StorageError: A flow has changed since its results were stored, or `output` is in use.
        ScorerError: The scorer failed on an item.
        BudgetError: The budget ran out.
    """
    check_options(concurrency, budget, timeout, agent)
    check_scorer(scorer)
    rerun = [rerun] if isinstance(rerun, str) else rerun
    _check_flows(flows, repeats, rerun)
    evaluation = Evaluation(flows, scorer, agent or Agent(), budget, concurrency, timeout, progress, submit)
    with opened(output) as folder:
        report = await evaluation.run(items, folder, encoding, repeats, rerun, retry_failed)
        write_page(report, folder / "report.html")
    return report


@contextmanager
def opened(output: str | os.PathLike[str]) -> Iterator[Path]:
    """The folder, which is made if it is missing, and locked for the block."""
    folder = Path(output).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{os.fspath(output)} is a file. Name a folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "report.html", "report"):
        yield folder


def _check_flows(flows: Mapping[str, Action], repeats: int, rerun: Collection[str]) -> None:
    if not (isinstance(flows, Mapping) and flows and all(isinstance(name, str) and name for name in flows)):
        raise TypeError(f'flows maps a name to each action, as in {{"plain": solve}}, not {flows!r:.80}.')
    for flow in flows.values():
        name_of(flow)
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a whole number, at least 1, not {repeats!r}.")
    for name in rerun:
        if name not in flows:
            raise ValueError(
                f"There is no flow {name!r} to rerun. The flows are {', '.join(map(repr, flows))}."
            )


@attrs.frozen
class Evaluation:
    """The flows, and how to run and score them."""

    flows: Mapping[str, Action]
    scorer: Scorer
    agent: Agent
    budget: Budget | None
    concurrency: int
    timeout: float | None
    progress: bool
    submit: Callable[..., Awaitable[object]] | None = None

    async def run(
        self,
        source: Source,
        folder: Path,
        encoding: str | None = None,
        repeats: int = 1,
        rerun: Collection[str] = (),
        retry_failed: bool = False,
    ) -> Report:
        copy = folder / "results" / "items.jsonl"
        checks = [flow.prompt_of for flow in self.flows.values() if isinstance(flow, Recipe)]
        checks += [self.scorer.target] if isinstance(self.scorer, ColumnScorer) else []
        with checked_items(source, folder, encoding, list(checks)) as items:
            stored = [FlowResults(copy, name) for name in self.flows]
            self._claim(stored, items.fingerprint, rerun, folder)
            copy_items(items, copy)
        try:
            with Grader(self.scorer, self.agent, folder) as grader:
                if self.budget and folder not in _counted.setdefault(self.budget, set()):
                    _counted[self.budget].add(folder)
                    charge_earlier_run(self.budget, grader.charged)
                await self._run_batches(stored, copy, repeats, retry_failed)
                scored = {each.name: await self._score(each, repeats, grader) for each in stored}
        finally:
            for results in stored:
                results.end(self._parts(results.name, items.fingerprint))
        return Report(scored, grader.reason, scorer_name(self.scorer))

    def _parts(self, name: str, items: str) -> dict[str, str]:
        return {"the items": items[:16], **fingerprint(self.agent, self.flows[name])}

    def _claim(self, stored: list[FlowResults], items: str, rerun: Collection[str], folder: Path) -> None:
        """Refuse, before anything is deleted, if a flow is not the one that its results came from."""
        parts = {name: self._parts(name, items) for name in self.flows}
        changed = {results.name: results.changed(parts[results.name]) for results in stored}
        stale = [
            each.name for each in stored if changed[each.name] and each.has_rows and each.name not in rerun
        ]
        if stale:
            what = "; ".join(f"{name!r} ({', '.join(changed[name][:3])})" for name in stale)
            flags = " ".join(f"--rerun {name}" for name in stale)
            raise StorageError(
                f"{folder} holds results from before a change to {what}. They were left unchanged. To run "
                f"afresh, give {flags} (in Python, rerun={stale}); or name another output folder.",
                path=folder,
            )
        (folder / "results").mkdir(exist_ok=True)
        for results in stored:
            if results.name in rerun or changed[results.name]:
                results.clear()
            results.begin(parts[results.name])

    async def _run_batches(self, stored: list[FlowResults], items: Path, repeats: int, retry: bool) -> None:
        # A batch charges the budget for its earlier runs when it opens. So the finished ones go first, then
        # the one that was stopped, and nothing new is paid for until all that was spent has been counted.
        batches = sorted(
            itertools.product(stored, range(repeats)),
            key=lambda pair: (pair[1] not in pair[0].finished, not pair[0].path(pair[1]).exists()),
        )
        to_retry = [
            (results, repeat) for results, repeat in batches if retry and results.path(repeat).exists()
        ]
        for results, repeat in to_retry:
            if repeat in results.finished:
                await self._run_batch(results, repeat, items, retry=False)
        for results, repeat in batches:
            await self._run_batch(results, repeat, items, retry=(results, repeat) in to_retry)

    async def _run_batch(self, results: FlowResults, repeat: int, items: Path, *, retry: bool) -> None:
        shown = self.progress and (retry or repeat not in results.finished)
        if shown:
            say(f"running {results.name}{f', repeat {repeat + 1}' if repeat else ''}")
        options: dict[str, Any] = {
            "concurrency": self.concurrency,
            "budget": self.budget,
            "timeout": self.timeout,
            "retry_failed": retry,
            "progress": shown,
        }
        flow = self.flows[results.name]
        if self.submit is not None:
            await self.submit(flow, items, results.path(repeat), **options)
        else:
            # All flows run under one name, so that a cache serves one flow's requests to another.
            with section(["repeat", repeat]), results.timed(flow, repeat) as action:
                await run_batch(action, items, results.path(repeat), agent=self.agent, name="eval", **options)
        if repeat not in results.finished:
            results.finished.append(repeat)
            results.save()

    async def _score(self, results: FlowResults, repeats: int, grader: Grader) -> Scored:
        if self.progress and isinstance(self.scorer, Judge):
            say(f"judging {results.name}")
        runs = [array("d") for _ in range(repeats)]
        failed = 0
        usage = judge_usage = Usage()
        for repeat, scores in enumerate(runs):
            for some in in_groups(results.cases(repeat), self.concurrency):
                for case, mark in zip(some, await grader.mark(results.name, some, self.budget), strict=True):
                    scores.append(mark.score)
                    failed += "error" in case.row
                    usage += Usage.from_dict(case.row["usage"])
                    if mark.reason is not None:
                        judge_usage += mark.usage
                await anyio.lowlevel.checkpoint()
        return Scored(results, runs, failed, usage, judge_usage)
