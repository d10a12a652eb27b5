"""A tree as it grows: the proposing and scoring that all strategies share."""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs

from espy import Agent, BudgetError
from espy.flows.branches import is_survivable, run_all
from espy.flows.keys import Key
from espy.flows.search import Node


class Finished(Exception):
    """Ends a strategy wherever it stands, because a state is solved or the budget has run out."""


@attrs.define
class Tree:
    """One search's working state. A strategy only chooses which nodes to `expand`.

    Attributes:
        levels: By depth, the live nodes of every expansion that was completed.
        solutions: The nodes that `solved` accepted.
        errors: What the branches that failed raised.
        broke: The budget's error, once it has run out.
    """

    agent: Agent
    root: Node[Any]
    proposer: Callable[[Agent, Node[Any]], Any]
    evaluator: Callable[[Agent, Any], Any]
    solved: Callable[[Any], Any] | None
    key: Callable[[Any], Any] | None
    levels: defaultdict[int, list[Node[Any]]] = attrs.field(factory=lambda: defaultdict(list))
    solutions: list[Node[Any]] = attrs.field(factory=list)
    errors: list[Exception] = attrs.field(factory=list)
    broke: BudgetError | None = None
    _seen: set[tuple[int, Key]] = attrs.field(factory=set)
    _scores: dict[Key, float] = attrs.field(factory=dict)

    async def expand(self, parents: Sequence[Node[Any]]) -> list[Node[Any]]:
        """Expand these nodes of one level together, score their children, and return the live ones."""
        children: dict[Node[Any], Key] = {}
        for parent, states in await self._on_forks(self.propose, parents):
            for state in states:
                key = Key(self.key(state) if self.key else state)
                if (parent.depth, key) not in self._seen:
                    self._seen.add((parent.depth, key))
                    child = Node(state, parent, parent.depth + 1)
                    parent.children.append(child)
                    children[child] = key
        # A solution ends the search, so its rivals are not worth paying to score.
        self.solutions = [child for child in children if await self.is_solved(child)]
        if not self.broke:
            await self._score({child: children[child] for child in self.solutions or children})
        if self.solutions or self.broke:
            raise Finished
        live = [child for child in children if is_live(child)]
        for child in live:
            self.levels[child.depth].append(child)
        return live

    async def is_solved(self, node: Node[Any]) -> bool:
        return self.solved is not None and bool(await _result(self.solved(node.state)))

    async def propose(self, fork: Agent, state: Any, *, node: Node[Any]) -> list[Any]:
        states = await _result(self.proposer(fork, node))
        if isinstance(states, str | bytes | Mapping) or not isinstance(states, Iterable):
            raise TypeError(f"propose must return a list of next states, or [] for none, not {states!r:.80}.")
        return list(states)

    async def evaluate(self, fork: Agent, state: Any, *, node: Node[Any]) -> float:
        score = await _result(self.evaluator(fork, state))
        if isinstance(score, str) or not hasattr(score, "__float__"):
            raise TypeError(
                f"evaluate must return a number, but for {state!r:.80} it returned {score!r:.80}. "
                "To have the model give one, use fork.ask(prompt, output=float)."
            )
        if math.isnan(score):
            raise ValueError(f"evaluate returned NaN for {state!r:.80}. To rule a state out, return -inf.")
        return float(score)

    async def _score(self, keys: dict[Node[Any], Key]) -> None:
        new = [node for node, key in keys.items() if key not in self._scores]
        for node, score in await self._on_forks(self.evaluate, new):
            self._scores[keys[node]] = score
        for node, key in keys.items():
            node.score = self._scores.get(key)
            node.pruned = node.score == -math.inf

    async def _on_forks(
        self, action: Callable[..., Awaitable[Any]], nodes: Sequence[Node[Any]]
    ) -> list[tuple[Node[Any], Any]]:
        """Run the action for each node, and pair the node with its result. A failed node keeps its error."""
        forks = [self.agent.fork(speculative=True) for _ in nodes]
        jobs = [
            partial(fork.do_action, partial(action, node=node), node.state)
            for fork, node in zip(forks, nodes, strict=True)
        ]
        results = []
        for node, (value, error) in zip(nodes, await run_all(jobs, keep=is_survivable), strict=True):
            node.error = error
            if error is None:
                results.append((node, value))
            elif isinstance(error, BudgetError):
                # A budget that cuts a reply off raises an error that is a ProviderError too.
                self.broke = self.broke or error
            else:
                self.errors.append(error)
        return results


def is_live(node: Node[Any]) -> bool:
    """Whether the node has a score and is still in the running."""
    return node.score is not None and not node.pruned


def best_first(nodes: Iterable[Node[Any]]) -> list[Node[Any]]:
    """Sort by score, highest first. Ties keep their order, and nodes with no score come last."""
    return sorted(nodes, key=lambda node: math.inf if node.score is None else -node.score)


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
