"""Running recipes on items. The replies are recorded, so trials share them and a resumed search replays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from espy import Agent, BudgetError, Model, ProviderError, Usage, journal
from espy._replay.keys import digest
from espy.batch.progress import say
from espy.evals.evaluator import Evaluator, Flow, Options
from espy.evals.items import Item, id_of
from espy.evals.recipe import Recipe, name_of
from espy.evals.replay import Record
from espy.evals.replies import Replies
from espy.evals.scorers import Scorer
from espy.evals.tuning.purse import Purse, beyond
from espy.evals.tuning.task import Sample
from espy.rag import Embedder

_LONGEST_EMBEDDED = 3000  # `FewShot` embeds this many characters of a prompt.


class Attempt(NamedTuple):
    """How a recipe did on one item. `usage` is the recipe's, and `grading` a judge's.

    With no score `given`, as after a failure, it has the lowest that the search has seen.
    """

    sample: Sample
    answer: str | None
    error: str | None
    given: float | None
    reason: str | None
    usage: Usage
    grading: Usage
    lab: Lab

    @property
    def score(self) -> float:
        return self.lab.lowest if self.given is None else self.given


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
        scorers: The first is the one to search by.
    """

    agent: Agent
    folder: Path
    purse: Purse
    replies: Replies
    scorers: Mapping[str, Scorer]
    models: Sequence[Model]
    embedder: Remembering | None
    concurrency: int
    timeout: float | None
    progress: bool
    keep: float = 0.0
    lowest: float = 0.0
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
        scorer = next(iter(self.scorers))
        flow = Flow(self.ready(recipe), self.agent)
        runs = await self._attempt(
            name, flow, [each.item for each in samples], {scorer: self.scorers[scorer]}
        )
        attempts = [
            Attempt(
                sample,
                run.get("result"),
                run.get("error"),
                run.get("scores", {}).get(scorer),
                run.get("reasons", {}).get(scorer),
                Usage.from_dict(run["usage"]),
                Usage.from_dict(run.get("judge_usage", {})),
                self,
            )
            for sample, run in zip(samples, runs, strict=True)
        ]
        self.lowest = min(self.lowest, *(each.score for each in attempts))
        return attempts

    async def ask(self, prompt: str, number: int) -> str:
        """The bare model's answer to the search's own question of this number; or no text, if that fails."""
        flow = Flow(_ask, Agent(None, self.agent.model, budget=self.agent.budget, name=f"question {number}"))
        [run] = await self._attempt(digest(prompt, number), flow, [Item(0, "", prompt, id_of(prompt))], {})
        return str(run.get("result", ""))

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

    async def _attempt(
        self, name: str, flow: Flow, items: list[Item], scorers: Mapping[str, Scorer]
    ) -> list[Record]:
        """An item that an outage hit is tried once more. It must not count against the recipe."""
        options = Options(1, self.concurrency, self.timeout)
        with self.purse.step(name, keep=self.keep) as budget:
            evaluator = Evaluator({"a trial": flow}, scorers, self.agent, self.replies, options, budget, name)
            try:
                runs = await evaluator.attempt(items)
                if any("outage" in run for run in runs):
                    runs = await evaluator.attempt(items)
            except BudgetError:
                self._count(name, budget.spent)
                raise
        for outage in filter(None, (run.get("outage") for run in runs)):
            raise ProviderError(
                f"An outage has stopped the search, and the same command carries on. {outage}"
            )
        used = (Usage.from_dict(run.get(kind, {})) for run in runs for kind in ("usage", "judge_usage"))
        self._count(name, sum(used, Usage()))
        return runs

    def _count(self, name: str, usage: Usage) -> None:
        if name not in self._counted:
            self._counted.add(name)
            self._usage += beyond(usage, self.purse.sunk.get(name, Usage()))


async def _ask(agent: Agent, prompt: str) -> str:
    return await agent.ask(prompt)
