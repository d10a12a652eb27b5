"""What a search returns: its tree, and the best of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, Literal, TypeAlias, TypeVar

import attrs

from espy.flows.branches import describe

S = TypeVar("S")
Reason: TypeAlias = Literal["solved", "budget", "exhausted", "errors"]
_WIDTH = 100


@attrs.define(eq=False)
class Node(Generic[S]):
    """One state in a search.

    Attributes:
        state: What `propose` gave.
        parent: The node that it was proposed from; `None` for the root.
        depth: Its steps from the root.
        score: What `evaluate` gave; `None` for the root, and for a node that was not scored.
        children: The nodes proposed from it, in the order of the proposal.
        error: Why it could not be scored, or why nothing could be proposed from it.
        pruned: Whether the search dropped it for its score.
        finished: Whether `finished` accepted its state.
    """

    state: S
    parent: Node[S] | None = attrs.field(default=None, repr=False)
    depth: int = 0
    score: float | None = None
    children: list[Node[S]] = attrs.field(factory=list, repr=False)
    error: Exception | None = None
    pruned: bool = False
    finished: bool = False

    @property
    def path(self) -> list[Node[S]]:
        """The nodes from the root to this one."""
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        return path[::-1]

    def walk(self) -> Iterator[Node[S]]:
        """This node and all below it, depth first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)


@attrs.frozen(eq=False)
class Search(Generic[S]):
    """How a search went. Printing it draws the tree, with `*` along the path to `best`.

    Attributes:
        root: The node of the state that it began with.
        frontier: At most `breadth` nodes, best first. They are those that `solved` accepted, or else the
            finished ones, or else those of the deepest complete level. An adaptive search with its own
            `propose` has no levels, and takes the best nodes at any depth.
        stopped: Why it ended early, if it did: `"solved"`, `"budget"`, `"exhausted"` (nothing more was
            proposed) or `"errors"` (the branches that could have gone deeper failed).
    """

    root: Node[S] = attrs.field(repr=False)
    frontier: list[Node[S]]
    stopped: Reason | None

    @property
    def best(self) -> Node[S]:
        """The first of the frontier."""
        return self.frontier[0]

    def __str__(self) -> str:
        chosen = set(self.best.path[1:])
        lines = []
        stack = [(self.root, "", "")]
        while stack:
            node, branch, indent = stack.pop()
            lines.append(f"{branch}{'* ' * (node in chosen)}{_label(node)}")
            stack += [(child, f"{indent}└─ ", f"{indent}   ") for child in node.children[-1:]]
            stack += [(child, f"{indent}├─ ", f"{indent}│  ") for child in reversed(node.children[:-1])]
        return "\n".join(lines + [f"stopped: {self.stopped}"] * bool(self.stopped))


def _label(node: Node[S]) -> str:
    text = str(node.state)
    before = None if node.parent is None else node.parent.state
    if isinstance(before, str):
        # A state is often its parent's state and one more line. Then only that line is shown.
        added = text.removeprefix(before)
        if added.strip() and (before.endswith("\n") or added.startswith("\n")):
            text = added
    facts = [f"{node.score:g}"] if node.score is not None else []
    facts += ["finished"] * node.finished
    facts += ["pruned"] * node.pruned + ([_one_line(describe(node.error))] if node.error else [])
    return (_one_line(text) or "(empty)") + (f"  [{', '.join(facts)}]" if facts else "")


def _one_line(text: str) -> str:
    """Make text safe to draw: on one line, and with no escape codes for a terminal to obey."""
    text = " ".join(text.split())
    text = text if len(text) <= _WIDTH else f"{text[: _WIDTH - 1]}…"
    return "".join(char if char.isprintable() else "?" for char in text)
