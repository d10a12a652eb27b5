"""`tune`: check the input, search for a recipe, and compare it with the plain agent on held-out items."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from espy import (
    Agent,
    Budget,
    BudgetError,
    EmbeddingModel,
    Model,
    StorageError,
    Usage,
    estimate_tokens,
)
from espy._agent.handoff import reachable_tools
from espy._replay.keys import digest
from espy.batch.items import Source
from espy.batch.runner import check_options
from espy.batch.setup import setup_of
from espy.evals.baseline import open_results
from espy.evals.evaluation import as_models, open_replies, opened
from espy.evals.evaluator import Evaluator, Flow, Options
from espy.evals.grading import named_scorers
from espy.evals.items import CheckedItems, checked_items
from espy.evals.page import write_page
from espy.evals.recipe import Recipe, name_of
from espy.evals.report import Report, tables_of
from espy.evals.scorers import ColumnScorer, Judge, Scorer, cell, scorer_name
from espy.evals.tuning.lab import Lab, Remembering
from espy.evals.tuning.purse import Purse, amounts_of, limits_of
from espy.evals.tuning.race import MARGIN, Race, Trial
from espy.evals.tuning.search import Search
from espy.evals.tuning.task import Task, split
from espy.rag import Embedder
from espy.storage import RecordLog, read_records

VERSION = 1
MIN_RUNS = 40  # The plain agent and two candidates on five items each, and a final comparison on ten.


@attrs.frozen
class Tuned:
    """What `tune` found. Printing it gives the verdict, and the report's tables.

    Attributes:
        best: The recipe that won the search.
        frontier: The recipes that no other beat on both score and cost, the cheapest first.
        trials: How each recipe did in the search.
        report: `"best"` against `"baseline"`, the plain agent, on items that the search never saw.
        usage: All that was spent, over all runs.
    """

    best: Recipe
    frontier: tuple[Recipe, ...]
    trials: Mapping[Recipe, Trial] = attrs.field(repr=False)
    report: Report
    usage: Usage

    @property
    def improved(self) -> bool:
        """Whether `best` beat the plain agent on the held-out items, by more than luck would."""
        return self.report.compare("best", "baseline").verdict == "better"

    @property
    def conclusion(self) -> str:
        """The verdict, in a sentence or two."""
        best = self.report["best"]
        show = tables_of(self.report).score
        scores = f"{show(best.score)} against {show(self.report['baseline'].score)}"
        if self.improved:
            return f"The recipe beats the baseline on {best.items} held-out items: {scores}."
        if self.best == Recipe(prompt=self.best.prompt):
            return "Nothing beat the baseline in the search, so the recipe changes nothing."
        if self.report.compare("best", "baseline").verdict == "worse":
            advice = "Keep the plain agent."
        else:
            advice = "That is undecided: keep the plain agent, or tune with more items and a larger budget."
        return f"Nothing beat the baseline on {best.items} held-out items. The recipe has {scores}. {advice}"

    def __str__(self) -> str:
        recipe = "".join(c if c.isprintable() else " " for c in str(self.best))
        return f"{self.report}\n\nbest: {recipe}\n{self.conclusion}"


async def tune(
    agent: Agent,
    items: Source,
    scorer: Scorer | Mapping[str, Scorer],
    *,
    prompt: str,
    output: str | os.PathLike[str],
    budget: Budget,
    target: str | None = None,
    models: Iterable[Model | str] = (),
    embedder: Embedder | str | None = None,
    seed: int = 0,
    concurrency: int = 16,
    timeout: float | None = None,
    encoding: str | None = None,
    progress: bool = True,
) -> Tuned:
    """Search for the `Recipe` that scores best, and write `recipe.json` and `report.html` in `output`.

    Called again after a kill, it carries on. The arguments not listed here are as for `evaluate`.

    Args:
        agent: The plain agent, which is the baseline. It is left unchanged.
        scorer: With several, the search goes by the first, and the final comparison has them all.
        prompt: The column that holds each item's prompt.
        budget: A limit in dollars, requests or tokens on every call that is made, earlier runs included.
        target: The column of right answers, which examples and labels come from; by default the scorer's.
        models: Other models to try.
        embedder: What finds the nearest examples by meaning. Without one, they are found by words.
        seed: Decides how the items are split.

    Raises:
        ValueError: A column is missing or empty, or the items or the budget are too few. Nothing has run.
        StorageError: `output` is in use, or holds a search with other items or another agent.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"tune's first argument is an Agent, not {type(agent).__name__}.")
    check_options(concurrency, budget, timeout, agent)
    scorers = named_scorers(scorer)
    scorer = next(iter(scorers.values()))
    risky = [tool.name for tool in reachable_tools(agent) if not tool.repeatable]
    if risky:
        raise ValueError(
            f"{', '.join(risky)} may have side effects, and tune runs each item many times. Mark the tool "
            "@tool(repeatable=True) if running it twice is harmless, or tune an agent with a stand-in for it."
        )
    agent = agent.fork(speculative=True)  # This refuses the tools that a listener or a sub-agent adds.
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
    if target == prompt:
        raise ValueError(f"The prompts and the right answers are both the column {prompt!r}. Name another.")
    with opened(output) as folder, checked_items(items, folder, encoding, checks) as checked:
        task = split(checked, prompt, target, scorer, seed)
        about = {"the items": checked.fingerprint, "the prompt column": prompt, "the seed": repr(seed)}
        about["the held-out items"] = digest([sample.place for sample in task.held_out])
        about |= {f"the agent's {part}": value for part, value in setup_of(agent, None).items()}
        with _open_log(folder, about) as log:
            given: list[Model | Embedder] = [*rivals] if embedder is None else [*rivals, embedder]
            purse = Purse(budget, log, [scorer_name(scorer), target, [*map(name_of, given)]])
            _check_budget(purse, task, agent, rivals)
            purse.begin()
            (folder / "trials").mkdir(exist_ok=True)
            with open_replies(folder, checked, scorers) as replies:
                remembering = None if embedder is None else Remembering(embedder)
                options = (concurrency, timeout, progress)
                lab = Lab(agent, folder / "trials", purse, replies, scorers, rivals, remembering, *options)
                tuned = await _search(task, lab, folder, checked, given)
        write_page(
            tuned.report, folder / "report.html", scorers, note=f"best: {tuned.best}. {tuned.conclusion}"
        )
    return tuned


def _check_budget(purse: Purse, task: Task, agent: Agent, rivals: Sequence[Model]) -> None:
    """Refuse a budget that cannot pay for `MIN_RUNS` items, even if every answer is short."""
    judged = isinstance(task.scorer, Judge)
    sent = sum(estimate_tokens(sample.prompt) for sample in task.trial) // len(task.trial)
    sent += estimate_tokens(str(agent.system or ""))
    calls = MIN_RUNS * (1 + judged)
    least = Usage(requests=calls, input_tokens=calls * sent, output_tokens=calls * 8)
    needs = amounts_of(least)
    if "usd" in purse.limits:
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
        if purse.limits.keys() == {"usd"} and not needs["usd"]:
            raise ValueError(f"{agent.model.name} is free, so dollars set no limit. Limit requests instead.")
    for name, left in purse.available.items():
        if left < needs[name] or left <= 0:
            raise ValueError(
                f"{purse.budget!r} is too small to learn anything: the shortest search and final comparison "
                f"take {name}={needs[name]:.6g}, and it has {left:.6g} to spend. Give it ten times the least."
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
    task: Task, lab: Lab, folder: Path, items: CheckedItems, given: Sequence[Model | Embedder]
) -> Tuned:
    lab.say(
        f"{len(task.teaching)} items for examples, {len(task.trial)} to compare candidates on, and "
        f"{len(task.held_out)} held out"
    )
    requests = lab.purse.limits.get("requests", 1000)
    race = Race(task, lab, first_rung=10 if requests >= 300 else 5)
    search = Search(race)
    try:
        await search.run()
        best = search.finished(race.best)
        best.save(folder / "recipe.json")  # The winner is kept even if the comparison cannot be finished.
        report = await _compare(race, best, folder, items)
    except BudgetError as error:
        raise BudgetError(
            f"The budget ran out before the final comparison was done ({lab.purse.status()}), as items cost "
            "more than was planned for. To go on, run it again with a larger budget.",
            budget=lab.purse.budget,
            limit=error.limit,
        ) from error

    def handed_out(recipe: Recipe) -> Recipe:
        used = [each for each in given if name_of(each) in (recipe.model, recipe.embedder)]
        return attrs.evolve(search.finished(recipe), using=used)

    frontier = tuple(map(handed_out, race.frontier()))
    trials = {handed_out(recipe): race.trial(recipe) for recipe in race.attempts}
    return Tuned(handed_out(race.best), frontier, trials, report, lab.purse.spent)


async def _compare(race: Race, best: Recipe, folder: Path, items: CheckedItems) -> Report:
    """Run the plain agent and the winner on as many held-out items as the rest of the budget pays for."""
    lab = race.lab
    flows = {"baseline": Flow(race.baseline, lab.agent), "best": Flow(lab.ready(best), lab.agent)}
    cost = race.share(race.baseline)
    if best != race.baseline:  # Otherwise the two share their replies.
        cost += race.share(race.best)
    left = 1 - lab.used - (lab.purse.share(Usage(requests=2)) if best.embedder else 0)
    count = max(int(left / (MARGIN * cost) + 1e-6), 1) if cost else len(race.task.held_out)
    held_out = race.task.held_out[:count]
    lab.say(f"comparing with the plain agent on {len(held_out)} held-out items [{lab.purse.status()}]")
    if best.embedder:
        await lab.embed("held-out-embeddings", held_out)
    name = f"final-{digest(best.to_dict(), len(held_out))}"
    with lab.purse.step(name) as budget:
        options = Options(1, lab.concurrency, lab.timeout, progress=lab.progress)
        evaluator = Evaluator(flows, lab.scorers, lab.agent, lab.replies, options, budget, name)
        await evaluator.run(items.only({sample.place for sample in held_out}), folder)
    return Report(open_results(folder))
