"""Running one program to its end or to a limit, and leaving none of its processes behind."""

from __future__ import annotations

import os
import selectors
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from espy.workspace._errors import MAX_BYTES, MAX_FILES

MAX_OUTPUT_BYTES = 8 * 2**20
TIMED_OUT = 124  # The status that the `timeout` program gives.
KILLED = 137
_SPARE_BYTES = 256 * 2**20
_POLL = 0.05
_GRACE = 1.0  # Seconds between asking the processes to end and killing them.
# The guard reads a pipe that closes when espy's process dies, however it dies. It then ends the whole group.
_GUARDED = """
exec 3<&0
(read _ <&3; trap '' TERM; kill -s TERM 0; sleep 1; kill -s KILL 0) >/dev/null 2>&1 &
guard=$!
"$@" </dev/null 3<&-
status=$?
exec 2>/dev/null
kill -s KILL $guard
wait $guard
exit $status
"""


class Outcome(NamedTuple):
    """How a program ended.

    Attributes:
        stopped: Why it was stopped, if it was.
        is_discarded: Whether its changes must not be kept, since it was cancelled or wrote too much.
    """

    status: int
    output: bytes
    stopped: str = ""
    is_discarded: bool = False


class _DiskWatch:
    """Tells when a command has written too much in `folder`. It looks for at most a tenth of the time."""

    def __init__(self, folder: Path, present: int) -> None:
        self._folder = folder
        self._most_bytes = MAX_BYTES + present
        self._least_free = min(_SPARE_BYTES, shutil.disk_usage(folder).free // 2)
        self._next_look = time.monotonic() + _POLL

    def problem(self) -> str:
        if shutil.disk_usage(self._folder).free < self._least_free:
            return "the disk is nearly full"
        began = time.monotonic()
        if began < self._next_look:
            return ""
        size = 0
        count = 0
        folders = [os.fspath(self._folder)]
        while folders and count <= 2 * MAX_FILES:
            with suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    count += 1
                    with suppress(OSError):
                        size += entry.stat(follow_symlinks=False).st_size
                        folders += [entry.path] * entry.is_dir(follow_symlinks=False)
        self._next_look = began + max(_POLL, 10 * (time.monotonic() - began))
        if count > 2 * MAX_FILES:
            return f"it made more than {MAX_FILES:,} files"
        return f"it wrote more than {MAX_BYTES >> 30} GiB" if size > self._most_bytes else ""


def run(
    program: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    timeout: float,
    cancelled: threading.Event,
    watched: Path,
    present: int = 0,
) -> Outcome:
    """Run it with no input. Its output and its errors come as one text.

    Args:
        watched: The folder that it may not fill.
        present: How many bytes that folder holds to begin with.
    """
    deadline = time.monotonic() + timeout
    disk = _DiskWatch(watched, present)
    output = bytearray()
    process = subprocess.Popen(
        ["/bin/sh", "-c", _GUARDED, "sh", *program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env=env,
        start_new_session=True,
    )
    with process, selectors.DefaultSelector() as selector:
        assert process.stdout is not None
        pipe = process.stdout.fileno()
        selector.register(pipe, selectors.EVENT_READ)

        def read_some() -> bool:
            """Returns false once every process has closed the pipe."""
            if not selector.select(_POLL):
                return True
            data = os.read(pipe, 2**16)
            output.extend(data[: MAX_OUTPUT_BYTES + 1 - len(output)])
            return bool(data)

        def reason_to_stop() -> Outcome | None:
            if time.monotonic() > deadline:
                return Outcome(TIMED_OUT, b"", f"it had not ended after {timeout:g} s")
            if len(output) > MAX_OUTPUT_BYTES:
                return Outcome(KILLED, b"", f"its output passed the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
            problem = "it was cancelled" if cancelled.is_set() else disk.problem()
            return Outcome(KILLED, b"", problem, is_discarded=True) if problem else None

        stopped = None
        try:
            while stopped is None and read_some() and process.poll() is None:
                stopped = reason_to_stop()
            if stopped is None:
                process.wait()
        finally:
            _signal_group(process.pid, signal.SIGTERM)
            patience = time.monotonic() + _GRACE
            while read_some() and time.monotonic() < patience:
                pass
            _signal_group(process.pid, signal.SIGKILL)
    status = process.returncode if process.returncode >= 0 else 128 - process.returncode
    return (stopped or Outcome(status, b""))._replace(output=bytes(output[:MAX_OUTPUT_BYTES]))


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
