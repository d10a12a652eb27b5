"""The search that decides at each step whether to go wider or deeper: AB-MCTS-A (arXiv 2503.04412).

A step walks down from the root. At each node it draws from two beliefs: what a new child would score, and
what going on through an old child would. The higher draw wins, which is Thompson sampling.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict, deque
from typing import Any

import attrs

from espy.flows.search import Node
from espy.flows.tree import Tree, is_live

_PATIENCE = 3  # A node stops going wider after this many calls in a row that propose nothing new.


async def adaptive(tree: Tree, depth: int, rollouts: int, seed: int) -> None:
    """Take `rollouts` steps, one at a time, each of which adds at most one node."""
    search = _Search(tree, depth, _Sampler(random.Random(seed)))
    for _ in range(rollouts):
        node = search.choose()
        await search.widen(node)
        search.close_spent(node)
        if not search.stats[tree.root].is_open:
            return
    tree.steps_ran_out = True


@attrs.define
class _Belief:
    """The scores that one choice has led to. Infinite ones are only counted, since they have no mean."""

    finite: int = 0
    mean: float = 0.0
    best: int = 0
    worst: int = 0

    def add(self, score: float) -> None:
        if score == math.inf:
            self.best += 1
        elif score == -math.inf:
            self.worst += 1
        else:
            self.finite += 1
            self.mean += score / self.finite - self.mean / self.finite


@attrs.define
class _Sampler:
    """Draws from a Beta distribution for a belief, with Jeffreys' prior.

    That needs scores from 0 to 1. Once any lies outside, all are scaled from the lowest to the highest seen.
    """

    rng: random.Random
    low: float = math.inf
    high: float = -math.inf

    def notice(self, score: float) -> None:
        if math.isfinite(score):
            self.low = min(self.low, score)
            self.high = max(self.high, score)

    def draw(self, belief: _Belief) -> float:
        share = self._scaled(belief.mean) if belief.finite else 0.0
        wins = belief.best + belief.finite * share
        losses = belief.worst + belief.finite * (1 - share)
        return self.rng.betavariate(0.5 + wins, 0.5 + losses)

    def _scaled(self, score: float) -> float:
        if self.low >= 0 and self.high <= 1:
            return score
        span = self.high / 2 - self.low / 2  # Halves, so that the widest range of floats does not overflow.
        return min(max((score / 2 - self.low / 2) / span, 0.0), 1.0) if span else 0.5


@attrs.define
class _Stats:
    """What the search knows of one node.

    Attributes:
        wider: The scores of its children. The paper calls this choice GEN.
        deeper: The scores of the nodes below its children. The paper calls this choice CONT.
        through: Its own score, and those of all the nodes below it.
        unused: The states proposed from it that are not yet in the tree.
        patience: How many more calls may propose nothing new. At 0 it cannot go wider.
        open_children: The children below which a node can still be added.
    """

    wider: _Belief = attrs.field(factory=_Belief)
    deeper: _Belief = attrs.field(factory=_Belief)
    through: _Belief = attrs.field(factory=_Belief)
    unused: deque[Any] = attrs.field(factory=deque)
    patience: int = _PATIENCE
    open_children: list[Node[Any]] = attrs.field(factory=list)

    @property
    def is_open(self) -> bool:
        return bool(self.patience or self.open_children)


@attrs.define
class _Search:
    tree: Tree
    depth: int
    sampler: _Sampler
    stats: defaultdict[Node[Any], _Stats] = attrs.field(factory=lambda: defaultdict(_Stats))

    def choose(self) -> Node[Any]:
        """The node that is to get a new child."""
        draw = self.sampler.draw
        node = self.tree.root
        while True:
            stats = self.stats[node]
            if not stats.open_children or (stats.patience and draw(stats.wider) >= draw(stats.deeper)):
                return node
            node = max(stats.open_children, key=lambda child: draw(self.stats[child].through))

    async def widen(self, node: Node[Any]) -> None:
        """Give the node its next unused proposal as a child, and learn from that child's score."""
        stats = self.stats[node]
        child = await self._add_unused(node)
        if child is None:
            proposals = await self.tree.propose_from([node])  # It has no entry if the call failed.
            if proposals.get(node) == []:
                stats.patience = 0
                self._learn(node, -math.inf)
                return
            stats.unused += await self.tree.solutions_first(proposals.get(node, []))
            child = await self._add_unused(node)
        if child is None:
            self.tree.stop_if_done()
            stats.patience -= 1
            stats.wider.add(-math.inf)
            return

        await self.tree.settle([child])
        score = -math.inf if child.score is None else child.score
        stats.patience = _PATIENCE
        self.stats[child].through.add(score)
        self._learn(node, score)
        if is_live(child) and not child.finished and child.depth < self.depth:
            stats.open_children.append(child)

    def close_spent(self, node: Node[Any]) -> None:
        """Keep later steps out of the branches that have nothing left to add."""
        while node.parent is not None and not self.stats[node].is_open:
            self.stats[node.parent].open_children.remove(node)
            node = node.parent

    async def _add_unused(self, node: Node[Any]) -> Node[Any] | None:
        unused = self.stats[node].unused
        while unused:
            child = await self.tree.add(node, unused.popleft())
            if child is not None:
                return child
        return None

    def _learn(self, node: Node[Any], score: float) -> None:
        """Record that going wider at `node` gave this score."""
        self.sampler.notice(score)
        self.stats[node].wider.add(score)
        while node.parent is not None:
            self.stats[node].through.add(score)
            self.stats[node.parent].deeper.add(score)
            node = node.parent
