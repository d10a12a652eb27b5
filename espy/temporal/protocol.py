"""What the submitter and the workers exchange.

Each item is one short workflow with one activity, so no history or count of pending activities grows with
the job. The activity's argument is a task, and its result a report. Both are two lines of JSON: a versioned
object, and the item or the result. They go as bytes, since the SDK's JSON sorts keys and escapes text.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Sequence
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from espy.batch.item import Entry

VERSION = 1
ACTIVITY = "espy-item"
HEARTBEAT_TIMEOUT = timedelta(seconds=10)
MAX_ATTEMPTS = 10  # An item that kills every worker that takes it must end some time.

# Temporal refuses a payload over 2 MiB. A task is an item and a journal, and a report a result or a journal.
MAX_VALUE_BYTES = 2**20
MAX_JOURNAL_BYTES = 900 * 2**10


def queue_for(name: str) -> str:
    """The task queue of the action called `name`, unless another is given."""
    return f"espy-{name}"


def to_message(head: Entry, value: bytes = b"") -> bytes:
    return json.dumps({"version": VERSION, **head}).encode() + b"\n" + value


def from_message(message: bytes) -> tuple[Entry, bytes]:
    head, _, value = message.partition(b"\n")
    return json.loads(head), value


def pack(entries: Sequence[Entry]) -> str | None:
    """A journal as compressed text, or `None` if that is too long to send."""
    packed = base64.b64encode(zlib.compress(json.dumps(entries).encode(), 1)).decode() if entries else ""
    return packed if len(packed) <= MAX_JOURNAL_BYTES else None


def unpack(packed: str) -> list[Entry]:
    return list(json.loads(zlib.decompress(base64.b64decode(packed)))) if packed else []


@workflow.defn(name="espy-item", sandboxed=False)
class ItemWorkflow:
    """Runs the item's activity, again on another worker if one goes silent."""

    @workflow.run
    async def run(self, task: bytes) -> bytes:
        report: bytes = await workflow.execute_activity(
            ACTIVITY,
            task,
            start_to_close_timeout=timedelta(days=30),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(backoff_coefficient=1, maximum_attempts=MAX_ATTEMPTS),
        )
        return report
