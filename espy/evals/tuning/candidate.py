"""What a search tries: a flow, with a recipe for each of some of its steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from espy import Agent
from espy.batch.item import Action
from espy.evals.recipe import Recipe
from espy.evals.steps import OVERRIDES, Overrides, StepName

PROMPT = "recipe"
"""The one step of a search with no flow."""
WHOLE = "flow"
"""The one step of a flow that triggers no recipe."""


@attrs.frozen(repr=False)
class Candidate:
    """An action of `(agent, item)` that runs the flow with these recipes in place of the agent's own.

    Attributes:
        is_whole: Whether its one recipe is for all of the flow's calls, and not for a trigger.
        met: In a trial, where its steps are to make themselves known.
    """

    flow: Action | None = attrs.field(eq=False)
    pairs: tuple[tuple[StepName, Recipe], ...] = ()
    is_whole: bool = False
    met: dict[StepName, set[Recipe]] | None = attrs.field(default=None, eq=False)

    @property
    def steps(self) -> dict[StepName, Recipe]:
        return dict(self.pairs)

    def changed(self, recipes: Mapping[StepName, Recipe]) -> Candidate:
        pairs = sorted({**self.steps, **recipes}.items(), key=lambda pair: repr(pair[0]))
        return attrs.evolve(self, pairs=tuple(pairs))

    def mapped(self, change: Callable[[Recipe], Recipe]) -> Candidate:
        return self.changed({name: change(recipe) for name, recipe in self.pairs})

    async def __call__(self, agent: Agent, item: Any) -> Any:
        flow = self.flow
        whole = self.steps[WHOLE] if self.is_whole else Recipe()
        steps = {} if self.is_whole or flow is None else self.steps

        async def run(fork: Agent) -> Any:
            assert flow is not None
            for name, recipe in steps.items():  # The agent may be one that has no recipes of its own.
                fork.around(name, recipe)
            return await fork.do_action(flow, item)

        token = OVERRIDES.set(Overrides(steps, self.met))
        try:
            return await (self.steps[PROMPT](agent, item) if flow is None else whole.around(agent, run))
        finally:
            OVERRIDES.reset(token)

    def to_dict(self) -> dict[str, Any]:
        return {repr(name): recipe.to_dict() for name, recipe in self.pairs}

    def __str__(self) -> str:
        said = {name: str(recipe) for name, recipe in self.pairs}
        if len(set(said.values())) == 1:
            return f"{'each step: ' * (len(said) > 1)}{next(iter(said.values()))}"
        return "; ".join(f"{name}: {words}" for name, words in said.items()) or "the flow as it is"

    def __repr__(self) -> str:
        return f"<Tuned flow: {self}>"
