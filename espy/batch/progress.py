"""A job's progress on stderr: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import anyio

from espy import Usage

LOG_EVERY = 10.0
FAILURES_SHOWN = 5


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def say(text: str) -> None:
    """One line on stderr. An error's text may come from a model, so it cannot steer the terminal."""
    print("espy:", printable(text), file=sys.stderr, flush=True)


class Counts(NamedTuple):
    done: int
    failed: int
    usage: Usage


class Progress:
    """Shows how many of `total` items are done, by what `count` gives, unless `shown` is false."""

    def __init__(self, total: int, count: Callable[[], Counts], shown: bool) -> None:
        self._total = total
        self._count = count
        self._shown = shown
        self._failures = 0
        self._began = time.monotonic()
        self._before = count().done

    def status(self) -> str:
        """The count, rate, cost and failures, and the time left."""
        done, failed, usage = self._count()
        rate = (done - self._before) / max(time.monotonic() - self._began, 1e-3)
        cost = f"{usage.total_tokens:,} tokens" if usage.cost is None else f"${usage.cost:,.4f}"
        text = f"{done:,}/{self._total:,} items, {rate:,.1f}/s, {cost}, {failed:,} failed"
        left = self._total - done
        return f"{text}, {timedelta(seconds=round(left / rate))} left" if rate and left else text

    def failed(self, what: str, error: str) -> None:
        """Show the first failures as they come, since the rest are often the same."""
        self._failures += 1
        if self._shown and self._failures <= FAILURES_SHOWN:
            say(f"{what}: {error[:400]}")

    async def show(self) -> None:
        """Run until cancelled, and then show the last status."""
        if not self._shown:
            return
        try:
            await (self._draw() if sys.stderr.isatty() else self._log())
        finally:
            say(self.status())

    async def _log(self) -> None:
        while True:
            await anyio.sleep(LOG_EVERY)
            say(self.status())

    async def _draw(self) -> None:
        from rich import console, progress

        options: Any = {"auto_refresh": False, "transient": True, "redirect_stdout": sys.stdout.isatty()}
        columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
        with progress.Progress(*columns, console=console.Console(stderr=True), **options) as bar:
            task = bar.add_task("", total=self._total)
            while True:
                bar.update(task, completed=self._count().done, description=self.status(), refresh=True)
                await anyio.sleep(0.25)
