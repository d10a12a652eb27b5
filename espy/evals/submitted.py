"""Running an evaluation's flows elsewhere, as on Temporal: a batch for each flow and repeat."""

from __future__ import annotations

import json
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any

import attrs

from espy import Budget
from espy._engine import wrappers
from espy._replay import keys
from espy._replay.cache import Cache, section
from espy._replay.cache_file import CacheFile
from espy._values.usage import Tally
from espy.batch.item import EVALUATION, Action, ItemJournal, Outcome, Runner
from espy.batch.progress import say
from espy.batch.rows import encode
from espy.evals import version_1
from espy.evals.items import CheckedItems, Item
from espy.evals.replay import Record
from espy.evals.replies import Replies
from espy.evals.running import FlowRun, Turn
from espy.storage import cache_folder

Submit = Callable[..., Awaitable[object]]
_RUN = "espy-run"  # The one key of a result that is a whole run's record.
_TRANSCRIPT = ("steps", "last_step", "conversation", "messages", "notes")


class Submissions:
    """The batches of one evaluation. Their folder lasts until it has ended, to resume it after a kill."""

    def __init__(self, folder: Path, items: CheckedItems, stack: ExitStack) -> None:
        self._top = folder / "submitted"
        self._folder = self._top / keys.digest(items.fingerprint, items.count)[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._items = self._folder / "items.jsonl"
        with self._items.open("wb") as file:
            file.writelines(encode(item.value) for item in items)
        self._ids = items.ids.in_order
        self._stack = stack
        self._outputs: dict[Turn, IO[bytes]] = {}

    async def forget_rows(self, replies: Replies, account: str) -> None:
        """The workers' code may have changed since a stopped run, so keep only what its rows cost."""
        for output in self._top.glob("*/output-*.jsonl"):
            with output.open("rb") as file:
                spent = sum(
                    (Tally.from_dict(json.loads(line)) for line in file if line[-1:] == b"\n"), Tally()
                )
            await replies.add_spent(account, spent.charged)
            output.write_bytes(b"")

    async def run(self, submit: Submit, flow: Action, turn: Turn, options: dict[str, Any]) -> None:
        if options["progress"]:
            say(f"running {turn.flow}{f', repeat {turn.repeat + 1}' if turn.repeat else ''}")
        output = self._folder / f"output-{keys.digest(turn.flow, turn.repeat, turn.reruns)[:16]}.jsonl"
        token = EVALUATION.set(lambda index: {"turn": turn._asdict(), "item": self._ids[index]})
        try:
            await submit(flow, self._items, output, retry_failed=False, **options)
        finally:
            EVALUATION.reset(token)
        self._outputs[turn] = self._stack.enter_context(output.open("rb"))

    def next_runs(self) -> list[Record]:
        """The runs of the next item. A finished batch has put its rows in the items' order."""
        runs = []
        for turn, file in self._outputs.items():
            row = json.loads(file.readline())
            result = row.get("result")
            is_run = isinstance(result, dict) and result.keys() == {_RUN}
            record = result[_RUN] if is_run else version_1.record_of(row)
            runs.append({**record, "flow": turn.flow, "repeat": turn.repeat})
        return runs

    def remove(self) -> None:
        shutil.rmtree(self._top)


async def run_submitted(
    runner: Runner,
    value: Any,
    journal: ItemJournal,
    budget: Budget | None,
    settings: dict[str, Any],
    listeners: Sequence[Any],
    longest: int,
) -> Outcome:
    """On a worker, run one item of an evaluation. Its result is the run's record, in at most `longest` bytes.

    The replies are kept in the worker's cache, or if it has none, in the user's cache folder.
    """
    turn = Turn(**settings["turn"])
    item = Item(0, "", value, settings["item"])
    with ExitStack() as stack:
        cache = wrappers.find(Cache)
        file = cache.file if cache else stack.enter_context(closing(CacheFile(_own_cache(turn.folder))))
        stack.enter_context(section(item.id))  # The cache must not take copies of an item for one.
        ran = await FlowRun(runner, Replies(file), item, turn, budget, None, journal, listeners).run()
    if ran.outcome.stop is not None:
        return ran.outcome
    result = encode({_RUN: ran.record})
    if len(result) > longest:
        result = encode({_RUN: {name: ran.record[name] for name in ran.record if name not in _TRANSCRIPT}})
    return attrs.evolve(ran.outcome, result=result, error=None)


def _own_cache(folder_id: str) -> str:
    folder = cache_folder() / "evaluations"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return str(folder / f"{keys.digest(folder_id)}.db")
