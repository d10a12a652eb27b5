"""Searching a tree of partial solutions (Yao et al. 2023)."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Literal

import attrs
from typing_extensions import TypeVar

from espy import Agent
from espy.flows import prompts, strategies
from espy.flows._adaptive import adaptive
from espy.flows.branches import describe, warn_of
from espy.flows.checks import is_count, is_function, refuse_action
from espy.flows.search import Node, Reason, Search
from espy.flows.tree import SearchOver, Tree, best_first

S = TypeVar("S", default=str)


def _is_strategy(flow: object, field: object, value: object) -> None:
    if value not in ("beam", "dfs", "mcts", "adaptive"):
        raise ValueError(f"strategy is 'beam', 'dfs', 'mcts' or 'adaptive', not {value!r:.80}.")


def _is_seed(flow: object, field: object, value: object) -> None:
    if not isinstance(value, int):
        raise TypeError(f"seed is a whole number, not {value!r:.80}.")


@attrs.frozen
class TreeOfThought(Generic[S]):
    """An action that searches from the state given as its `args`, and returns a `Search`.

    Every `propose` and `evaluate` gets a fresh speculative fork, and the agent's buffer is left alone.
    A branch that fails with a `ProviderError` or `InvalidOutputError` is left out, with a warning. If the
    budget runs out, the last complete level is returned. With no level to return, the error is raised.

    Args:
        propose: `propose(fork, state)` gives the next states. By default it asks for the next step of
            a question, and at the last level for the answer.
        evaluate: `evaluate(fork, state)` gives a score. Higher is better, and `-math.inf` rules the state
            out. By default it asks the model to check the work.
        breadth: The nodes kept for each level (`beam`) or parent (`dfs`), or the walks at once (`mcts`).
        depth: The most steps from the root.
        solved: `solved(state)` ends the search when it is true.
        key: `key(state)` makes equal the states that are the same. They are scored once, and stand once
            in a level. By default it is the state itself.
        strategy: `"beam"`, `"dfs"`, `"mcts"`, or `"adaptive"`, which decides at each step whether to go
            wider or deeper.
        rollouts: How many walks from the root `mcts` makes, or how many steps `adaptive` takes.
        finished: `finished(state)` is true for a whole answer, right or wrong. Such a state is not
            extended, and the best of them wins at any depth.
        seed: Seeds the random choices of `adaptive`.
    """

    propose: Callable[[Agent, S], Awaitable[Iterable[S]] | Iterable[S]] | None = attrs.field(
        default=None, validator=is_function
    )
    evaluate: Callable[[Agent, S], Awaitable[float] | float] | None = attrs.field(
        default=None, validator=is_function
    )
    breadth: int = attrs.field(default=5, kw_only=True, validator=is_count)
    depth: int = attrs.field(default=3, kw_only=True, validator=is_count)
    solved: Callable[[S], object] | None = attrs.field(default=None, kw_only=True, validator=is_function)
    key: Callable[[S], Any] | None = attrs.field(default=None, kw_only=True, validator=is_function)
    strategy: Literal["beam", "dfs", "mcts", "adaptive"] = attrs.field(
        default="beam", kw_only=True, validator=_is_strategy
    )
    rollouts: int = attrs.field(default=20, kw_only=True, validator=is_count)
    finished: Callable[[S], object] | None = attrs.field(default=None, kw_only=True, validator=is_function)
    seed: int = attrs.field(default=0, kw_only=True, validator=_is_seed)

    async def __call__(self, agent: Agent, state: S) -> Search[S]:
        """Search from `state`. With the default `propose`, the question may be the `prompt` instead."""
        refuse_action(self, state)
        root = Node(state if self.propose else _question(agent, state))
        evaluate = self.evaluate or partial(prompts.evaluate, root=root.state)
        tree = Tree(agent, root, self._propose, evaluate, self.solved, self.key, self.finished)
        root.finished = await tree.is_finished(root.state)
        if await tree.is_solved(root.state):
            tree.solutions = [root]
        elif not root.finished:
            with suppress(SearchOver):
                await self._grow(tree)

        frontier = best_first(self._candidates(tree))[: self.breadth]
        stopped = self._why_stopped(tree)
        if not frontier and stopped == "exhausted":
            frontier = [root]
        await agent.note("search", strategy=self.strategy, stopped=stopped, **_as_json(tree, frontier))
        if not frontier:
            raise tree.broke or tree.errors[0]
        warn_of(tree.errors, "the search's branches")
        return Search(root, frontier, stopped)

    async def _grow(self, tree: Tree) -> None:
        match self.strategy:
            case "beam":
                await strategies.beam(tree, self.breadth, self.depth)
            case "dfs":
                await strategies.dfs(tree, self.breadth, self.depth)
            case "mcts":
                await strategies.mcts(tree, self.breadth, self.depth, self.rollouts)
            case "adaptive":
                await adaptive(tree, self.depth, self.rollouts, self.seed)

    def _candidates(self, tree: Tree) -> list[Node[S]]:
        """The nodes that the best is chosen from."""
        if tree.solutions or tree.finals:
            return tree.solutions or list(tree.finals.values())
        # With the default prompts, only the last level holds answers.
        if self.strategy == "adaptive" and self.propose is not None:
            return [node for level in tree.levels.values() for node in level]
        return tree.levels.get(max(tree.levels, default=0), [])

    def _propose(self, fork: Agent, node: Node[S]) -> Any:
        if self.propose is not None:
            return self.propose(fork, node.state)
        return prompts.propose(fork, node, breadth=self.breadth, depth=self.depth)

    def _why_stopped(self, tree: Tree) -> Reason | None:
        if tree.solutions or tree.broke:
            return "solved" if tree.solutions else "budget"
        reached = max(tree.levels, default=0)
        if reached == self.depth or tree.finals or (reached and tree.steps_ran_out):
            return None
        ends = tree.levels.get(reached) or [tree.root]
        failed = any(node.error for end in ends for node in end.walk())
        return "errors" if failed else "exhausted"


def _question(agent: Agent, state: Any) -> Any:
    if state in ((), None) and agent.messages and agent.messages[-1].role == "user":
        state = agent.messages[-1].text
    if state in ((), None) or not str(state).strip():
        raise ValueError('TreeOfThought needs a question, as in do_action(TreeOfThought(), "Why ...?").')
    return state


def _added_field(node: Node[Any]) -> dict[str, str]:
    """For a state that is its parent's list or tuple with more steps at the end: those steps."""
    before = node.parent.state if node.parent else None
    if not (isinstance(before, list | tuple) and isinstance(node.state, list | tuple)):
        return {}
    added = node.state[len(before) :]
    is_longer = added and all(map(_is_same_step, before, node.state))
    return {"added": ", ".join(map(str, added))} if is_longer else {}


def _is_same_step(one: Any, other: Any) -> bool:
    """It avoids ==, which on a step of the user's may raise or give an array."""
    return one is other or repr(one) == repr(other)


def _as_json(tree: Tree, frontier: list[Node[Any]]) -> dict[str, Any]:
    """The tree as traces keep it. JSON has no infinity, so such a score is text, under `infinite`."""
    root = tree.root
    ids: dict[Node[Any] | None, int] = {node: number for number, node in enumerate(root.walk())}
    nodes = [
        {
            "id": ids[node],
            "parent": ids.get(node.parent),
            "state": str(node.state),
            "score": node.score if node.score is not None and math.isfinite(node.score) else None,
            "pruned": node.pruned,
            "error": describe(node.error) if node.error else None,
        }
        | ({"finished": True} if node.finished else {})
        | ({"infinite": str(node.score)} if node.score in (math.inf, -math.inf) else {})
        | _added_field(node)
        | tree.steps.get(node, {})
        for node in root.walk()
    ]
    return {"best": ids[frontier[0]] if frontier else None, "nodes": nodes}
