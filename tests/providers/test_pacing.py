"""`rpm` and `tpm` keep a model under a server's limits. A minute is made short here."""

import os
import pickle

import anyio
import pytest

from espy import Agent, Budget, CompletionModel
from espy._layers import prefix
from espy.flows import fan_out
from espy.providers import pacing
from tests.billing import RateLimit

PROMPT = "word " * 80  # 100 tokens.


@pytest.fixture
def quick(server, monkeypatch):
    """A minute of 0.4 s. The servers here count over half of that, which leaves room for a busy machine."""
    monkeypatch.setattr(pacing, "MINUTE", 0.4)
    server.validate = False


@pytest.mark.parametrize(("limits", "size"), [({"rpm": 3}, 1), ({"tpm": 600, "max_tokens": 10}, 200)])
async def test_forks_together_stay_under_the_limit(server, quick, limits, size):
    server.respond = limit = RateLimit(3 * size, seconds=0.1, size=size)
    agent = Agent(None, server.model(max_retries=0, **limits))
    assert await fan_out(agent, Agent.ask, [PROMPT] * 5) == ["ok"] * 5
    assert limit.refused == 0


async def test_tokens_that_were_set_aside_and_not_used_are_given_back(server):
    server.respond = lambda request: "ok"
    agent = Agent(None, server.model("anthropic", tpm=5000, max_tokens=4000))
    with anyio.fail_after(30):
        assert await fan_out(agent, Agent.ask, [PROMPT] * 4) == ["ok"] * 4


async def test_openai_counts_the_output_limit_whether_it_is_used_or_not(server):
    server.reply("ok")
    agent = Agent(None, server.model("openai", tpm=5000, max_tokens=4000))
    await agent.ask(PROMPT)
    with anyio.move_on_after(0.15):
        await agent.ask(PROMPT)
    assert len(server.requests) == 1


async def test_a_request_that_seems_larger_than_the_limit_is_sent(server):
    server.reply("ok")
    assert await Agent(None, server.model(tpm=10)).ask(PROMPT) == "ok"


async def test_a_call_that_is_cancelled_while_it_waits_costs_nothing(server):
    server.reply("ok")
    agent = Agent(None, server.model(rpm=1), budget=Budget(requests=5))
    await agent.ask("One")
    with anyio.move_on_after(0.05):
        await agent.ask("Two")
    assert agent.budget.spent.requests == agent.usage.requests == len(server.requests) == 1


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "60", True])
@pytest.mark.parametrize("name", ["rpm", "tpm"])
def test_a_limit_must_be_a_number_above_zero(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a number above 0"):
        CompletionModel("openai:test", **{name: value})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_pickle_and_a_forked_child_keep_the_limit_and_nothing_that_was_sent(server):
    server.reply("ok")
    model = server.model(rpm=1)
    Agent(None, model).ask_sync("word " * 2000)
    assert pickle.loads(pickle.dumps(model))._rates.rpm == 1
    assert pacing._paces and prefix._tables
    child = os.fork()
    if not child:
        os._exit(bool(pacing._paces or prefix._tables))
    assert os.waitpid(child, 0)[1] == 0
