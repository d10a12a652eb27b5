"""What must hold where one policy of a model call meets another."""

import shutil
from pathlib import Path

import pytest

from espy import Agent, Budget, BudgetError, ModelEnd, ProviderError, Reasoning, cache, journal
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel

SAMPLES = Path(__file__).parents[1] / "samples"


def pause(server):
    server.validate = False  # The mock does not know that a paused turn may end a request.
    content = [{"type": "text", "text": "Looking. "}]
    server.json({"content": content, "stop_reason": "pause_turn", "usage": {"input_tokens": 10}})


async def test_a_paused_reply_does_not_renew_the_retries(server):
    server.error(500)
    pause(server)
    server.error(500)
    with pytest.raises(ProviderError):
        await Agent(None, server.model("anthropic", max_retries=1)).ask("Go.")
    assert len(server.requests) == 3


async def test_a_paused_reply_goes_on_with_the_fallback_that_wrote_it(server):
    server.error(400)
    pause(server)
    server.reply("Found.")
    model = server.model("anthropic:first", fallback=server.model("anthropic:spare"))
    assert "Found." in await Agent(None, model).ask("Go.")
    assert [request.body["model"] for request in server.requests] == ["first", "spare", "spare"]


async def test_the_end_names_a_fallback_that_the_budget_refused(server):
    server.error(400)
    agent = Agent(None, server.model(fallback=ScriptedModel([], name="spare")), budget=Budget(requests=1))
    ends = []
    agent.on(ModelEnd, ends.append)
    with pytest.raises(BudgetError):
        await agent.ask("Go.")
    assert [end.model for end in ends] == ["spare"]


async def test_your_own_fallback_is_not_asked_for_deltas(server):
    server.error(400)
    spare = ScriptedModel(["ok"])
    await Agent(None, server.model(fallback=spare), listeners=[(Reasoning, print)]).ask("Go.")
    assert spare.requests[0].hints == {}


async def test_a_vote_that_was_recorded_under_both_a_journal_and_a_cache_replays_from_each(tmp_path):
    async def vote():
        agent = Agent(None, ScriptedModel([]))
        return sorted((await agent.do_action(SelfConsistency(3).vote, prompt="Pick.")).samples)

    with cache(tmp_path / "empty.db"), journal(SAMPLES / "vote-journal-v2.jsonl", live=False):
        assert await vote() == ["a", "b", "c"]
    with cache(shutil.copy(SAMPLES / "vote-cache-v1.db", tmp_path)), journal(tmp_path / "empty.jsonl"):
        assert await vote() == ["a", "b", "c"]
