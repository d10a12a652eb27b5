"""Where an evaluation keeps its items and each flow's results, which hold no score."""

from __future__ import annotations

import json
import re
import shutil
import statistics
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from espy import Agent, PartialStream, StorageError, Stream
from espy.batch.item import Action
from espy.batch.items import MAX_ITEM_BYTES, Items, Source
from espy.batch.rows import encode
from espy.evals.fingerprint import SOURCE, changes, digest
from espy.evals.grading import Case
from espy.storage import RecordLog, check_format, read_records, write_atomically

VERSION = 1


@contextmanager
def checked_items(
    source: Source, folder: Path, encoding: str | None, checks: list[Callable[[Any], object]]
) -> Iterator[Items]:
    """The items, once each has passed every check. A check's `ValueError` ends a sentence about the item."""
    is_file = isinstance(source, str | Path)
    items = Items(Path(str(source)).expanduser() if is_file else source, folder, encoding, MAX_ITEM_BYTES)
    try:
        if not items.count:
            raise ValueError(f"{source if is_file else 'The input'} has no items.")
        for index, item in items.select(lambda _: True):
            for check in checks:
                try:
                    check(item)
                except ValueError as error:
                    raise ValueError(f"Item {index}{f' of {source}' if is_file else ''} {error}") from None
        yield items
    finally:
        items.close()


def copy_items(items: Items, path: Path) -> None:
    """Write the items as JSON Lines."""
    draft = path.with_suffix(".tmp")
    with draft.open("wb") as file:
        file.writelines(encode(item) for _, item in items.select(lambda _: True))
    draft.replace(path)


def read_lines(path: Path) -> Iterator[Any]:
    """Each value of a JSON Lines file that has already been checked."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if not line.isspace())


def read_state(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """The versioned JSON object in `path`, or `None` if there is no such file."""
    if not path.exists():
        return None
    try:
        state: dict[str, Any] = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise StorageError(f"{path} is damaged. It was left unchanged; mend or move it.", path=path) from None
    check_format(state, kind, version, str(path), path=str(path))
    return state


class FlowResults:
    """One flow's folder. It has a batch's output for each repeat, the seconds that items took, and
    `flow.json`, which says what the results came from.
    """

    def __init__(self, items: Path, name: str) -> None:
        self.name = name
        self._items = items
        # The digest keeps apart names that differ only in case, or in characters that no file name takes.
        self._folder = items.parent / f"{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:40]}-{digest(name)[:6]}"
        state = read_state(self._folder / "flow.json", "eval", VERSION) or {}
        self._parts: dict[str, str] = state.get("parts", {})
        self._moving: list[str] = state.get("moving", [])
        self.finished: list[int] = state.get("finished", [])

    def path(self, repeat: int) -> Path:
        return self._folder / f"{repeat}.jsonl"

    def changed(self, parts: Mapping[str, str]) -> list[str]:
        """The parts in which the flow differs from the one that the stored results came from."""
        return [label for label in changes(self._parts, parts) if label not in self._moving]

    @property
    def has_rows(self) -> bool:
        return any(path.stat().st_size for path in self._folder.glob("[0-9]*.jsonl"))

    def clear(self) -> None:
        """Delete the results."""
        if self._folder.exists():
            # Move them away in one step, so that a kill cannot leave some behind.
            bin_ = self._folder.with_name(".deleted")
            shutil.rmtree(bin_, ignore_errors=True)
            shutil.rmtree(self._folder.replace(bin_))
        self._moving = []
        self.finished = []

    def begin(self, parts: Mapping[str, str]) -> None:
        self._folder.mkdir(exist_ok=True)
        self._parts = dict(parts)
        self.save()

    def end(self, parts: Mapping[str, str]) -> None:
        """Note the parts that the run itself has changed. They are state, such as a counter, not settings."""
        # Source is read from its file, which may have been edited while the old code ran.
        edited = {label for label in parts.keys() & self._parts.keys() if label.startswith(SOURCE)}
        self._moving = sorted({*self._moving, *changes(self._parts, parts)} - edited)
        self.save()

    def save(self) -> None:
        state = {"name": self.name, "finished": self.finished, "parts": self._parts, "moving": self._moving}
        text = json.dumps({"format": "espy-eval", "version": VERSION, **state}, indent=1)
        write_atomically(self._folder / "flow.json", text.encode() + b"\n")

    @contextmanager
    def timed(self, flow: Action, repeat: int) -> Iterator[Action]:
        """`flow`, as an action that writes down how long each item that succeeds has taken."""
        with ExitStack() as stack:
            log = stack.enter_context(RecordLog(self._times(repeat), "eval-seconds", VERSION))

            async def action(agent: Agent, item: Any) -> Any:
                began = time.perf_counter()
                result = await agent.do_action(flow, item)
                if isinstance(result, Stream | PartialStream):
                    result = await _read(result)
                log.append({"seconds": round(time.perf_counter() - began, 4)})
                return result

            yield action

    def _times(self, repeat: int) -> Path:
        return self._folder / f"seconds-{repeat}.jsonl"

    def latency(self, repeats: int) -> tuple[float, float] | tuple[None, None]:
        """The median and the 95th percentile of the seconds that an item took, if any was timed here."""
        seconds = array("f")
        for path in filter(Path.exists, map(self._times, range(repeats))):
            seconds.extend(record["seconds"] for record in read_records(path, "eval-seconds", VERSION))
        if not seconds:
            return None, None
        sample = sorted(seconds[:: 1 + len(seconds) // 20_000])
        return round(statistics.median(sample), 4), round(sample[int(0.95 * len(sample))], 4)

    def cases(self, repeat: int) -> Iterator[Case]:
        """Each item with its row. A finished batch has put its rows in the items' order."""
        for item, row in zip(read_lines(self._items), read_lines(self.path(repeat)), strict=True):
            yield Case(row["index"], item, row)


async def _read(stream: Stream | PartialStream[Any]) -> Any:
    async with stream:
        async for _ in stream:
            pass
    return stream.text if isinstance(stream, Stream) else stream.value
