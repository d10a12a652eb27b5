"""The private half of an `Agent`."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs

from espy._concurrency import LOCK
from espy._engine.approval import Snapshot
from espy._engine.conversation import Conversation
from espy._engine.registry import Registry
from espy._engine.run import Meter, current, current_action
from espy._engine.state import NO_STATE
from espy._engine.turn_lock import TurnLock
from espy._engine.wrappers import Block, Wrapper, blocks_for_new_agent
from espy._private_data import Copier
from espy._values.messages import Message


class Core:
    """An agent's conversation, listeners and usage, and the lock at which its actions take turns.

    Attributes:
        ancestors: The meters of the agents that this one was forked from, which its usage adds to.
        speculative: Whether this is a fork that may be thrown away.
        sample: A number that tells this fork from the others, and is the same each time the program runs.
            It is 0 for an agent that is no fork, and for that agent's first fork.
        labels: What each kind of wrapper noted about this fork when it was made.
        exempt: The ids of the actions whose choices it ignores, since it is a sub-agent inside them.
        overruled: The ids of the actions whose chosen model it ignores, since it was given one inside them.
        wrappers: The wrappers that are attached to this agent, whichever task uses it.
        blocks: The `with` blocks of wrappers that it was made in.
        copier: What made its `data`, if it serves one caller among many.
        inbox: The steers that were sent to it. A fork starts with none.
        starting_state: The state that its agent was made with.
        supplied_keys: The keys that earlier programs' starting states have given this conversation.
        has_side_effect: Whether a tool that isn't repeatable has begun inside one of its actions.
    """

    ancestors: tuple[weakref.ref[Meter], ...] = ()
    speculative = False
    sample = 0
    labels: Mapping[type, Any] = {}
    exempt: tuple[str, ...] = ()
    overruled: tuple[str, ...] = ()
    wrappers: tuple[Wrapper, ...] = ()
    copier: Copier | None = None
    inbox: tuple[Message, ...] = ()
    starting_state = NO_STATE
    supplied_keys: frozenset[str] = frozenset()
    has_side_effect = False

    def __init__(self, conversation: Conversation, parents_blocks: tuple[Block, ...] = ()) -> None:
        self.conversation = conversation
        self.registry = Registry()
        self.meter = Meter()
        self.lock = TurnLock()
        self.blocks = blocks_for_new_agent(parents_blocks)

    def fork(self, *, speculative: bool) -> Core:
        fork = Core(self.conversation.fork(), self.blocks)
        fork.registry.entries = self.registry.entries
        fork.ancestors = tuple(map(weakref.ref, self.meters()))
        fork.speculative = self.speculative or speculative
        fork.sample = _next_sample(self)
        fork.labels = self.labels
        fork.exempt = self.exempt
        fork.overruled = self.overruled
        fork.wrappers = self.wrappers
        fork.copier = self.copier
        fork.starting_state = self.starting_state
        fork.supplied_keys = self.supplied_keys
        return fork

    def add_steer(self, steer: Message) -> None:
        with LOCK:
            self.inbox += (steer,)

    def unheard(self, heard: tuple[Message, ...]) -> list[Message]:
        """The steers in its inbox that are not among these very objects."""
        return [steer for steer in self.inbox if all(steer is not each for each in heard)]

    def go_on_from(self, stored: Snapshot, supplied_keys: Iterable[str]) -> None:
        """Take a stored conversation. Of its own state, it keeps only the keys that are new to that one.

        A key that the conversation was given before, and has since removed, does not come back.
        """
        own = self.conversation.state.freeze()
        supplied = frozenset(supplied_keys)
        new = {key: text for key, text in own.items() if key not in supplied and key not in stored.state}
        self.conversation.restore(attrs.evolve(stored, state={**stored.state, **new}))
        self.supplied_keys = supplied.union(own)

    def adopt(self, fork: Core) -> None:
        self.conversation.adopt(fork.conversation)
        if fork.inbox and fork is not self:
            with LOCK:
                self.inbox += tuple(fork.unheard(fork.conversation.heard))
                fork.inbox = ()

    def drop_heard_steers(self) -> None:
        """Call this once no rollback can take them out of the conversation."""
        conversation = self.conversation
        with LOCK:
            own = set(map(id, self.inbox))
            self.inbox = tuple(self.unheard(conversation.heard))
            conversation.heard = tuple(each for each in conversation.heard if id(each) not in own)

    def is_fork_of(self, other: Core) -> bool:
        return any(ancestor() is other.meter for ancestor in self.ancestors)

    def meters(self) -> list[Meter]:
        """Its own meter, and those of its ancestors that still exist."""
        ancestors = [ancestor() for ancestor in self.ancestors]
        return [self.meter, *filter(None, ancestors)]


class _ForksInARow(NamedTuple):
    """How many forks of one agent, known by its meter, a task has made in a row outside any action."""

    parent: weakref.ref[Meter]
    total: int


# Each task counts for itself, so that the requests to a server do not change each other's numbers.
_FORKS_IN_A_ROW: ContextVar[_ForksInARow | None] = ContextVar("espy.forks_in_a_row", default=None)


def _next_sample(parent: Core) -> int:
    run = current()
    around = run.core.sample if run else 0  # A sub-agent that each sample calls must differ between them too.
    number = _count_fork(parent)
    if not (number or parent.sample or around):
        return 0
    return zlib.crc32(b"%d %d %d %d" % (around, parent.sample, len(parent.ancestors), number))


def _count_fork(parent: Core) -> int:
    """Count one more fork of `parent`, and return how many came before it."""
    action = current_action()
    if action is not None:
        earlier = action.forks_made.get(parent, 0)
        action.forks_made[parent] = earlier + 1
        return earlier
    row = _FORKS_IN_A_ROW.get()
    earlier = row.total if row is not None and row.parent() is parent.meter else 0
    _FORKS_IN_A_ROW.set(_ForksInARow(weakref.ref(parent.meter), earlier + 1))
    return earlier
