"""A tree as it grows: the proposing and scoring that all strategies share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs

from espy import Agent, BudgetError, action_ids
from espy.flows.branches import cut_error, is_survivable, run_all, was_cut
from espy.flows.checks import as_number, result_of
from espy.flows.keys import Key
from espy.flows.search import Node


class SearchOver(Exception):
    """Ends a strategy wherever it stands, because a state is solved or the budget has run out."""


@attrs.define
class Tree:
    """One search's working state. A strategy only chooses where the tree grows.

    Attributes:
        levels: By depth, the live nodes of every expansion that was completed.
        solutions: The nodes that `solved` accepted.
        finals: By key, the first live node that `finished` accepted.
        errors: What the branches that failed raised.
        broke: The budget's error, once it has run out.
        steps_ran_out: Whether an adaptive search took all its steps, and could have gone on.
        steps: For each node, the ids of the actions that it was `proposed_in`, `scored_in` and `expanded_in`.
    """

    agent: Agent
    root: Node[Any]
    proposer: Callable[[Agent, Node[Any]], Any]
    evaluator: Callable[[Agent, Any], Any]
    solved: Callable[[Any], Any] | None
    key: Callable[[Any], Any] | None
    finished: Callable[[Any], Any] | None
    levels: defaultdict[int, list[Node[Any]]] = attrs.field(factory=lambda: defaultdict(list))
    solutions: list[Node[Any]] = attrs.field(factory=list)
    finals: dict[Key, Node[Any]] = attrs.field(factory=dict)
    errors: list[Exception] = attrs.field(factory=list)
    broke: BudgetError | None = None
    steps_ran_out: bool = False
    steps: defaultdict[Node[Any], dict[str, str]] = attrs.field(factory=lambda: defaultdict(dict))
    _scored_in: dict[Key, str] = attrs.field(factory=dict)
    # By a proposed state's `id` and its parent: the state, so that no other takes that `id`, and the action.
    _proposed_in: dict[tuple[int, Node[Any]], tuple[Any, str]] = attrs.field(factory=dict)
    _seen: set[tuple[int, Key]] = attrs.field(factory=set)
    _keys: dict[Node[Any], Key] = attrs.field(factory=dict)
    _scores: dict[Key, float] = attrs.field(factory=dict)
    _cut: dict[Node[Any], Exception] = attrs.field(factory=dict)  # Nodes whose proposal was cut off.
    _has_whole_proposal: bool = False

    async def expand(self, parents: Sequence[Node[Any]]) -> list[Node[Any]]:
        """Expand these nodes of one level together, score their children, and return the live ones."""
        children = []
        for parent, states in (await self.propose_from(parents)).items():
            children += [await self.add(parent, state) for state in states]
        return await self.settle([child for child in children if child is not None])

    async def propose_from(self, parents: Sequence[Node[Any]]) -> dict[Node[Any], list[Any]]:
        """The next states of each node, but for those that are finished or whose proposal fails."""
        proposals = dict(await self._on_forks(self.propose, [node for node in parents if not node.finished]))
        cut = {node: self._cut.pop(node) for node in proposals if node in self._cut}
        self._has_whole_proposal |= len(cut) < len(proposals)
        if self._has_whole_proposal:  # What `max_tokens` cut off must not compete with what is whole.
            for node, error in cut.items():
                node.error = error
                self.errors.append(error)
                del proposals[node]
        return proposals

    async def add(self, parent: Node[Any], state: Any) -> Node[Any] | None:
        """Make the state a child of `parent`, unless its level already has it."""
        key = Key(await result_of(self.key(state)) if self.key else state)
        if (parent.depth, key) in self._seen:
            return None
        self._seen.add((parent.depth, key))
        child = Node(state, parent, parent.depth + 1, finished=await self.is_finished(state))
        parent.children.append(child)
        self._keys[child] = key
        self.steps[child]["proposed_in"] = self._proposed_in[id(state), parent][1]
        return child

    async def settle(self, children: Sequence[Node[Any]]) -> list[Node[Any]]:
        """Score new nodes, and return the live ones."""
        # A solution ends the search, so its rivals are not worth paying to score.
        self.solutions = [child for child in children if await self.is_solved(child.state)]
        if not self.broke:
            await self._score({child: self._keys[child] for child in self.solutions or children})
        live = [child for child in children if is_live(child)]
        for child in live:
            if child.finished:  # It is an answer, even if the budget leaves its level incomplete.
                self.finals.setdefault(self._keys[child], child)
        self.stop_if_done()
        for child in live:
            self.levels[child.depth].append(child)
        return live

    def stop_if_done(self) -> None:
        if self.solutions or self.broke:
            raise SearchOver

    async def solutions_first(self, states: list[Any]) -> list[Any]:
        """The states that are solved, if any is. Otherwise all of them."""
        return [state for state in states if await self.is_solved(state)] or states

    async def is_solved(self, state: Any) -> bool:
        return self.solved is not None and bool(await result_of(self.solved(state)))

    async def is_finished(self, state: Any) -> bool:
        return self.finished is not None and bool(await result_of(self.finished(state)))

    async def propose(self, fork: Agent, state: Any, *, node: Node[Any]) -> list[Any]:
        step = self.steps[node]["expanded_in"] = action_ids()[-1]
        states = await result_of(self.proposer(fork, node))
        if isinstance(states, str | bytes | Mapping) or not isinstance(states, Iterable):
            raise TypeError(f"propose must return a list of next states, or [] for none, not {states!r:.80}.")
        if was_cut(self.agent, fork):
            self._cut[node] = cut_error(fork)
        states = list(states)
        for each in states:
            self._proposed_in.setdefault((id(each), node), (each, step))
        return states

    async def evaluate(self, fork: Agent, state: Any, *, node: Node[Any]) -> float:
        self._scored_in[self._keys[node]] = action_ids()[-1]
        return await as_number(self.evaluator(fork, state), "evaluate", state)

    async def _score(self, keys: dict[Node[Any], Key]) -> None:
        new = [node for node, key in keys.items() if key not in self._scores]
        for node, score in await self._on_forks(self.evaluate, new):
            self._scores[keys[node]] = score
        for node, key in keys.items():
            node.score = self._scores.get(key)
            if key in self._scored_in:
                self.steps[node]["scored_in"] = self._scored_in[key]
            node.pruned = node.score == -math.inf

    async def _on_forks(
        self, action: Callable[..., Awaitable[Any]], nodes: Sequence[Node[Any]]
    ) -> list[tuple[Node[Any], Any]]:
        """Run the action for each node, and pair the node with its result. A failed node keeps its error."""
        jobs = (
            partial(self.agent.fork(speculative=True).do_action, partial(action, node=node), node.state)
            for node in nodes
        )
        outcomes = await run_all(jobs, keep=is_survivable, gradually=True)
        results = []
        for node, (value, error) in zip(nodes, outcomes, strict=True):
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
