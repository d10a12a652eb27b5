"""A store's folder: the repository of snapshots, and each process's working copies."""

from __future__ import annotations

import atexit
import errno
import fcntl
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from espy import StorageError
from espy.storage import check_format
from espy.workspace._errors import WorkspaceError
from espy.workspace._git import Import, Repository

VERSION = 1
_HEADER = "espy.json"


def default_store() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "espy" / "workspaces"


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Have the folder to oneself. The lock ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def remove_folder(folder: Path) -> None:
    """A command may leave folders that are closed to their owner, or nested too deep for Python."""
    for program in (["rm", "-rf"], ["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
        if os.path.lexists(folder):
            subprocess.run([*program, folder], stderr=subprocess.DEVNULL, env={"PATH": os.defpath})


class Store:
    """One process's use of a store. Opening it makes it if need be, and removes what dead processes left.

    Attributes:
        work: This process's own folder. It holds a lock on that for as long as it lives.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.repository = Repository(path / "snapshots.git")
        self._process = os.getpid()
        self._held = ExitStack()
        with self.explaining_os_errors():
            path.mkdir(0o700, parents=True, exist_ok=True)
            with locked(path):
                self._create_or_check()
                self._remove_leftovers()
                self.work = Path(tempfile.mkdtemp(prefix="espy-work-", dir=path))
                self._held.enter_context(locked(self.work))
        atexit.register(self.close)

    def _create_or_check(self) -> None:
        header = self.repository.path / _HEADER
        if not self.repository.path.exists():
            draft = Repository(Path(tempfile.mkdtemp(prefix="espy-work-", dir=self.path)))
            draft.run("init", "--quiet", "--bare", "--template=", "--object-format=sha1")
            (draft.path / _HEADER).write_text(json.dumps({"format": "espy-workspaces", "version": VERSION}))
            draft.path.rename(self.repository.path)
        try:
            found = json.loads(header.read_bytes())
        except (FileNotFoundError, ValueError):
            raise StorageError(f"{self.repository.path} is not espy's. Give another store=.") from None
        check_format(found, "workspaces", VERSION, str(self.path), path=str(self.path))

    def _remove_leftovers(self) -> None:
        for folder in self.path.glob("espy-work-*"):
            with suppress(BlockingIOError, FileNotFoundError), locked(folder, wait=False):
                remove_folder(folder)
        if not any(self.path.glob("espy-work-*")):  # Otherwise an import may still be writing its pack.
            for pattern in ("objects/pack/tmp_pack_*", "fast_import_crash_*"):
                for file in self.repository.path.glob(pattern):
                    file.unlink(missing_ok=True)

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child must leave its parent's copies alone.
            remove_folder(self.work)
            self._held.close()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self.work))
        try:
            yield folder
        finally:
            remove_folder(folder)

    @contextmanager
    def importing(self) -> Iterator[Import]:
        with self.explaining_os_errors(), tempfile.TemporaryFile(dir=self.work) as spool:
            yield Import(self.repository, spool)

    @contextmanager
    def explaining_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self.repository.full_disk() from None
            path = os.fsdecode(error.filename or self.path)
            raise WorkspaceError(f"The workspace cannot use {path!r:.200}: {error.strerror}.") from error
