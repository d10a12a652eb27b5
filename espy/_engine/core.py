"""The private half of an `Agent`, which it hands to the engine."""

from __future__ import annotations

import weakref

from espy._engine.context import Host
from espy._engine.seeds import offset_for_fork
from espy._engine.state import State
from espy._engine.turn_lock import Turn


class Core(Host):
    """An agent's listeners and meters, with its conversation and the lock at which its actions take turns."""

    __slots__ = ("__weakref__", "state", "turn")

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state
        self.turn = Turn()

    def fork(self, *, speculative: bool) -> Core:
        fork = Core(self.state.fork())
        fork.registry.entries = self.registry.entries
        fork.ancestors = tuple(map(weakref.ref, self.meters()))
        fork.speculative = self.speculative or speculative
        fork.seed_offset = offset_for_fork(self)
        fork.labels = self.labels
        fork.copier = self.copier
        fork.wrappers = self.wrappers
        fork.exempt = self.exempt
        fork.overruled = self.overruled
        return fork
