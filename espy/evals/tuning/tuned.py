"""What a search found, in words, in files and on the page."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from espy import Usage
from espy._agent.agent import listeners_of
from espy._replay.keys import digest
from espy.batch.progress import printable
from espy.evals import stats
from espy.evals.plot import plot_of
from espy.evals.recipe import Recipe, name_of, recipe_of
from espy.evals.report import Report, tables_of
from espy.evals.scores import Score
from espy.evals.steps import StepName
from espy.evals.tables import Tables, amount, dollars
from espy.evals.tuning.candidate import WHOLE, Candidate
from espy.evals.tuning.ranking import Ranking, Trial


@attrs.frozen
class Tuned:
    """What `tune` found. Printing it gives the verdict, and the report's tables.

    Attributes:
        best: The `Recipe` that won the search. For a flow, it is the flow with the winning steps in place.
        frontier: The candidates that no other beat on both score and cost, the cheapest first.
        trials: How each candidate did in the search.
        report: `"best"` against `"baseline"`, the agent as it was, on items that the search never saw.
        usage: All that was spent, over all runs.
        steps: The winner's recipe for each step, which is saved as `STEP.json`.
        untriggered: The agent's steps that the flow never triggered. They are left as they are.
    """

    best: Any
    frontier: tuple[Any, ...]
    trials: Mapping[Any, Trial] = attrs.field(repr=False)
    report: Report
    usage: Usage
    steps: Mapping[StepName, Recipe]
    untriggered: tuple[StepName, ...]
    _is_unchanged: bool = attrs.field(repr=False)
    _was_cut_short: bool = attrs.field(repr=False)

    @property
    def improved(self) -> bool:
        """Whether `best` beat the baseline on the held-out items, by more than luck would."""
        return self.report.compare("best", "baseline").verdict == "better"

    @property
    def conclusion(self) -> str:
        """The verdict, in a few sentences."""
        remarks = [self._verdict()]
        remarks += ["The budget ended the search early."] * self._was_cut_short
        shortcuts = {recipe.shortcut for recipe in self.steps.values()}
        if "always" in shortcuts and isinstance(self.best, Recipe):
            remarks.append("It answers from the nearest examples, and needs no chat model.")
        elif "agreed" in shortcuts and isinstance(self.best, Recipe):
            remarks.append("It asks a chat model only where the nearest examples disagree.")
        remarks += [
            f"The flow never triggered {name!r}, so that is left as it is." for name in self.untriggered
        ]
        return " ".join(remarks)

    def _verdict(self) -> str:
        best = self.report["best"]
        show = tables_of(self.report).score
        scores = f"{show(best.score)} against {show(self.report['baseline'].score)}"
        winner = "The recipe" if isinstance(self.best, Recipe) else "The tuned flow"
        if self.improved:
            return f"{winner} beats the baseline on {best.items} held-out items: {scores}."
        if self._is_unchanged:
            return f"Nothing beat the baseline in the search, so {winner.lower()} changes nothing."
        if self.report.compare("best", "baseline").verdict == "worse":
            advice = "Keep the agent as it was."
        else:
            advice = "That is undecided: choose by cost, or tune with more items and a larger budget."
        return f"Nothing beat the baseline on {best.items} held-out items. {winner} has {scores}. {advice}"

    def __str__(self) -> str:
        best = printable(str(self.best))
        return f"{self.report}\n\nbest: {best}\n{self.conclusion}"


def file_name_of(step: StepName) -> str:
    """A digest keeps apart the names that differ only in case, or in what no file's name takes."""
    if isinstance(step, int) or re.fullmatch(r"[a-z_][a-z0-9_-]{0,60}", step):
        return f"{step}.json"
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', step)[:40].strip('-')}-{digest(step)[:6]}.json"


def describe_search(tuned: Tuned, ranking: Ranking, output: str, *, is_whole: bool) -> dict[str, Any]:
    """The page's part on the search. Each trial has a number, and the plot shows those of the frontier."""
    numbers = {candidate: str(number) for number, candidate in enumerate(ranking.attempts, 1)}
    frontier = ranking.frontier()
    scores = {numbers[each]: _score_of(numbers[each], ranking, each) for each in numbers}
    runs = {name: score.items for name, score in scores.items()}
    in_percent = all(0 <= score <= 1 for each in numbers for score in ranking.scores(each))
    tables = Tables(scores, (), runs, in_percent, None)
    rows = [
        [
            "trial",
            "score",
            "items",
            "for 1,000 items" if tables.in_dollars else "tokens an item",
            "",
            "settings",
        ]
    ]
    for candidate, name in numbers.items():
        cost = tables.cost_of(scores[name])
        place = "winner" if candidate == ranking.best else "frontier" if candidate in frontier else ""
        price = dollars(1000 * cost) if tables.in_dollars else f"{cost:,.0f}"
        rows.append([name, tables.score(scores[name].score), f"{runs[name]:,}", price, place, str(candidate)])
    own = {each.key for each in listeners_of(ranking.runner.agent) if recipe_of(each)}
    on_frontier = {numbers[each]: scores[numbers[each]] for each in frontier}
    return {
        "spent": f"In all, it spent {tuned.usage.requests:,} requests and {amount(tuned.usage)}.",
        "trials": rows,
        "plot": plot_of(attrs.evolve(tables, scores=on_frontier)),
        "recipes": [
            [str(name), _loading_line(name, Path(output), tuned, is_whole, name in own), _as_json(recipe)]
            for name, recipe in tuned.steps.items()
        ],
    }


def _score_of(name: str, ranking: Ranking, candidate: Candidate) -> Score:
    trial = ranking.trial(candidate)
    estimate = stats.mean_of(ranking.scores(candidate))
    return Score(name, *estimate, trial.items, 0, trial.usage, Usage(), None, None, 0, None, 0)


def _as_json(recipe: Recipe) -> str:
    return json.dumps(recipe.to_dict(), ensure_ascii=False, indent=2)


def _loading_line(step: StepName, output: Path, tuned: Tuned, is_whole: bool, is_agents: bool) -> str:
    recipe = tuned.steps[step]
    given = [kind for kind in ("model", "embedder") if getattr(recipe, kind) in map(name_of, recipe.using)]
    using = f", using=[{', '.join(given)}]" if given else ""
    loaded = f"Recipe.load({json.dumps(str(output / file_name_of(step)), ensure_ascii=False)}{using})"
    if isinstance(tuned.best, Recipe):
        return f"await agent.do_action({loaded}, prompt)"
    if not (is_whole or is_agents):
        return f"{loaded}  # In place of the recipe that your code puts on this trigger."
    line = f"agent.around({json.dumps(step, ensure_ascii=False)}, {loaded})"
    return f'{line}  # Then: await agent.do_action(flow, item, "{WHOLE}")' if is_whole else line
