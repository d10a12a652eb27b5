"""The flows' examples do what they say, given a model that plays its part."""

import itertools
import runpy
import warnings
from pathlib import Path

import pytest

from espy import ToolCall
from espy.testing import ScriptedModel


@pytest.fixture
def output(monkeypatch, capsys):
    def run(name, replies):
        model = ScriptedModel(replies)
        monkeypatch.setattr("espy.default_model", lambda: model)
        monkeypatch.setattr("sys.argv", [name])
        with warnings.catch_warnings():
            runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))
        return capsys.readouterr().out

    return run


def test_only_a_split_vote_goes_to_the_dear_model(output):
    lines = output("cascade.py", list("777123555")).splitlines()
    assert (lines[1], lines[4]) == ("  asked: scripted", "  asked: scripted, then scripted")
    assert "answer: 5" in lines[5]


def test_the_merging_model_sees_every_draft(output):
    printed = output("merge_answers.py", lambda messages: str(messages[-1].text.count("<draft>")))
    assert printed.endswith("merged: 3\n4 requests; the buffer keeps 2 messages\n")


def test_only_the_winning_branch_places_its_order(output):
    suppliers, ids = itertools.cycle(["acme", "nobody", "bolton", "crane"]), itertools.count()

    def reply(messages):
        return ToolCall(
            f"c{next(ids)}", "order" if len(messages) > 1 else "price", {"supplier": next(suppliers)}
        )

    lines = output("search_with_tools.py", reply).splitlines()
    assert [line for line in lines if "real order" in line] == ["[placing a real order with bolton]"]
