"""Running candidates on items. Trials share their recorded replies, and a resumed search replays them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from espy import Agent, BudgetError, Model, ProviderError, Usage, journal
from espy._replay.keys import digest
from espy.batch.progress import say
from espy.evals.answers import as_text
from espy.evals.evaluator import Evaluator, Flow, Options
from espy.evals.items import Item, id_of
from espy.evals.recipe import Recipe, name_of
from espy.evals.replay import Record
from espy.evals.replies import Replies
from espy.evals.scorers import Scorer
from espy.evals.steps import NOTE, StepName
from espy.evals.transcript import Run
from espy.evals.tuning.candidate import Candidate
from espy.evals.tuning.spending import Spending, beyond
from espy.evals.tuning.task import Sample
from espy.rag import Embedder

_LONGEST_EMBEDDED = 3000  # `FewShot` embeds this many characters of a prompt.
_LONGEST_SILENCE = 20.0  # Seconds.


class Call(NamedTuple):
    """One prompt of a step, and its reply. `step` is `None` for a call that no trigger's recipe made.

    Attributes:
        tools: Whether the reply took tool calls.
        is_kept: Whether the reply is in the conversation that the flow left.
    """

    step: StepName | None
    prompt: str
    reply: str
    tools: bool
    is_kept: bool = False


class Attempt(NamedTuple):
    """How a candidate did on one item. `usage` is the candidate's, and `grading` a judge's.

    With no score `given`, as after a failure, it has the lowest that the search has seen.
    """

    sample: Sample
    answer: str | None
    error: str | None
    given: float | None
    reason: str | None
    calls: list[Call]
    usage: Usage
    grading: Usage
    runner: TrialRunner

    @property
    def score(self) -> float:
        return self.runner.lowest if self.given is None else self.given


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
class TrialRunner:
    """What a search runs its trials with.

    Attributes:
        scorers: The first is the one to search by.
        keep: The share of the budget that no trial may touch.
        met: Each step that a trial has triggered, with the recipe that the user gave it.
    """

    agent: Agent
    folder: Path
    spending: Spending
    replies: Replies
    scorers: Mapping[str, Scorer]
    models: Sequence[Model]
    embedder: Remembering | None
    options: Options
    keep: float = 0.0
    lowest: float = 0.0
    met: dict[StepName, Recipe] = attrs.field(factory=dict)
    _usage: Usage = attrs.field(factory=Usage)
    _counted: set[str] = attrs.field(factory=set)  # The names of steps of spending, and the keys of replies.
    _last_said: float = 0.0

    @property
    def used(self) -> float:
        """The share of the budget that the search has used.

        It is summed from results, and not read from the budget, so that a resumed or cached search decides
        just as the first one did.
        """
        return self.spending.share(sum(self.spending.sunk.values(), self._usage))

    def say(self, text: str) -> None:
        self._last_said = time.monotonic()
        if self.options.progress:
            say(text)

    def ready(self, candidate: Candidate) -> Candidate:
        """The candidate, with the objects that its names stand for."""
        given: list[Model | Embedder] = [*self.models, self.embedder] if self.embedder else [*self.models]
        return candidate.mapped(lambda recipe: attrs.evolve(recipe, using=(*recipe.using, *given)))

    async def run(self, candidate: Candidate, samples: Sequence[Sample]) -> list[Attempt]:
        """Run and score the candidate on the samples. Raises `BudgetError` if only `keep` is left."""
        name = digest(candidate.to_dict(), [sample.place for sample in samples])
        scorer = next(iter(self.scorers))
        met: dict[StepName, set[Recipe]] = {}
        flow = Flow(attrs.evolve(self.ready(candidate), met=met), self.agent)
        runs = await self._attempt(name, flow, [each.item for each in samples], [scorer])
        for step in sorted(met, key=repr) if candidate.flow else ():
            if len(met[step]) > 1:
                raise ValueError(f"Different recipes have the trigger {step!r}. Give each step its own.")
            self.met.setdefault(step, *met[step])
        attempts = [self._attempt_of(sample, run, scorer) for sample, run in zip(samples, runs, strict=True)]
        self.lowest = min(self.lowest, *(each.score for each in attempts))
        return attempts

    def _attempt_of(self, sample: Sample, run: Record, scorer: str) -> Attempt:
        notes = [data for name, data in run.get("notes", ()) if name == NOTE and "calls" in data]
        calls = {Call(note["step"], **call) for note in notes for call in note["calls"]}
        said = {message.text for message in Run(run).messages}
        return Attempt(
            sample,
            as_text(run["result"]) if "result" in run else None,
            run.get("error"),
            run.get("scores", {}).get(scorer),
            run.get("reasons", {}).get(scorer),
            # In order of their text, since calls that run at once end in another order in a replay.
            sorted((call._replace(is_kept=call.reply in said) for call in calls), key=repr),
            Usage.from_dict(run["usage"]),
            Usage.from_dict(run.get("judge_usage", {})),
            self,
        )

    async def ask(self, prompt: str, number: int) -> str:
        """The bare model's answer to the search's own question of this number; or no text, if that fails."""
        flow = Flow(_ask, Agent(None, self.agent.model, budget=self.agent.budget, name=f"question {number}"))
        [run] = await self._attempt(digest(prompt, number), flow, [Item(0, "", prompt, id_of(prompt))], [])
        return str(run.get("result", ""))

    async def embed(self, name: str, samples: Sequence[Sample]) -> None:
        """Embed the prompts now, in as few requests as can be, and not in one for each trial of an item."""
        embedder = self.embedder
        if embedder is None:
            return
        texts = [sample.prompt[:_LONGEST_EMBEDDED] for sample in samples]
        name = f"{name}-{digest(embedder.name, texts)}"
        self.folder.mkdir(exist_ok=True)
        with self.spending.step(name) as budget, journal(self.folder / f"{name}.jsonl"):
            payer = Agent(None, self.agent.model, budget=budget)
            await payer.do_action(lambda _: embedder.embed(texts))
        self._count(name, payer.usage)

    async def _attempt(self, name: str, flow: Flow, items: list[Item], scorers: list[str]) -> list[Record]:
        """An item that an outage hit is tried once more. It must not count against the candidate."""

        def on_item(done: int) -> None:
            if time.monotonic() - self._last_said > _LONGEST_SILENCE and done < len(items):
                self.say(f"    {done} of this trial's {len(items)} items")

        chosen = {scorer: self.scorers[scorer] for scorer in scorers}
        with self.spending.step(name, keep=self.keep) as budget:
            evaluator = Evaluator(
                {"a trial": flow}, chosen, self.agent, self.replies, self.options, budget, name
            )
            try:
                runs = await evaluator.attempt(items, on_item)
                if any("outage" in run for run in runs):
                    runs = await evaluator.attempt(items, on_item)
            except BudgetError:
                self._count(name, budget.spent)
                raise
        for outage in filter(None, (run.get("outage") for run in runs)):
            raise ProviderError(
                f"An outage has stopped the search, and the same command carries on. {outage}"
            )
        self._count(name, sum(map(self._new_usage, runs), Usage()))
        return runs

    def _new_usage(self, run: Record) -> Usage:
        """What the run used, less the replies that an earlier trial has paid for."""
        replies: dict[str, Usage] = run["replies_used"]
        shared = sum((usage for key, usage in replies.items() if key in self._counted), Usage())
        self._counted.update(replies)
        return beyond(Usage.from_dict(run["usage"]) + Usage.from_dict(run.get("judge_usage", {})), shared)

    def _count(self, name: str, usage: Usage) -> None:
        if name not in self._counted:
            self._counted.add(name)
            self._usage += beyond(usage, self.spending.sunk.get(name, Usage()))


async def _ask(agent: Agent, prompt: Any) -> str:
    return await agent.ask(prompt)
