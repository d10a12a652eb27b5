import pytest

from espy import Agent, Price
from espy.evals import evaluate, number
from tests.evals.helpers import BOTH, adder, sums


@pytest.fixture
def model():
    return adder(price=Price(1, 2))


@pytest.fixture
def run(model, tmp_path):
    async def run(flows=BOTH, items=None, scorer=None, output="runs", **options):
        options = {"agent": Agent(None, model), "progress": False, **options}
        items = sums() if items is None else items
        scorer = number("answer") if scorer is None else scorer
        return await evaluate(flows, items, scorer, tmp_path / output, **options)

    return run
