import errno
import json
import os
import stat
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espy import StorageError
from espy.storage import RecordLog, read_records, write_atomically

HEADER = b'{"format":"espy-log","version":2}\n'
CLEAN = HEADER + b'{"n":1}\n{"n":"\xc3\xa9"}\n'


def read(path):
    return list(read_records(path, "log", 2))


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, step, fail)

    with pytest.raises(OSError, match=r"No space.*file"):
        write_atomically(path, b"new")

    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


def test_a_write_keeps_links_and_permissions(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)

    write_atomically(link, b"new")

    assert link.is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, b"new")

        assert reader.read() == b"new"
    assert path.is_fifo()


def test_a_log_cut_at_any_byte_keeps_its_whole_records_and_takes_more(tmp_path):
    path = tmp_path / "log"
    for size in range(len(CLEAN) + 1):
        path.write_bytes(CLEAN[:size])
        whole = [json.loads(line) for line in CLEAN[:size].splitlines()[1:] if line.endswith(b"}")]

        assert read(path) == whole
        with RecordLog(path, "log", 2) as log:
            log.append({"n": 3})
            log.append({"n": 4})
        assert read(path) == [*whole, {"n": 3}, {"n": 4}]


@pytest.mark.parametrize(
    "data",
    [b"\xef\xbb\xbf" + CLEAN, CLEAN.replace(b"\n", b"\r\n"), b"\n" + CLEAN + b"\n \n", CLEAN + bytes(99)],
    ids=["bom", "crlf", "blank lines", "zeros after a power cut"],
)
def test_a_log_as_it_is_really_saved_reads_the_same(tmp_path, data):
    (path := tmp_path / "log").write_bytes(data)

    with RecordLog(path, "log", 2) as log:
        log.append({})

    assert read(path) == [{"n": 1}, {"n": "é"}, {}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (HEADER + b'{"n":\n{"n":2}\n', "damaged at line 2"),
        (HEADER + b"[]\n{}\n", "damaged at line 2"),
        (HEADER + b"[" * 100_000 + b"\n{}\n", "damaged at line 2"),
        (HEADER[:-3] + b"2\n{}\n", "damaged at line 1"),
        (CLEAN.replace(b"\n", b"\r"), "damaged at line 1"),
        (CLEAN.replace(b"\n", b" "), "damaged at line 1"),
        (HEADER.replace(b"2", b"3"), "version 3 log, from a newer espy"),
        (HEADER.replace(b"2", b"true"), "its version is True"),
        (HEADER.replace(b"log", b"trace"), "It is an espy trace"),
        (b'{\n "format": "espy-agent",\n "version": 1\n}', "It is an espy agent"),
        (b"a note", "not an espy log"),
        (b"{\n", "not an espy log"),
        (b'{"name": 1}\n', "not an espy log"),
        (b"\x89PNG\r\n\x1a\n", "not an espy log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_log_is_named_and_left_unchanged(tmp_path, data, message):
    (path := tmp_path / "log").write_bytes(data)

    for _ in range(2):  # A refusal must not keep the lock.
        with pytest.raises(StorageError, match=message):
            RecordLog(path, "log", 2)
    with pytest.raises(StorageError, match=message) as raised:
        read(path)
    assert raised.value.path == str(path)

    assert (path.read_bytes(), os.listdir(tmp_path)) == (data, ["log"])


def test_a_log_takes_more_after_an_append_that_filled_the_disk(tmp_path):
    program = """
import resource, signal, sys
from espy.storage import RecordLog
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
with RecordLog(sys.argv[1], "log", 2) as log:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    try:
        log.append({"n": "x" * 200})
    except OSError:
        log.append({"n": 1})
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "log"], check=True)

    assert read(tmp_path / "log") == [{"n": 1}]


def test_a_log_is_open_once_under_any_name(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "log")

    with RecordLog(tmp_path / "log", "log", 2), pytest.raises(StorageError, match="in use") as raised:
        RecordLog(link, "log", 2)
    assert raised.value.path == str(link)

    RecordLog(link, "log", 2).close()


def test_processes_that_race_for_a_lock_never_hold_it_together(tmp_path):
    program = """
import contextlib, pathlib, sys
from espy.storage import StorageError, locked
path, done = pathlib.Path(sys.argv[1]), 0
while done < 150:
    with contextlib.suppress(StorageError), locked(path, "count"):
        path.write_text(str(int(path.read_text()) + 1))
        done += 1
"""
    (path := tmp_path / "count").write_text("0")

    processes = [subprocess.Popen([sys.executable, "-c", program, path]) for _ in range(3)]

    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (path.read_text(), os.listdir(tmp_path)) == ("450", ["count"])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=9))
def test_any_bytes_either_open_or_are_refused_unchanged(tmp_path_factory, start, cut, noise):
    data = CLEAN[:start] + noise + CLEAN[start + cut :]
    (path := tmp_path_factory.getbasetemp() / "fuzzed-log").write_bytes(data)

    try:
        with RecordLog(path, "log", 2) as log:
            before = list(log.read())
            log.append({"last": 1})
    except StorageError:
        assert path.read_bytes() == data
    else:
        assert read(path) == [*before, {"last": 1}]
