"""A bare git repository, through the `git` program. All of it blocks, and any thread may use it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from espy.workspace._errors import MissingSnapshotError, WorkspaceError
from espy.workspace._tree import Entry, git_mode

# No setting of the user's may change a file's bytes, or which files there are.
_ISOLATED = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "LC_ALL": "C",
}
_SETTINGS = {"core.protectNTFS": "false", "core.ignoreCase": "false", "core.compression": "1"}


_FEW_BLOBS = 20
_MOST_RECENT = 256
_LARGEST_RECENT = 2**17


def find_git() -> str:
    program = shutil.which("git")
    if program is None:
        raise WorkspaceError("A workspace needs the git program, which is not on PATH. Install git.")
    return program


def blob_id(data: bytes) -> str:
    digest = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._program = find_git()
        self.recent: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def remember(self, id: str, data: bytes) -> None:
        """Keep a small object in memory. It is likely to be read again soon, which would take a process."""
        if len(data) <= _LARGEST_RECENT:
            with self._lock:
                self.recent[id] = data
                if len(self.recent) > _MOST_RECENT:
                    del self.recent[next(iter(self.recent))]

    def command(self, arguments: tuple[str, ...]) -> list[str]:
        settings = [word for name, value in _SETTINGS.items() for word in ("-c", f"{name}={value}")]
        return [self._program, f"--git-dir={self.path}", *settings, *arguments]

    def run(
        self, *arguments: str, stdin: bytes | IO[bytes] = b"", cwd: Path | None = None, ok: int = 0
    ) -> bytes:
        """Git's output. `ok` is the highest exit status that is no failure."""
        done = subprocess.run(
            self.command(arguments),
            input=stdin if isinstance(stdin, bytes) else None,
            stdin=None if isinstance(stdin, bytes) else stdin,
            capture_output=True,
            env=_ISOLATED,
            cwd=cwd or self.path.parent,
            start_new_session=True,  # Ctrl-C must not stop it half way through a write.
        )
        if 0 <= done.returncode <= ok:
            return done.stdout
        said = " ".join(done.stderr.decode(errors="replace").split())[:300]
        if re.search("No space left|out of diskspace|quota exceeded", said, re.IGNORECASE):
            raise self.full_disk()
        raise WorkspaceError(f"git failed in the workspace store {self.path.parent}: {said}")

    def ask_users(self, folder: Path, *arguments: str) -> str:
        """What git says of the user's own repository round `folder`, or nothing if there is none."""
        # That setting names a program, which a repository from elsewhere must not get to run.
        command = [self._program, "-c", "core.fsmonitor=", "-C", str(folder), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=_ISOLATED)
        return "" if done.returncode else os.fsdecode(done.stdout)

    def full_disk(self) -> WorkspaceError:
        return WorkspaceError(
            f"The disk of the workspace store {self.path.parent} is full, so the files are as they were. "
            "Free some space, or give the Workspace another store=."
        )

    @contextmanager
    def reader(self) -> Iterator[ObjectReader]:
        reader = ObjectReader(self)
        try:
            yield reader
        finally:
            reader.close()


class ObjectReader:
    """Reads any number of objects through one process, which starts at the first."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, id: str) -> bytes:
        data = self._repository.recent.get(id)
        if data is None:
            data = self._ask_git(id)
            self._repository.remember(id, data)
        return data

    def _ask_git(self, id: str) -> bytes:
        if self._process is None:
            self._process = subprocess.Popen(
                self._repository.command(("cat-file", "--batch")),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_ISOLATED,
                cwd="/",
                start_new_session=True,
            )
        questions = self._process.stdin
        answers = self._process.stdout
        assert questions is not None and answers is not None
        header: list[bytes] = []
        if re.fullmatch("[0-9a-f]{40}", id):
            with suppress(BrokenPipeError):
                os.write(questions.fileno(), f"{id}\n".encode())
            header = answers.readline().split()
        data = answers.read(int(header[2]) + 1) if len(header) == 3 else b""
        if not data or len(data) <= int(header[2]):
            raise MissingSnapshotError(
                f"The snapshot or file {id!r:.60} is not in the store {self._repository.path.parent}. Use "
                "the store that this conversation was made with, or begin a new conversation. In Python, "
                'deleting the keys of agent.state that start with "espy.workspace" keeps its messages.'
            )
        return data[:-1]

    def close(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()


class Import:
    """Objects to add in one run of `git fast-import`.

    They wait in a file, and not in a pipe. If this process is killed, git still gets all of them or none.
    """

    def __init__(self, repository: Repository, spool: IO[bytes]) -> None:
        self._repository = repository
        self._spool = spool
        self._blobs = 0

    def add_blob(self, data: bytes) -> str:
        self._spool.write(b"blob\ndata %d\n" % len(data))
        self._spool.write(data)
        self._spool.write(b"\n")
        self._blobs += 1
        id = blob_id(data)
        self._repository.remember(id, data)
        return id

    def commit(self, parent: str | None, files: Mapping[str, Entry | None], message: bytes) -> str:
        """Store the blobs, and a commit that has these changes to its parent. Equal commits get one id."""
        lines = [
            b"commit refs/espy",
            b"mark :1",
            b"committer espy <> 0 +0000",
            b"data %d" % len(message),
            message,
        ]
        if parent is not None:
            lines.append(b"from %b" % parent.encode())
        lines += [b"D %b" % _quoted(path) for path, entry in files.items() if entry is None]
        for path, entry in files.items():
            if entry is not None:
                lines.append(b"M %o %b %b" % (git_mode(entry.mode), entry.blob.encode(), _quoted(path)))
        # The reset keeps the branch from being written, so that no two imports compete for it.
        self._spool.write(b"\n".join([*lines, b"", b"get-mark :1", b"reset refs/espy", b""]))
        id = self.finish()
        self._repository.remember(id, b"\n\n" + message)  # Only what follows a commit's header is ever read.
        return id

    def finish(self) -> str:
        """Store what has been added so far, and return what git says."""
        self._spool.flush()
        os.lseek(self._spool.fileno(), 0, os.SEEK_SET)
        # Git unpacks a small pack and then deletes it, so syncing that to the disk would be time lost.
        options = ("-c", "core.fsync=none") if self._blobs < _FEW_BLOBS else ()
        said = self._repository.run(*options, "fast-import", "--quiet", stdin=self._spool)
        self._spool.seek(0, os.SEEK_END)
        return said.decode().strip()


def _quoted(path: str) -> bytes:
    return b'"%b"' % re.sub(rb'[\\"\n]', lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
