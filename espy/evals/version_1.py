"""Reading a folder that espy 0.2 wrote. It has a batch's output for each flow and repeat, and no scores."""

from __future__ import annotations

import ast
import hashlib
import html
import json
import re
import tempfile
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from espy import StorageError
from espy.evals import results
from espy.evals.items import Item
from espy.evals.replay import Record
from espy.evals.scorers import CannotMatchError, Exact, Mark, Number
from espy.storage import check_format, read_records

_OUTAGE = re.compile(r"RateLimitError\b|ProviderError\b.*\bHTTP (?:408|409|429|5\d\d)\b")
_NO_SCORE = Mark(None, "espy 0.2 stored no score. To score these results, give their folder as a baseline.")


def is_version_1(folder: Path) -> bool:
    return (folder / "items.jsonl").is_file() and any(folder.glob("*/flow.json"))


def keep_page(folder: Path) -> None:
    """Move such a folder's page out of the way of a new one."""
    is_old = is_version_1(folder / "results") and not (folder / results.FILE_NAME).exists()
    if is_old and (folder / "report.html").exists() and not (folder / "results/report.html").exists():
        (folder / "report.html").rename(folder / "results/report.html")


def record_of(row: Record) -> Record:
    """A run's ending and its usage, from a batch's row."""
    if "error" not in row:
        return {"result": row["result"], "usage": row["usage"]}
    return {"outage" if _OUTAGE.match(row["error"]) else "error": row["error"], "usage": row["usage"]}


class _Batch:
    """One repeat of one flow. A batch that was stopped has only some rows, in no order."""

    def __init__(self, path: Path, flow: str, count: int, stack: ExitStack) -> None:
        self.flow = flow
        self.repeat = int(path.stem)
        self._file = stack.enter_context(path.open("rb"))
        self._starts = array("q", [-1]) * count
        start = 0
        for line in self._file:
            if line.endswith(b"\n") and line.strip():
                self._starts[json.loads(line)["index"]] = start
            start += len(line)
        # The times do not say which item took them, and only their spread is reported.
        times = path.with_name(f"seconds-{self.repeat}.jsonl")
        self._times = read_records(times, "eval-seconds", 1) if times.exists() else iter(())

    def run(self, place: int) -> Record | None:
        if self._starts[place] < 0:
            return None
        self._file.seek(self._starts[place])
        run = {"flow": self.flow, "repeat": self.repeat, **record_of(json.loads(self._file.readline()))}
        return {**run, **next(self._times, {})} if "result" in run else run


def convert(folder: Path) -> results.Results:
    """The results in `folder`, which is the one that holds `items.jsonl`, in today's form."""
    try:
        with ExitStack() as stack:
            return _convert(folder, stack)
    except (ValueError, LookupError, TypeError) as error:
        if isinstance(error, StorageError):
            raise
        raise StorageError(
            f"{folder} is damaged: {error!r:.200}. It was left unchanged.", path=folder
        ) from error


def _convert(folder: Path, stack: ExitStack) -> results.Results:
    items = stack.enter_context((folder / "items.jsonl").open("rb"))
    fingerprint = hashlib.file_digest(items, "sha256").hexdigest()[:16]
    items.seek(0)
    count = sum(1 for _ in items)
    batches = []
    for path in sorted(folder.glob("[!.]*/flow.json")):
        state = json.loads(path.read_bytes())
        check_format(state, "eval", 1, str(path), path=str(path))
        if state["parts"]["the items"] == fingerprint:  # Other flows ran on items that are no longer there.
            outputs = sorted(path.parent.glob("[0-9]*.jsonl"), key=lambda each: int(each.stem))
            batches += [_Batch(output, state["name"], count, stack) for output in outputs]
    name, scorer = _scorer_of(folder)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    header = {"flows": list(dict.fromkeys(each.flow for each in batches)), "baselines": [], "source": None}
    repeats = 1 + max(each.repeat for each in batches)
    results.write_header(
        file, {**header, "scorers": {name: name}, "repeats": repeats, "items": count, "total": count}
    )
    items.seek(0)
    for place, line in enumerate(items):
        item = Item(place, f"item {place}", json.loads(line), 0)
        runs = [run for batch in batches if (run := batch.run(place))]
        for run in runs:
            if "result" in run:
                mark = scorer(item.value, run)
                run["scores"] = {name: None if mark.score is None else float(mark.score)}
                run["reasons"] = {name: mark.reason}
        results.write_item(file, item, runs)
    file.flush()
    return results.Results(file, folder)


def _scorer_of(folder: Path) -> tuple[str, Callable[[Any, Record], Mark]]:
    """The scorer that the folder's page names. Only espy's own can score without the user's code."""
    page = next(filter(Path.exists, (folder / "report.html", folder.parent / "report.html")), None)
    found = page and re.search(r"scored by ([^<]*)</p>", page.read_text(encoding="utf-8"))
    name = html.unescape(found[1]) if found else "no scorer"
    kind, _, argument = name.removesuffix(")").partition("(")
    with suppress(ValueError, SyntaxError):
        if kind in ("exact", "number"):
            return name, _by_column((Exact if kind == "exact" else Number)(ast.literal_eval(argument)))
        if kind == "judge":
            return name, _by_stored_grades(folder, ast.literal_eval(argument))
    return name, lambda item, run: _NO_SCORE


def _by_column(scorer: Exact | Number) -> Callable[[Any, Record], Mark]:
    def mark(item: Any, run: Record) -> Mark:
        try:
            return scorer.mark(item, run["result"])
        except CannotMatchError as error:
            return Mark(0.0, str(error))
        except ValueError as error:
            return Mark(None, f"The item {error}")

    return mark


def _by_stored_grades(folder: Path, rubric: str) -> Callable[[Any, Record], Mark]:
    """A grade's key has the judge's model, so it is found where that was the agent's and had no params."""
    path = folder.parent / "grades.jsonl"
    records = read_records(path, "grades", 1) if path.exists() else iter(())
    grades = {record["key"]: record for record in records if "key" in record}
    jobs = (record for path in folder.glob("*/*.espy/job.jsonl") for record in read_records(path, "batch", 1))
    models = {job["agent"]["model"] for job in jobs if job.get("agent")}

    def mark(item: Any, run: Record) -> Mark:
        for model in models:
            text = json.dumps([rubric, [model, {}], item, run["result"]], sort_keys=True)
            grade = grades.get(hashlib.blake2b(text.encode(), digest_size=16).hexdigest())
            if grade:
                run["judge_usage"] = grade["usage"]
                return Mark(grade["passed"], grade["reason"])
        return _NO_SCORE

    return mark
