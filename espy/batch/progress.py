"""A job's progress on stderr: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import time
from datetime import timedelta
from typing import Any

import anyio

from espy.batch.job import Job

LOG_EVERY = 10.0
FAILURES_SHOWN = 5


def say(text: str) -> None:
    """One line on stderr. An error's text may come from a model, so it cannot steer the terminal."""
    print("espy:", "".join(c if c.isprintable() else " " for c in text), file=sys.stderr, flush=True)


class Progress:
    """Shows how far `job` is, unless `shown` is false."""

    def __init__(self, job: Job, shown: bool) -> None:
        self._job = job
        self._shown = shown
        self._failures = 0
        self._began = time.monotonic()
        self._before = self._done
        if shown and not job.items.count:
            say("the input has no items")
        if shown and self._before:
            say(f"{job.output} already has {self._before:,} of {job.items.count:,} rows")

    @property
    def _done(self) -> int:
        return self._job.rows.succeeded + self._job.rows.failed

    def status(self) -> str:
        """The count, rate, cost and failures, and the time left."""
        job = self._job
        usage = self._job.usage
        rate = (self._done - self._before) / max(time.monotonic() - self._began, 1e-3)
        cost = f"{usage.total_tokens:,} tokens" if usage.cost is None else f"${usage.cost:,.4f}"
        text = f"{self._done:,}/{job.items.count:,} items, {rate:,.1f}/s, {cost}, {job.rows.failed:,} failed"
        left = job.items.count - self._done
        return f"{text}, {timedelta(seconds=round(left / rate))} left" if rate and left else text

    def failed(self, index: int, error: str) -> None:
        """Show the first failures as they come, since the rest are often the same."""
        self._failures += 1
        if self._shown and self._failures <= FAILURES_SHOWN:
            say(f"item {index} failed: {error[:400]}")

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
            task = bar.add_task("", total=self._job.items.count)
            while True:
                bar.update(task, completed=self._done, description=self.status(), refresh=True)
                await anyio.sleep(0.25)
