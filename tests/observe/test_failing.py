"""A trace that cannot be opened never fails a run."""

import os
import subprocess
import sys

import pytest

from tests.helpers import echoing
from tests.observe.runs import steps

FULL_AT_FIRST = """
import resource
from espy import Agent
from espy.testing import ScriptedModel

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
agent = Agent(None, ScriptedModel(["lost", "kept"]))
agent.ask_sync("One")
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
agent.ask_sync("Two")
"""


def test_a_disk_that_is_full_at_the_start_is_written_to_once_it_has_room(path):
    env = os.environ | {"ESPY_TRACE": str(path)}
    run = subprocess.run([sys.executable, "-B", "-c", FULL_AT_FIRST], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count(str(path)) >= 1
    assert [step["reply"]["content"] for step in steps(path, "model")] == ["kept"]


@pytest.mark.parametrize("name", ["notes.txt", "notes.txt/run.jsonl", "."])
async def test_the_variable_never_stops_an_agent(tmp_path, monkeypatch, caplog, name):
    notes = tmp_path / "notes.txt"
    notes.write_text("My own notes.\n")
    monkeypatch.setenv("ESPY_TRACE", str(tmp_path / name))
    for _ in range(2):
        assert await echoing().ask("Hello") == "re Hello"
    [warning] = caplog.messages
    assert str(tmp_path) in warning
    assert notes.read_text() == "My own notes.\n"
