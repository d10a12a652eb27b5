"""`tune`: check the input, search for the best recipes, and test them on items that the search never saw."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from espy import Agent, Budget, BudgetError, EmbeddingModel, Model, StorageError, Usage, estimate_tokens
from espy._agent.agent import listeners_of
from espy._agent.handoff import reachable_tools
from espy._replay.keys import digest
from espy.batch import item as batch_item
from espy.batch.item import Action
from espy.batch.items import Source
from espy.batch.runner import check_options
from espy.batch.setup import setup_of
from espy.evals.baseline import open_results
from espy.evals.evaluation import as_models, open_replies, opened
from espy.evals.evaluator import Evaluator, Flow, Options
from espy.evals.grading import named_scorers
from espy.evals.items import CheckedItems, checked_items
from espy.evals.page import write_page
from espy.evals.recipe import Recipe, name_of, recipe_of
from espy.evals.report import Report
from espy.evals.scorers import ColumnScorer, Judge, Scorer, cell, scorer_name
from espy.evals.tuning.candidate import PROMPT, Candidate
from espy.evals.tuning.ranking import MARGIN, Ranking
from espy.evals.tuning.search import MIN_RUNS, Search
from espy.evals.tuning.spending import Spending, amounts_of, limits_of
from espy.evals.tuning.task import Task, split
from espy.evals.tuning.trials import Remembering, TrialRunner
from espy.evals.tuning.tuned import Tuned, describe_search, file_name_of
from espy.rag import Embedder
from espy.storage import RecordLog, read_records

VERSION = 1


async def tune(
    agent: Agent,
    items: Source,
    scorer: Scorer | Mapping[str, Scorer],
    *,
    output: str | os.PathLike[str],
    budget: Budget,
    prompt: str | None = None,
    flow: Action | None = None,
    target: str | None = None,
    models: Iterable[Model | str] = (),
    embedder: Embedder | str | None = None,
    seed: int = 0,
    concurrency: int = 16,
    timeout: float | None = None,
    encoding: str | None = None,
    progress: bool = True,
) -> Tuned:
    """Search for the recipes that score best, and write them and `report.html` in the folder `output`.

    Called again after a kill, it carries on. The arguments not listed here are as for `evaluate`.

    Args:
        agent: The agent as it is, which is the baseline. It is left unchanged.
        scorer: With several, the search goes by the first, and the final comparison has them all.
        budget: A limit in dollars, requests or tokens on every call that is made, earlier runs included.
        prompt: The column that holds each item's prompt. The recipe for it is saved as `recipe.json`.
        flow: In place of a prompt, an `async def flow(agent, item)`. Each `Recipe` that it triggers is a step
            to tune. If it triggers none, all its calls are one step, `"flow"`.
        target: The column of right answers; by default the scorer's. A prompt's examples come from it.
        models: Other models to try, for each step and as a teacher.
        embedder: What finds a prompt's nearest examples by meaning. Without one, they are found by words.
        seed: Decides how the items are split.

    Raises:
        ValueError: A column is missing or empty, or the items or the budget are too few. Or the first runs
            all failed, or none scored.
        StorageError: `output` is in use, or holds a search with other items or another agent.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"tune's first argument is an Agent, not {type(agent).__name__}.")
    check_options(concurrency, budget, timeout, agent)
    scorers = named_scorers(scorer)
    scorer = next(iter(scorers.values()))
    baseline = _baseline_of(prompt, flow, embedder)
    agent = _without_side_effects(agent)
    if budget is None or not limits_of(budget):
        raise ValueError("Tuning needs a limit, such as Budget(usd=5) or Budget(requests=1000).")
    rivals = as_models(models)
    embedder = EmbeddingModel(embedder) if isinstance(embedder, str) else embedder
    if not (embedder is None or callable(getattr(embedder, "embed", None))):
        raise TypeError(f"An embedder has an async `embed(texts)` method, unlike {embedder!r:.60}.")
    checks: list[Any] = [partial(cell, column=column) for column in (prompt, target) if column is not None]
    checks += [each.target for each in scorers.values() if isinstance(each, ColumnScorer)]
    if isinstance(scorer, ColumnScorer):
        target = target or scorer.column
    if prompt is not None and target == prompt:
        raise ValueError(f"The prompts and the right answers are both the column {prompt!r}. Name another.")
    given: list[Model | Embedder] = [*rivals] if embedder is None else [*rivals, embedder]
    with opened(output) as folder, checked_items(items, folder, encoding, checks) as checked:
        task = split(checked, prompt, target, scorer, seed)
        with _open_log(folder, _about(task, checked, agent, seed)) as log:
            spending = Spending(budget, log, [scorer_name(scorer), target, [*map(name_of, given)]])
            _check_budget(spending, task, agent, rivals)
            spending.begin()
            with open_replies(folder, checked) as replies:
                remembering = None if embedder is None else Remembering(embedder)
                options = Options(1, concurrency, timeout, progress=progress)
                runner = TrialRunner(
                    agent, folder / "trials", spending, replies, scorers, rivals, remembering, options
                )
                ranking = Ranking(
                    task, runner, baseline, 10 if spending.limits.get("requests", 1000) >= 300 else 5
                )
                search = Search(ranking)
                tuned = await _search(search, ranking, folder, checked, given)
        described = describe_search(tuned, ranking, os.fspath(output), is_whole=search.is_whole)
        write_page(tuned.report, folder / "report.html", scorers, note=tuned.conclusion, search=described)
    return tuned


def _baseline_of(prompt: str | None, flow: Action | None, embedder: object) -> Candidate:
    if (prompt is None) == (flow is None):
        raise ValueError("Give either prompt=, the column of prompts, or flow=, an action of (agent, item).")
    if flow is None:
        return Candidate(None, ((PROMPT, Recipe(prompt=prompt)),))
    batch_item.name_of(flow)
    if embedder is not None:
        raise ValueError(
            "A flow's steps have few examples, which are found by words. Leave out the embedder."
        )
    return Candidate(flow)


def _without_side_effects(agent: Agent) -> Agent:
    risky = [tool.name for tool in reachable_tools(agent) if not tool.repeatable]
    if risky:
        raise ValueError(
            f"{', '.join(risky)} may have side effects, and tune runs each item many times. Mark the tool "
            "@tool(repeatable=True) if running it twice is harmless, or tune an agent with a stand-in for it."
        )
    return agent.fork(speculative=True)  # This refuses the tools that a listener or a sub-agent adds.


def _about(task: Task, items: CheckedItems, agent: Agent, seed: int) -> dict[str, str]:
    about = {"the items": items.fingerprint, "the prompt column": task.prompt or "", "the seed": repr(seed)}
    about["the held-out items"] = digest([sample.place for sample in task.held_out])
    steps = [[each.key, recipe.to_dict()] for each in listeners_of(agent) if (recipe := recipe_of(each))]
    about["the agent's recipes"] = digest(steps)
    return about | {f"the agent's {part}": value for part, value in setup_of(agent, None).items()}


def _check_budget(spending: Spending, task: Task, agent: Agent, rivals: Sequence[Model]) -> None:
    """Refuse a budget that cannot pay for `MIN_RUNS` items, even if every answer is short."""
    judged = isinstance(task.scorer, Judge)
    sent = sum(estimate_tokens(sample.prompt) for sample in task.trial) // len(task.trial)
    sent += estimate_tokens(str(agent.system or ""))
    calls = MIN_RUNS * (1 + judged)
    least = Usage(requests=calls, input_tokens=calls * sent, output_tokens=calls * 8)
    needs = amounts_of(least)
    if "usd" in spending.limits:
        grader = task.scorer.model if isinstance(task.scorer, Judge) else None
        for model in (grader or agent.model, *rivals, agent.model):
            price = getattr(model, "price", None)
            cost = price.cost(least) if price else None
            if cost is None:
                raise ValueError(
                    f"A budget in dollars needs the price of {model.name}, which is not known. Limit "
                    "requests instead, or give a CompletionModel(..., price=Price(input=1, output=4))."
                )
            needs["usd"] = cost
        if spending.limits.keys() == {"usd"} and not needs["usd"]:
            raise ValueError(f"{agent.model.name} is free, so dollars set no limit. Limit requests instead.")
    for name, left in spending.available.items():
        if left < needs[name] or left <= 0:
            raise ValueError(
                f"{spending.budget!r} is too small to learn anything: the shortest search and final "
                f"comparison take {name}={needs[name]:.6g}, and it has {left:.6g} to spend. Give it ten "
                "times the least."
            )


def _open_log(folder: Path, about: dict[str, str]) -> RecordLog:
    """`tune.jsonl`, whose header says what the search is of, and whose records say what it has spent."""
    path = folder / "tune.jsonl"
    header = {"id": os.urandom(8).hex(), "about": about}
    log = RecordLog(path, "tune", VERSION, header)
    earlier = log.header.get("about", {})
    changed = [part for part, value in about.items() if earlier.get(part, value) != value]
    if not changed:
        return log
    log.close()
    spent = (Usage.from_dict(record.get("spent", {})) for record in read_records(path, "tune", VERSION))
    if any(usage.total_tokens for usage in spent):
        raise StorageError(
            f"{folder} holds a search from before a change to {', '.join(changed[:3])}. It was left "
            "unchanged. Name another output folder, or delete this one to start again.",
            path=folder,
        )
    # Nothing was paid for, as after a wrong key or model.
    path.unlink()
    return RecordLog(path, "tune", VERSION, header)


async def _search(
    search: Search, ranking: Ranking, folder: Path, items: CheckedItems, given: Sequence[Model | Embedder]
) -> Tuned:
    runner = ranking.runner
    task = ranking.task
    runner.say(
        f"{len(task.teaching)} items for examples, {len(task.trial)} to compare candidates on, and "
        f"{len(task.held_out)} held out"
    )

    def with_objects(recipe: Recipe) -> Recipe:
        used = [each for each in given if name_of(each) in (recipe.model, recipe.embedder)]
        return attrs.evolve(recipe, using=(*recipe.using, *used))

    def handed_out(candidate: Candidate) -> Any:
        candidate = search.finished(candidate).mapped(with_objects)
        return candidate.steps[PROMPT] if candidate.flow is None else candidate

    try:
        await search.run()
        best = search.finished(ranking.best)
        steps = search.steps_of(best.mapped(with_objects))
        for name, recipe in steps.items():  # The winner is kept even if the comparison cannot be finished.
            recipe.save(folder / file_name_of(name))
        report = await _compare(ranking, best, folder, items)
    except BudgetError as error:
        raise BudgetError(
            f"The budget ran out before the final comparison was done ({runner.spending.status()}), as items "
            "cost more than was planned for. To go on, run it again with a larger budget.",
            budget=runner.spending.budget,
            limit=error.limit,
        ) from error
    registered: list[Any] = [each.key for each in listeners_of(runner.agent) if best.flow and recipe_of(each)]
    return Tuned(
        handed_out(ranking.best),
        tuple(map(handed_out, ranking.frontier())),
        {handed_out(candidate): ranking.trial(candidate) for candidate in ranking.attempts},
        report,
        runner.spending.spent,
        steps,
        tuple(name for name in dict.fromkeys(registered) if name not in runner.met),
        ranking.best == ranking.baseline,
        search.was_cut_short,
    )


async def _compare(ranking: Ranking, best: Candidate, folder: Path, items: CheckedItems) -> Report:
    """Run the baseline and the winner on as many held-out items as the rest of the budget pays for."""
    runner = ranking.runner
    spending = runner.spending
    flows = {"baseline": Flow(ranking.baseline, runner.agent), "best": Flow(runner.ready(best), runner.agent)}
    cost = ranking.share(ranking.baseline)
    if best != ranking.baseline:  # Otherwise the two share their replies.
        cost += ranking.share(ranking.best)
    embeds = runner.embedder is not None and any(recipe.embedder for _, recipe in best.pairs)
    left = 1 - runner.used - (spending.share(Usage(requests=2)) if embeds else 0)
    count = max(int(left / (MARGIN * cost) + 1e-6), 1) if cost else len(ranking.task.held_out)
    held_out = ranking.task.held_out[:count]
    runner.say(f"comparing with the baseline on {len(held_out)} held-out items [{spending.status()}]")
    if embeds:
        await runner.embed("held-out-embeddings", held_out)
    name = f"final-{digest(best.to_dict(), len(held_out))}"
    with spending.step(name) as budget:
        evaluator = Evaluator(
            flows, runner.scorers, runner.agent, runner.replies, runner.options, budget, name
        )
        await evaluator.run(items.only({sample.place for sample in held_out}), folder)
    return Report(open_results(folder))
