"""Running recipes on items. Each run is a batch named for its content, so a resumed search replays it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from espy import Agent, BudgetError, Model, Usage, journal
from espy.batch import run_batch
from espy.batch.item import Action
from espy.batch.progress import say
from espy.evals.fingerprint import digest
from espy.evals.grading import Case, Grader, in_groups
from espy.evals.recipe import Recipe, name_of
from espy.evals.results import read_lines
from espy.evals.tuning.purse import Purse, beyond
from espy.evals.tuning.task import Sample
from espy.rag import Embedder

_LONGEST_EMBEDDED = 3000  # `FewShot` embeds this many characters of a prompt.


class Attempt(NamedTuple):
    """How a recipe did on one item. `usage` is the recipe's, and `grading` a judge's."""

    sample: Sample
    answer: str | None
    error: str | None
    score: float
    reason: str | None
    usage: Usage
    grading: Usage


class Remembering:
    """An embedder that embeds each text once, so that candidates share the work."""

    def __init__(self, embedder: Embedder) -> None:
        self.name = name_of(embedder)
        self._embedder = embedder
        self._vectors: dict[str, Sequence[float]] = {}

    async def embed(self, texts: list[str], /) -> Sequence[Sequence[float]]:
        new = [text for text in dict.fromkeys(texts) if text not in self._vectors]
        if new:
            self._vectors.update(zip(new, await self._embedder.embed(new), strict=True))
        return [self._vectors[text] for text in texts]


@attrs.define
class Lab:
    """What a search runs its trials with.

    Attributes:
        used: The share of the budget that the search has used. It is summed from stored results, and not
            read from the budget, so that a resumed or cached search decides just as the first one did.
        keep: The share of the budget that no trial may touch.
    """

    agent: Agent
    folder: Path
    purse: Purse
    grader: Grader
    models: Sequence[Model]
    embedder: Remembering | None
    concurrency: int
    timeout: float | None
    progress: bool
    keep: float = 0.0
    _usage: Usage = attrs.field(factory=Usage)
    _counted: set[str] = attrs.field(factory=set)

    @property
    def used(self) -> float:
        return self.purse.share(sum(self.purse.sunk.values(), self._usage))

    def say(self, text: str) -> None:
        if self.progress:
            say(text)

    def ready(self, recipe: Recipe) -> Recipe:
        """The recipe, with the objects that its names stand for."""
        embedders = [] if self.embedder is None else [self.embedder]
        return attrs.evolve(recipe, using=(*self.models, *embedders))

    async def run(self, recipe: Recipe, samples: Sequence[Sample]) -> list[Attempt]:
        """Run and score the recipe on the samples. Raises `BudgetError` if only `keep` is left."""
        name = digest([recipe.to_dict(), [sample.place for sample in samples]])
        rows = await self._batch(name, self.ready(recipe), [each.prompt for each in samples], self.agent)
        cases = [Case(sample.place, sample.item, row) for sample, row in zip(samples, rows, strict=True)]
        marks = []
        for some in in_groups(cases, self.concurrency):
            with self.purse.step("grades", keep=self.keep, replays=False) as budget:
                marks += await self.grader.mark(f"the recipe ({recipe})", some, budget)
        self._count(f"grades of {name}", sum((mark.usage for mark in marks), Usage()))
        return [
            Attempt(
                sample,
                row.get("result"),
                row.get("error"),
                mark.score,
                mark.reason,
                Usage.from_dict(row["usage"]),
                mark.usage,
            )
            for sample, row, mark in zip(samples, rows, marks, strict=True)
        ]

    async def ask(self, prompt: str, number: int) -> str:
        """The bare model's answer to the search's own question of this number; or no text, if that fails."""
        agent = Agent(None, self.agent.model, budget=self.agent.budget)
        [row] = await self._batch(digest([prompt, number]), _ask, [prompt], agent)
        return str(row.get("result", ""))

    async def embed(self, name: str, samples: Sequence[Sample]) -> None:
        """Embed the prompts now, in as few requests as can be, and not in one for each trial of an item."""
        embedder = self.embedder
        if embedder is None:
            return
        texts = [sample.prompt[:_LONGEST_EMBEDDED] for sample in samples]
        name = f"{name}-{digest([embedder.name, texts])}"
        with self.purse.step(name) as budget, journal(self.folder / f"{name}.jsonl"):
            payer = Agent(None, self.agent.model, budget=budget)
            await payer.do_action(lambda _: embedder.embed(texts))
        self._count(name, payer.usage)

    async def _batch(
        self, name: str, action: Action, prompts: list[str], agent: Agent
    ) -> list[dict[str, Any]]:
        path = self.folder / f"{name}.jsonl"
        options: dict[str, Any] = {
            "concurrency": self.concurrency,
            "timeout": self.timeout,
            "progress": False,
        }
        with self.purse.step(name, keep=self.keep) as budget:
            try:
                summary = await run_batch(
                    action, prompts, path, agent=agent, budget=budget, name="tune", **options
                )
            except BudgetError:
                self._count(name, budget.spent)
                raise
        self._count(name, summary.usage)
        return list(read_lines(path))

    def _count(self, name: str, usage: Usage) -> None:
        if name not in self._counted:
            self._counted.add(name)
            self._usage += beyond(usage, self.purse.sunk.get(name, Usage()))


async def _ask(agent: Agent, prompt: str) -> str:
    return await agent.ask(prompt)
