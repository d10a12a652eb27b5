"""A seed of its own for each fork, so that a seeded vote's samples differ, in the same way on each run."""

from __future__ import annotations

import weakref
import zlib
from contextvars import ContextVar
from typing import NamedTuple

import attrs

from espy._engine.context import Host, Meter, Run, current
from espy._values.request import Model, Request


class _Row(NamedTuple):
    """How many forks of one agent, known by its meter, have been made in a row."""

    parent: weakref.ref[Meter]
    count_so_far: int


# For forks made outside any action. Each task counts for itself, so a server's requests keep their seed.
_ROW: ContextVar[_Row | None] = ContextVar("espy.row", default=None)


def offset_for_fork(parent: Host) -> int:
    """What a new fork adds to each seed. The first fork of an agent that is no fork adds nothing."""
    run = current()
    # A sub-agent that each sample calls must differ between the samples too.
    around = run.host.seed_offset if run else 0
    number = _next_number(parent, run)
    if not (number or parent.seed_offset or around):
        return 0
    return zlib.crc32(b"%d %d %d %d" % (around, parent.seed_offset, len(parent.ancestors), number))


def _next_number(parent: Host, run: Run | None) -> int:
    if run is not None and run.action is not None:
        made = run.action.forks_made
        number = made.get(parent, 0)
        made[parent] = number + 1
        return number
    row = _ROW.get()
    number = row.count_so_far if row is not None and row.parent() is parent.meter else 0
    _ROW.set(_Row(weakref.ref(parent.meter), number + 1))
    return number


def seeded(request: Request, model: Model, offset: int) -> Request:
    """The request with its fork's own seed, if it has a seed at all."""
    seed = request.params.get("seed", (getattr(model, "params", None) or {}).get("seed"))
    # Some servers take a negative seed to mean a random one.
    if not isinstance(seed, int) or seed < 0:
        return request
    return attrs.evolve(request, params={**request.params, "seed": (seed + offset) % 2**31})
