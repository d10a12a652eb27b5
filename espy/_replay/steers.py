"""Replaying each steer at the step at which it was heard."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from espy._engine.wrappers import StepResult
from espy._replay.records import JournalRecords
from espy._values.usage import Tally


async def replay_or_record(
    records: JournalRecords, key: str, look: Callable[[], Awaitable[StepResult]]
) -> StepResult:
    """The steers to hear at the point `key`. `look` gives those that wait now.

    Where an earlier run went on with no steer, a new one must wait. It would change a recorded request.
    """
    entry = records.get("value", key)
    if entry is not None:
        return StepResult(entry.value, Tally())
    if key in records.unsteered:
        return StepResult([], Tally())
    result = await look()
    if records.live and result.value:
        records.write("value", key, value=result.value)
    elif records.live:
        records.note_unsteered(key)
    return result
