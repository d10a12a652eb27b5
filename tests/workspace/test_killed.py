"""Real processes that are killed during commands and during `apply`."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest

from tests.forked import start_python
from tests.rounds import rounds
from tests.workspace.helpers import contents, fill, processes_with
from tests.workspace.killed import BYTES, FILES


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    files = {f"f{number}": b"o" * BYTES for number in range(FILES)}
    return contents(fill(folder / "repo", {**files, "swap/inner": "inner", "plain": "plain"}))


def start(folder, sandbox):
    name = sandbox if isinstance(sandbox, str) else ""
    return start_python("-m", "tests.workspace.killed", folder, name, stdout=subprocess.PIPE)


def wait_until_no_process_has(word):
    for _ in range(3000):
        if not processes_with(word):
            return
        time.sleep(0.01)
    raise AssertionError(f"These are left: {processes_with(word)}")


@pytest.mark.timeout(600)  # With the soaks it makes 50 kills, and waits for the processes of each to end.
def test_no_file_is_partly_written_the_patch_is_the_same_and_nothing_is_left(tmp_path, sandbox):
    chance = random.Random(0)
    folder = tmp_path / "run"
    old = fresh(folder)
    with start(folder, sandbox) as process:
        times = {line.strip(): time.monotonic() for line in process.stdout}
    lengths = {"commands": times["apply"] - times["commands"], "apply": times["end"] - times["apply"]}
    patch = (folder / "patch").read_text()
    new = contents(folder / "repo")
    kills = dict.fromkeys(lengths, 0)
    while min(kills.values()) < rounds(2, 25):
        fresh(folder)
        for part in lengths:
            with start(folder, sandbox) as process:
                next(line for line in process.stdout if line.strip() == part)
                time.sleep(chance.random() * lengths[part])
                process.send_signal(signal.SIGKILL)
                kills[part] += process.stdout.read() == ""  # It was still in that part.
            for name, found in contents(folder / "repo").items():
                assert found in (old.get(name, ()), new.get(name, ())) or (
                    ".espy-draft" in name and found in new.values()
                )
            wait_until_no_process_has(str(folder))
        with start(folder, sandbox) as process:
            assert process.stdout.read().endswith("end\n") and process.wait() == 0
        assert (folder / "patch").read_text() == patch and contents(folder / "repo") == new
        assert os.listdir(folder / "store") == ["snapshots.git"]


def test_a_command_that_would_never_end_dies_with_its_parent(root, store, sandbox):
    word = f"9{os.getpid()}4"
    name = sandbox if isinstance(sandbox, str) else None
    program = f"""
import anyio
from espy.workspace import Workspace
from tests.workspace.helpers import agent_of
project = Workspace({str(root)!r}, store={str(store)!r}, sandbox={name!r})
anyio.run(project.run, agent_of(project), "trap '' TERM; sleep {word} & sleep {word}")
"""
    with start_python("-c", program) as process:
        while len(processes_with(f"sleep\0{word}")) < 2:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    wait_until_no_process_has(word)
