"""Starts and stops one child process for each chat model. All tasks, event loops and threads share it."""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from typing import IO, cast

import anyio

from espy._concurrency import in_forked_child
from espy.errors import needs_extra
from espy.providers.local import settings
from espy.providers.local.source import load_error

REPORT = "espy-report "
_children: dict[str, _Child] = {}
_lock = threading.Lock()


def check_installed() -> None:
    """Raise `MissingExtraError` if a chat model could not run here."""
    with needs_extra("local", "A local model"):
        for module in ("xllamacpp", "gguf", "huggingface_hub"):
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)


async def serve(name: str) -> tuple[str, str]:
    """The base URL and key of a server for this model, which is downloaded and started if need be.

    Cancelling ends the wait only: the model goes on loading for the next caller.

    Raises:
        ProviderError: The model could not be found, downloaded or loaded. The next call tries again.
        MissingExtraError: The `local` extra is not installed.
    """
    with _lock:
        child = _children.get(name)
        if child is None or child.is_gone():
            if child:
                child.stop()
            child = _children[name] = _Child(name)
    while child.report is None:
        await anyio.sleep(0.05)  # An event would not do, because the callers may be on different event loops.
    if "error" in child.report:
        raise load_error(name, child.report["error"])
    return child.report["url"], child.report["key"]


class _Child:
    """A running `espy.providers.local.child`.

    Attributes:
        report: `None` while it starts. Then its `url` and `key`, or its `error`.
        lifeline: Its stdin. The child exits when this closes.
    """

    def __init__(self, name: str) -> None:
        check_installed()
        sizes = (settings.context(), settings.slots(), settings.threads())
        self.report: dict[str, str] | None = None
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "espy.providers.local.child", name, *map(str, sizes)],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                # A Ctrl-C at the terminal is the parent's to handle.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except (OSError, ValueError) as error:
            raise load_error(name, f"Its process did not start: {error}") from error
        self.lifeline = cast(IO[bytes], self.process.stdin)
        self.listener = threading.Thread(target=self._listen, name="espy-local", daemon=True)
        self.listener.start()

    def is_gone(self) -> bool:
        return self.process.poll() is not None or "error" in (self.report or ())

    def stop(self) -> None:
        self.lifeline.close()
        self.process.kill()
        self.process.wait()
        self.listener.join()

    def _listen(self) -> None:
        """Read the child's output to its end, so that it never blocks on a full pipe."""
        log: list[str] = []  # Only the first lines are kept, because they give the cause of a failure.
        failure = None
        with cast(IO[bytes], self.process.stdout) as output:
            for raw in output:
                line = raw.decode(errors="replace").strip()
                if not line.startswith(REPORT):
                    if line and len(log) < 4:
                        log.append(line[:300])
                    continue
                report = json.loads(line.removeprefix(REPORT))
                if "error" in report:
                    failure = report["error"]
                else:
                    self.report = report
        failure = failure or f"Its process ended with status {self.process.wait()}."
        self.report = {"error": "\n".join([failure, *log])}


@atexit.register
def _stop_all() -> None:
    while _children:
        _children.popitem()[1].stop()


def _disown_all() -> None:
    """Close a forked process's copies of the pipes. They would keep the children alive without a parent."""
    global _lock
    _lock = threading.Lock()
    while _children:
        child = _children.popitem()[1]
        child.lifeline.close()
        child.process.returncode = 0  # This stops Popen from waiting for it, or warning that it still runs.


in_forked_child(_disown_all)
