"""`evaluate`: check what it is given, run it, and report."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from espy import Agent, Budget, CompletionModel, Model, StorageError
from espy._replay.cache_file import CacheFile
from espy.batch.item import Action, name_of
from espy.batch.items import Source
from espy.batch.runner import check_options
from espy.evals import results, version_1
from espy.evals.baseline import SUFFIX, Baseline, open_results
from espy.evals.evaluator import Evaluator, Flow, Options
from espy.evals.grading import named_scorers
from espy.evals.items import CheckedItems, checked_items
from espy.evals.page import write_page
from espy.evals.recipe import Recipe
from espy.evals.replies import Replies
from espy.evals.report import Report, check_column
from espy.evals.scorers import ColumnScorer, Scorer
from espy.evals.submitted import Submit
from espy.storage import check_format, locked, peek_header

_UNFINISHED = "since the last whole evaluation"


async def evaluate(
    flows: Mapping[str, Action],
    items: Source,
    scorer: Scorer | Mapping[str, Scorer],
    output: str | os.PathLike[str],
    *,
    agent: Agent | None = None,
    models: Iterable[Model | str] = (),
    repeats: int = 1,
    baseline: str | os.PathLike[str] | None = None,
    by: str | Iterable[str] = (),
    limit: int | None = None,
    rerun: Collection[str] = (),
    concurrency: int = 16,
    budget: Budget | None = None,
    retry_failed: bool = False,
    timeout: float | None = None,
    encoding: str | None = None,
    progress: bool = True,
    submit: Submit | None = None,
) -> Report:
    """Run every flow on every item, score the results, and write `report.html` in the folder `output`.

    The flows' code runs each time, on the model replies that the folder has. So only a request that differs
    from an earlier one is paid for. The arguments not listed here are `run_batch`'s.

    Args:
        flows: An `async def action(agent, item)` under each name.
        scorer: `score(item, result)` or `score(item, result, run)`, sync or async; or several, by name. It
            gives a bool, a number, `None` for no score, or a score and its reason. The result is as JSON.
        models: Run each flow on each of these, under the name `"FLOW (MODEL)"`.
        repeats: How often each flow runs each item.
        baseline: Another evaluation's folder. Its flows are scored too, as `"FLOW (baseline)"`.
        by: Columns for each of whose values the page gives the scores.
        limit: Run only this many items, the first ones.
        rerun: The names of the flows that are to get new replies, and to run their tools again.
        budget: Limits on what the flows and the scorers pay, with what stopped runs have paid before.
        retry_failed: Give new replies to the runs that fail, and run the tools that were interrupted again.
        submit: What runs a flow's batch elsewhere, such as `partial(submit_batch, client=...)`.

    Raises:
        ValueError: The items cannot be read, or lack what a scorer needs. Nothing has run.
        StorageError: `output` is in use, or `baseline` holds no evaluation.
        ScorerError: A scorer failed on an item.
        BudgetError: The budget ran out.
    """
    check_options(concurrency, budget, timeout, agent)
    scorers = named_scorers(scorer)
    _check_count("repeats", repeats)
    if limit is not None:
        _check_count("limit", limit)
    agent = agent or Agent()
    planned = _on_each_model(flows, agent, as_models(models))
    if submit is not None and any(flow.agent is not agent for flow in planned.values()):
        raise ValueError(
            "With submit=, the workers have the agent. Give them the model, and leave out models=."
        )
    afresh = _to_rerun(rerun, flows, planned)
    columns = [by] if isinstance(by, str) else list(by)
    checks: list[Callable[[Any], object]] = [partial(check_column, column=column) for column in columns]
    checks += [flow.prompt_of for flow in flows.values() if isinstance(flow, Recipe)]
    checks += [each.target for each in scorers.values() if isinstance(each, ColumnScorer)]
    options = Options(repeats, concurrency, timeout, retry_failed, progress, submit)
    with opened(output) as folder, checked_items(items, folder, encoding, checks) as checked:
        if limit is not None:
            checked = checked.only(range(min(limit, checked.total)))
        earlier = None if baseline is None else Baseline(baseline, checked)
        with open_replies(folder, checked) as replies:
            version_1.keep_page(folder)
            for name in afresh:
                await replies.start_afresh(name)
            evaluator = Evaluator(planned, scorers, agent, replies, options, budget, _UNFINISHED)
            await evaluator.run(checked, folder, earlier)
            await replies.close_account(_UNFINISHED)
        report = Report(open_results(folder))
        write_page(report, folder / "report.html", scorers, by=columns)
    return report


@contextmanager
def opened(output: str | os.PathLike[str]) -> Iterator[Path]:
    """The folder, which is made if it is missing, and locked for the block."""
    folder = Path(output).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{os.fspath(output)} is a file. Name a folder for the output.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "report.html", "report"):
        _check_results_are_ours(folder)
        yield folder


@contextmanager
def open_replies(folder: Path, items: CheckedItems) -> Iterator[Replies]:
    with closing(CacheFile(str(folder / "replies.db"))) as file:
        yield Replies(file, items.ids)


def as_models(models: Iterable[Model | str] | None) -> list[Model]:
    if isinstance(models, str):
        raise TypeError(f"models takes a list, such as models=[{models!r}].")
    made = [CompletionModel(model) if isinstance(model, str) else model for model in models or ()]
    names = [model.name for model in made]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two of the models are called {name}, and a model is known by its name.")
    return made


def _check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}.")


def _check_results_are_ours(folder: Path) -> None:
    """These files are about to be replaced, and their names are ones that users give to their own."""
    page = folder / "report.html"
    if page.exists():
        with page.open("rb") as file:
            if b"<title>espy report</title>" not in file.read(2000):
                raise StorageError(
                    f"{page} is not espy's, and was left unchanged. Name another folder.", path=page
                )
    path = folder / results.FILE_NAME
    if path.exists():
        with path.open("rb") as file:
            check_format(peek_header(file.read(200)), "eval", results.VERSION, str(path), path=str(path))


def _on_each_model(flows: Mapping[str, Action], agent: Agent, models: list[Model]) -> dict[str, Flow]:
    if not (isinstance(flows, Mapping) and flows and all(isinstance(name, str) and name for name in flows)):
        raise TypeError(f'flows maps a name to each action, as in {{"plain": solve}}, not {flows!r:.80}.')
    planned = {}
    for name, action in flows.items():
        name_of(action)
        if name.endswith(SUFFIX):
            raise ValueError(f"Only a baseline's flows have names such as {name!r}. Rename it.")
        if not models:
            planned[name] = Flow(action, agent)
        for model in models:
            fork = agent.fork()
            fork.model = model
            planned[f"{name} ({model.name})"] = Flow(action, fork)
    return planned


def _to_rerun(rerun: Collection[str], flows: Mapping[str, Action], planned: Mapping[str, Flow]) -> set[str]:
    """A flow's own name stands for it on every model."""
    names = set()
    for name in [rerun] if isinstance(rerun, str) else rerun:
        if name in planned:
            names.add(name)
        elif name in flows:
            names.update(each for each in planned if each.startswith(f"{name} ("))
        else:
            raise ValueError(
                f"There is no flow {name!r} to rerun. The flows are {', '.join(map(repr, flows))}."
            )
    return names
