"""A run whose requests differ from its journal's never repeats a side effect in silence."""

import json
import time

import anyio
import pytest

from espy import Agent, Budget, Message, ModelStart, ReplayError, ToolCall, ToolStart, journal, recorded, tool
from espy.flows import fan_out
from espy.memory import Summarize
from espy.testing import ScriptedModel


class Store:
    def __init__(self, records=()):
        self.records = list(records)

    def read(self):
        return list(self.records)

    def append(self, record):
        self.records.append(json.loads(json.dumps(record)))

    async def flush(self):
        pass


class Till:
    """Agents that pay whoever a prompt names, and the payments that were really made."""

    def __init__(self):
        self.paid = []
        self.store = Store()

    async def pay(self, who: str) -> str:
        self.paid.append(who)
        return f"receipt {len(self.paid)}"

    def agent(self, system="Pay.", spell=str, slow="", **options):
        async def reply(messages):
            last = messages[-1]
            if last.role == "tool":
                return last.text
            verb, *names = last.text.split()
            await anyio.sleep(0.05 if slow in names else 0)
            calls = [
                ToolCall(f"c{time.monotonic_ns()}{n}", "pay", {"who": spell(who)})
                for n, who in enumerate(names)
            ]
            return calls if verb == "Pay" else "Fine."

        return Agent(system, ScriptedModel(reply), **{"tools": [self.pay], **options})


@pytest.fixture
def till():
    return Till()


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("espy._replay.drift.PATIENCE", 0.05)


async def test_the_same_call_replays_under_another_system_prompt(till):
    starts = []
    for system in ("Pay.", "Pay promptly.", "Pay promptly.", "Pay now."):
        with journal(till.store):
            answer = await till.agent(system).ask("Pay ann", listeners=[(ToolStart, starts.append)])
        assert answer == "receipt 1"
    assert till.paid == ["ann"]
    assert [start.replayed for start in starts] == [False, True, True, True]


async def test_a_call_that_may_be_the_same_stops_the_run_and_says_why(till):
    with journal(till.store):
        await till.agent().ask("Pay ann")
    agent = till.agent("Pay promptly.", spell=str.title)
    with (
        journal(till.store),
        pytest.raises(ReplayError, match=r"pay was not run.*'Ann'.*'Pay ann'.*allow_new") as caught,
    ):
        await agent.ask("Pay ann")
    assert caught.value.tool == "pay"
    assert till.paid == ["ann"]


async def test_allow_new_runs_new_calls_and_still_replays_the_old_ones(till):
    with journal(till.store):
        await till.agent().ask("Pay ann")
    with journal(till.store, allow_new=["pay"]):
        agent = till.agent()
        await agent.ask("Pay bob")
        assert await agent.ask("Pay ann") == "receipt 1"
    assert till.paid == ["ann", "bob"]


async def test_a_repeatable_tool_runs_again_after_a_change(till):
    for system in ("Pay.", "Pay promptly."):
        with journal(till.store):
            await till.agent(system, tools=[tool(till.pay, repeatable=True)]).ask("Pay ann")
    assert till.paid == ["ann", "ann"]


async def test_two_calls_with_the_same_arguments_both_run_once(till):
    with journal(till.store):
        await till.agent().ask("Pay ann")
    for system in ("Changed.", "Changed.", "Changed again.", "Pay."):
        with journal(till.store):
            agent = till.agent(system)
            await agent.ask("Pay ann")
            await agent.ask("Pay ann")
        assert till.paid == ["ann", "ann"]


async def test_a_branch_waits_for_the_one_that_is_slow_to_reach_its_record(till):
    async def handle(fork, who):
        await anyio.sleep(0.25 if who == "ann" else 0)
        await fork.ask(f"Pay {who}")

    for people in (["ann"], ["ann", "bob"]):
        with journal(till.store):
            await fan_out(till.agent(), handle, people)
    assert till.paid == ["ann", "bob"]


@pytest.mark.parametrize("searching", [0, 0.01])
async def test_forks_that_share_an_agent_replay_in_their_recorded_order(till, searching):
    async def search(event):
        await anyio.sleep(searching if "bob" in event.messages[-1].text else 0)

    async def run():
        cashier = till.agent(slow="ann")

        async def handle(fork, who):
            await fork.ask(f"Check {who}")
            return await cashier.ask(f"Pay {who}")

        return await fan_out(
            till.agent("Check.", slow="ann", listeners=[(ModelStart, search)]), handle, ["ann", "bob", "cy"]
        )

    with journal(till.store):
        first = await run()
    with journal(till.store, live=False):
        assert await run() == first
    assert sorted(till.paid) == ["ann", "bob", "cy"]


async def test_a_new_call_does_not_overtake_a_fork_that_is_still_searching(till):
    async def search(event):
        await anyio.sleep(0.03 if "bob" in event.messages[-1].text else 0)

    for people in (["bob"], ["bob", "ann"]):
        cashier = till.agent()

        async def handle(fork, who, cashier=cashier):
            await fork.ask(f"Check {who}")
            await cashier.ask(f"Pay {who}")

        with journal(till.store):
            await fan_out(till.agent("Check.", listeners=[(ModelStart, search)]), handle, people)
    assert till.paid == ["bob", "ann"]


async def test_workers_that_take_jobs_from_a_queue_pay_once(till):
    for slow in ("ann", "bob", "cy"):
        jobs = iter(["ann", "bob", "cy", "di"])

        async def worker(fork, _, jobs=jobs):
            for who in jobs:
                await fork.fork().ask(f"Pay {who}")

        with journal(till.store):
            await fan_out(till.agent(slow=slow), worker, range(2))
    assert sorted(till.paid) == ["ann", "bob", "cy", "di"]


def as_version_1(records):
    newer = ("v", "call", "intent", "at", "within")
    return [{name: value for name, value in record.items() if name not in newer} for record in records]


@pytest.mark.parametrize("stored", [list, as_version_1])
async def test_the_calls_of_a_replayed_sub_agent_are_accounted_for(till, stored):
    def boss():
        script = [ToolCall("1", "clerk", {"prompt": "Pay ann"}), "Done."]
        return Agent(None, ScriptedModel(script), tools=[till.agent(name="clerk").as_tool()])

    with journal(till.store):
        await boss().ask("Go.")
    with journal(Store(stored(till.store.records))):
        await boss().ask("Go.")
        await till.agent().ask("Pay bob")
    assert till.paid == ["ann", "bob"]


@pytest.mark.parametrize("stored", [list, as_version_1])
async def test_a_loaded_conversation_goes_on_under_its_journal(till, stored):
    agent = till.agent()
    with journal(till.store):
        await agent.ask("Pay ann")
    with journal(Store(stored(till.store.records))):
        await till.agent(messages=agent.messages).ask("Pay bob")
    assert till.paid == ["ann", "bob"]


async def test_a_version_1_journal_stops_a_changed_run(till):
    with journal(till.store):
        await till.agent().ask("Pay ann")
    with (
        journal(Store(as_version_1(till.store.records))),
        pytest.raises(ReplayError, match="pay was not run"),
    ):
        await till.agent("Changed.").ask("Pay ann")
    assert till.paid == ["ann"]


async def test_each_journal_keeps_a_summary_that_another_paid_for():
    history = [Message(role, "Earlier talk. " * 40) for role in ("user", "assistant") * 5]
    stores = [Store(), Store()]

    def agent(script):
        return Agent(None, ScriptedModel(script), messages=history, listeners=[Summarize(tokens=1000)])

    first = agent(["A summary.", "One.", "Two."])
    for store in stores:
        with journal(store):
            await first.fork().ask("Well?")
    with journal(stores[1], live=False):
        assert await agent([]).fork().ask("Well?") == "Two."


async def test_a_recorded_value_replays_with_the_usage_of_its_calls(till):
    made = []

    async def action(agent):
        async def make():
            made.append(await agent.fork().ask("Check ann"))
            return [time.monotonic_ns()]

        return await recorded("now", make)

    agents = [till.agent(budget=Budget(requests=5)) for _ in range(2)]
    results = []
    for agent in agents:
        with journal(till.store):
            results.append(await agent.do_action(action))
    assert results[0] == results[1]
    assert made == ["Fine."]
    assert agents[0].usage == agents[1].usage == agents[1].budget.spent
    assert await agents[0].do_action(action) != results[0]


async def test_a_journal_inside_an_offline_one_calls_nothing(till):
    with journal(Store(), live=False), journal(till.store), pytest.raises(ReplayError):
        await till.agent().ask("Pay ann")
    assert till.store.records == []
