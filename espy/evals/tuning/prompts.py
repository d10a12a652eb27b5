"""The recipes to try for a single prompt, where the items' right answers can serve as examples and labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from attrs import evolve

from espy.evals.recipe import Recipe
from espy.evals.scorers import Exact
from espy.evals.tuning.task import Sample, Task
from espy.evals.tuning.trials import TrialRunner

NEAREST = 4
DIRECT = "Reply with only the answer, and no other words."
STEPS = 'Work it out step by step, briefly. End with "Answer:" and the answer.'
CLASSIFY = "Reply with only the label that fits the user's message. The labels are: {}"


class PromptRecipes:
    """Each list has the likeliest recipes first.

    Attributes:
        pool: The teaching items, as examples.
    """

    def __init__(self, task: Task, runner: TrialRunner) -> None:
        self._task = task
        self._runner = runner
        self._bare = Recipe(prompt=task.prompt)
        self.pool = _pairs(task.teaching)

    def shortcuts(self) -> list[Recipe]:
        """The recipes that call no chat model."""
        if not (self._task.labels and self.pool):
            return []
        return [evolve(self._nearest(self._bare, count), shortcut="always") for count in (1, 5)]

    def where_agreed(self, best: Recipe) -> Recipe:
        """The recipe, with a chat model only for the prompts whose nearest examples disagree."""
        return evolve(best if best.nearest else self._nearest(best, NEAREST), shortcut="agreed")

    def shapes(self) -> list[Recipe]:
        plain = evolve(self._bare, params={"temperature": 0})
        typed = evolve(plain, labels=self._task.labels)
        told = [self._telling(plain, text) for text in self._ready_made()]
        if not self.pool:
            shapes = [*told, plain]
        else:
            shapes = [self._nearest(typed, NEAREST), typed, self._fixed(typed), *told]
            shapes.append(self._nearest(plain, NEAREST))
        if not self._task.labels:  # Bare answers teach a model not to reason, so instructions go first.
            shapes = [*told, *shapes]
        others = [evolve(shapes[0], model=model.name) for model in self._runner.models]
        return [shapes[0], *others, *shapes[1:]]

    def variants_of(self, best: Recipe) -> list[Recipe]:
        if best.nearest:
            counts = [2 * best.nearest, best.nearest // 2]
            variants = [*(evolve(best, nearest=count) for count in counts), evolve(best, embedder=None)]
        else:
            variants = [self._nearest(best, NEAREST), self._fixed(best)] if self.pool else []
        if not best.instructions:
            variants += [self._telling(best, text) for text in self._ready_made()[:1]]
        return variants

    def with_trial_items(self, recipe: Recipe) -> Recipe:
        """If the recipe picks the nearest examples, the trial items now join them."""
        return evolve(recipe, examples=[*self.pool, *_pairs(self._task.trial)]) if recipe.nearest else recipe

    def _ready_made(self) -> list[str]:
        # A recipe holds no code, so its instructions would lose a system prompt that is a function.
        if callable(self._runner.agent.system):
            return []
        if self._task.labels:
            return [CLASSIFY.format(", ".join(self._task.labels))]
        return [DIRECT] if isinstance(self._task.scorer, Exact) else [STEPS, DIRECT]

    def _telling(self, recipe: Recipe, text: str) -> Recipe:
        """The recipe with `text` after the agent's own system prompt."""
        system = self._runner.agent.system
        return evolve(recipe, instructions=f"{system}\n\n{text}" if system else text)

    def _nearest(self, recipe: Recipe, count: int) -> Recipe:
        embedder = self._runner.embedder
        return evolve(recipe, examples=self.pool, nearest=count, embedder=embedder.name if embedder else None)

    def _fixed(self, recipe: Recipe) -> Recipe:
        """The recipe with a few examples for every prompt: if there are labels, one of each, up to 16."""
        count = min(max(len(self._task.labels), 2 * NEAREST), 16) if self._task.labels else NEAREST
        return evolve(recipe, examples=list(_varied(self.pool))[:count], nearest=None, embedder=None)


def _pairs(samples: Iterable[Sample]) -> list[tuple[str, str]]:
    return [(sample.prompt, sample.answer) for sample in samples if sample.answer is not None]


def _varied(examples: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """The examples, with each answer once before any comes twice."""
    seen: Counter[str] = Counter()
    ranked = []
    for example in examples:
        seen[example[1]] += 1
        ranked.append((seen[example[1]], example))
    return (example for _, example in sorted(ranked, key=lambda pair: pair[0]))
