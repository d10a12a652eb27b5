import pytest

from espy import Agent, Price
from espy.testing import ScriptedModel


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def agent():
    """An agent whose model says each prompt back in capitals."""
    return Agent(None, ScriptedModel(lambda said: said[-1].text.upper(), price=Price(input=1, output=2)))
