"""The orders in which a tree can be grown."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Any

from espy.flows.search import Node
from espy.flows.tree import Tree, best_first, is_live


async def beam(tree: Tree, breadth: int, depth: int) -> None:
    """Expand a whole level at once, and go on from its best `breadth`."""
    level = [tree.root]
    while level and level[0].depth < depth:
        level = _keep(breadth, await tree.expand(level))


async def dfs(tree: Tree, breadth: int, depth: int) -> None:
    """Follow the best child to the bottom, then back up to the next best, of `breadth` for each node."""
    stack = [tree.root]
    while stack:
        node = stack.pop()
        if node.depth < depth:
            stack += reversed(_keep(breadth, await tree.expand([node])))


async def mcts(tree: Tree, breadth: int, depth: int, rollouts: int) -> None:
    """Walk from the root to the bottom `rollouts` times, towards what has paid off or is little tried.

    `breadth` walks go down in step, so that their calls run at once and yet no choice waits on a race.
    """
    record = _Record()
    expanded = set[Node[Any]]()
    while rollouts > 0 and tree.root not in record.closed:
        walks = [tree.root] * min(breadth, rollouts)
        rollouts -= len(walks)
        for _ in range(depth):
            new = [node for node in dict.fromkeys(walks) if node not in expanded]
            expanded.update(new)
            record.add(await tree.expand(new))
            before = walks
            walks = [record.step_from(node) for node in walks]
            if walks == before:
                break
        for end in walks:
            record.back_up(end, depth)


def _keep(breadth: int, nodes: list[Node[Any]]) -> list[Node[Any]]:
    """The best nodes to go on from. A finished one goes no further, so it takes no place among them."""
    ranked = best_first(node for node in nodes if not node.finished)
    for node in ranked[breadth:]:
        node.pruned = True
    return ranked[:breadth]


class _Record:
    """What the walks have learned, for the UCT rule (Kocsis and Szepesvári 2006).

    Attributes:
        closed: The nodes below which there is nothing left to find.
    """

    def __init__(self) -> None:
        self.closed: set[Node[Any]] = set()
        self._visits: Counter[Node[Any]] = Counter()
        self._returns: Counter[Node[Any]] = Counter()
        self._rewards: defaultdict[Node[Any], float] = defaultdict(float)
        self._ranges: dict[int, tuple[float, float]] = {}

    def add(self, nodes: list[Node[Any]]) -> None:
        for node in nodes:
            if node.score is not None and math.isfinite(node.score):
                low, high = self._ranges.get(node.depth, (node.score, node.score))
                self._ranges[node.depth] = min(low, node.score), max(high, node.score)

    def step_from(self, node: Node[Any]) -> Node[Any]:
        """The child to walk to, or the node itself at a dead end."""
        children = self._open_children(node)
        if not children:
            return node
        tries = math.log(2 + sum(self._visits[child] for child in children))
        child = max(children, key=lambda c: self._value(c) + math.sqrt(2 * tries / (1 + self._visits[c])))
        self._visits[child] += 1  # Count the visit now, so that the next walk of this wave goes elsewhere.
        return child

    def back_up(self, end: Node[Any], depth: int) -> None:
        reward = self._scaled(end) if end.depth == depth or end.finished else 0.0
        for node in reversed(end.path):
            self._returns[node] += 1
            self._rewards[node] += reward
            # All the children at the bottom level are scored at once, so their parent needs only one visit.
            if node.depth >= depth - 1 or not self._open_children(node):
                self.closed.add(node)

    def _open_children(self, node: Node[Any]) -> list[Node[Any]]:
        return [child for child in node.children if is_live(child) and child not in self.closed]

    def _value(self, node: Node[Any]) -> float:
        """The mean of the node's own score and of what the walks through it found."""
        return (self._scaled(node) + self._rewards[node]) / (1 + self._returns[node])

    def _scaled(self, node: Node[Any]) -> float:
        """The score from 0 to 1 within its level, so that `evaluate` may use any scale."""
        low, high = self._ranges.get(node.depth, (0.0, 0.0))
        if node.score is None or node.score == math.inf:
            return 1.0
        return (node.score - low) / (high - low) if high > low else 0.5
