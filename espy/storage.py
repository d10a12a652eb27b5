"""Files that survive a crash: whole files replaced at once, and versioned logs of JSON lines."""

from __future__ import annotations

import json
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from espy.errors import StorageError

__all__ = ["RecordLog", "check_format", "locked", "read_records", "write_atomically"]

MAX_RECORD_BYTES = 512 * 2**20


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file with `data`, or leave it as it was."""
    if os.path.exists(path) and not os.path.isfile(path):  # /dev/stdout or a pipe must not be replaced.
        with open(path, "wb") as device:
            device.write(data)
        return
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".espy-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


@contextmanager
def locked(path: str | os.PathLike[str], kind: str) -> Iterator[None]:
    """Lock the file for the block, or raise `StorageError` if it is already locked.

    The lock is released even if the process is killed. `kind` is what the error's message calls the file.
    """
    import filelock

    folder, name = os.path.split(os.path.realpath(path))
    lock = filelock.FileLock(os.path.join(folder, f".{name}.espy-lock"), blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(
            f"The {kind} {os.fspath(path)} is in use by another process, or is already open in this one. "
            "Wait for that to end, or name another file.",
            path=path,
        ) from None
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    holder = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == holder:  # A forked child must not release its parent's lock.
            # Delete the lock file before releasing it. This is safe, because filelock never accepts a
            # lock on a file that has been deleted.
            with suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()


def check_format(header: object, kind: str, version: int, source: str, *, path: str | None = None) -> None:
    """Raise `StorageError` unless `header` says `{"format": "espy-KIND", "version": N}`, with N known.

    Args:
        version: The newest version that the caller can read.
        source: What the error's message calls the data.
        path: The file that the header came from, for the error's `path`.
    """
    fields = header if isinstance(header, Mapping) else {}
    found = fields.get("format")
    if found != f"espy-{kind}":
        hint = ""
        if isinstance(found, str) and found.startswith("espy-"):
            hint = f" It is an espy {found.removeprefix('espy-'):.40}."
        raise StorageError(
            f"{source} is not an espy {kind}.{hint} It was left unchanged; name another file.", path=path
        )
    stored = fields.get("version")
    if type(stored) is not int or stored < 1:
        raise StorageError(f"{source} is damaged: its version is {stored!r:.40}.", path=path)
    if stored > version:
        raise StorageError(
            f"{source} is a version {stored} {kind}, from a newer espy; this one reads up to version "
            f"{version}. It was left unchanged. Upgrade espy to open it.",
            path=path,
        )


def peek_header(data: bytes) -> dict[str, Any] | None:
    """Read the format and version at the start of one of espy's files, even if the rest is not valid JSON."""
    found = re.match(rb'\W*"format":\s*"(espy-[a-z-]+)",\s*"version":\s*(\d{1,9})', data)
    return {"format": found[1].decode(), "version": int(found[2])} if found else None


def _scan(path: str, kind: str, version: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each record, the header first, with the offset at which it ends.

    A crash can leave the last line half written, so that line is skipped. Any other bad line is damage.
    """
    seen_header = False
    bad_line = None
    with open(path, "rb") as file:
        lines = iter(lambda: file.readline(MAX_RECORD_BYTES), b"")
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            if bad_line is not None:
                raise _damaged(path, bad_line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not seen_header and record is None:
                start = line + file.read(4096)
                if _is_half_a_header(start, kind):
                    return
                check_format(peek_header(start), kind, version, path, path=path)
                raise _damaged(path, number)
            if not seen_header:
                check_format(record, kind, version, path, path=path)
                seen_header = True
            if isinstance(record, dict):
                yield record, file.tell()
            else:
                bad_line = number


def _is_half_a_header(start: bytes, kind: str) -> bool:
    """Whether a file that begins with `start` was left by a process that died while it wrote the header."""
    opening = f'{{"format":"espy-{kind}",'.encode()
    ended = re.search(rb"[\r\n}]", start)
    return not ended and opening.startswith(start[: len(opening)])


def _damaged(path: str, line: int) -> StorageError:
    return StorageError(
        f"{path} is damaged at line {line}. It was left unchanged; mend or move it.", path=path
    )


def read_records(path: str | os.PathLike[str], kind: str, version: int) -> Iterator[dict[str, Any]]:
    """The records of a `RecordLog`, without its header or a half-written last line. It changes nothing."""
    records = _scan(os.fspath(path), kind, version)
    next(records, None)  # Skip the header.
    for record, _ in records:
        yield record


class RecordLog:
    """An append-only file of JSON objects, one a line, under a header line that names format and version.

    Opening checks the whole file, and the first append drops a half-written last line. Until it is closed,
    nobody else can open it.

    Args:
        header: More fields for the header of a new file. For an existing file, `.header` is the stored one.

    Raises:
        StorageError: The file is in use, damaged, of another kind or newer. It is left unchanged.
    """

    def __init__(
        self, path: str | os.PathLike[str], kind: str, version: int, header: Mapping[str, Any] | None = None
    ) -> None:
        self.path = os.fspath(path)
        self._kind = kind
        self._version = version
        self.header: dict[str, Any] = {"format": f"espy-{kind}", "version": version, **(header or {})}
        self._process = os.getpid()
        self._writing = threading.Lock()
        self._size = 0  # The offset at which the last whole record ends.
        self._ends_cleanly = False  # Whether the file is known to end there, with a newline.
        with ExitStack() as stack:
            stack.enter_context(locked(path, kind))
            self._file = stack.enter_context(open(path, "a+b", buffering=0))
            for record, end in _scan(self.path, kind, version):
                if not self._size:
                    self.header = record
                self._size = end
            if not self._size:
                self.append(self.header)
            self._resources = stack.pop_all()

    def read(self) -> Iterator[dict[str, Any]]:
        """The records so far, without the header."""
        return read_records(self.path, self._kind, self._version)

    def append(self, record: Mapping[str, Any] | bytes) -> None:
        """Add a record, or the bytes of its JSON. Once this returns, it survives the process being killed."""
        data = record if isinstance(record, bytes) else json.dumps(record, separators=(",", ":")).encode()
        if len(data) >= MAX_RECORD_BYTES:
            raise ValueError(f"A record is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
        if os.getpid() != self._process:  # Each process would write over the other's records.
            problem = f"{self.path} is open in the process that this one was forked from."
            raise StorageError(f"{problem} Give each process a file of its own.", path=self.path)
        with self._writing:
            if not self._ends_cleanly:
                # Remove any half-written line. With a record after it, it would be read as damage.
                self._file.truncate(self._size)
                self._file.seek(max(self._size - 1, 0))
                if self._file.read(1) not in (b"", b"\n"):
                    data = b"\n" + data
            self._ends_cleanly = False  # This stays false if the write fails part of the way.
            rest = memoryview(data + b"\n")
            while rest:
                written = self._file.write(rest)
                rest = rest[written:]
            self._size += len(data) + 1
            self._ends_cleanly = True

    def sync(self) -> None:
        """Make what was appended survive a power cut too."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file and let others open it."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def cache_folder() -> Path:
    """Where espy keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "espy"
