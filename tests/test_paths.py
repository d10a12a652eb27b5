"""Wherever espy takes a path, `~` is the home folder."""

import json

import pytest

from espy import Agent, Image, StorageError, journal
from espy.batch import run_batch
from espy.observe import Trace, write_page
from espy.testing import ScriptedModel
from tests.cli.driving import PNG


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    return home


async def test_a_journal(home):
    with journal("~/run.jsonl"):
        await Agent(None, ScriptedModel(["Blue."])).ask("Colour?")
    for path in ("~/run.jsonl", home / "run.jsonl"):
        with journal(path, live=False):
            assert await Agent(None, ScriptedModel([])).ask("Colour?") == "Blue."


def test_a_saved_agent(home):
    Agent("Be terse.", model := ScriptedModel([])).save("~/chat.json")
    assert (home / "chat.json").is_file()
    assert Agent.load("~/chat.json", model=model).system == "Be terse."


def test_an_image(home):
    (home / "cat.png").write_bytes(PNG)
    assert Image("~/cat.png") == Image.from_path("~/cat.png") == Image(PNG)


async def test_a_trace_and_its_page(home):
    with Trace("~/run.jsonl") as trace:
        await Agent(None, ScriptedModel(["Ultramarine."]), listeners=[trace]).ask("Colour?")
    write_page(trace.path, "~/run.html")
    assert "Ultramarine." in (home / "run.html").read_text()


async def test_a_batch(home):
    (home / "in.jsonl").write_text('"Colour?"\n')
    agent = Agent(None, ScriptedModel(["Blue."]))
    await run_batch(Agent.ask, "~/in.jsonl", "~/out.jsonl", agent=agent, progress=False)
    assert json.loads((home / "out.jsonl").read_text())["result"] == "Blue."
    with pytest.raises(StorageError, match="is the input"):
        await run_batch(Agent.ask, "~/in.jsonl", home / "in.jsonl", agent=agent, progress=False)
