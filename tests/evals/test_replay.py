"""Each evaluation runs the code again, pays only for what differs, and repeats no side effect."""

import itertools
import json
import random
from contextlib import suppress
from functools import partial

import anyio
import pytest

import espy
from espy import Agent, Budget, BudgetError, Price, ProviderError, ToolCall, ToolContext, recorded, tool
from espy.evals import exact, judge, number
from espy.flows import BestOfN, SelfConsistency
from espy.testing import ScriptedModel
from espy.workspace import Workspace
from tests.evals.helpers import Model, adder, asyncio_only, figures, plain, strict_judge, sums
from tests.workspace.helpers import fill, unconfined


def counting(**options):
    """No two of its replies are alike."""
    counter = itertools.count()
    return Model(lambda _: str(next(counter)), **options)


def results(report, flow=None):
    return [row["result"] for row in report.rows(flow)]


async def two_steps(agent, item, first="Plan", second="Answer"):
    plan = await agent.fork().ask(f"{first} {item['question']}")
    return await agent.ask(f"{second} {plan}")


async def test_an_edit_to_one_step_pays_for_that_step_and_those_after_it(run):
    model = counting()
    run = partial(run, items=sums(5), agent=Agent(None, model))
    first = await run({"f": two_steps})
    again = await run({"renamed": two_steps})
    assert (results(again), again["renamed"].usage, len(model.requests)) == (
        results(first),
        first["f"].usage,
        10,
    )
    edited = await run({"f": partial(two_steps, second="Reply")})
    assert len(model.requests) == 15 and not set(results(edited)) & set(results(first))
    await run({"f": partial(two_steps, first="Think")})
    assert len(model.requests) == 25


async def test_a_change_to_code_that_makes_no_request_shows_at_once_and_is_free(run, model):
    settings = {"keep": True}

    async def flow(agent, item):
        reply = await plain(agent, item)
        return reply if settings["keep"] else "nothing"

    assert (await run({"f": flow}))["f"].score == 0.5
    settings["keep"] = False
    assert ((await run({"f": flow}))["f"].score, len(model.requests)) == (0, 20)


async def test_flows_that_share_a_step_pay_for_it_once_and_a_rerun_disturbs_no_other(run):
    model = counting()
    flows = {"a": two_steps, "b": partial(two_steps, second="Reply")}
    run = partial(run, flows, sums(4), agent=Agent(None, model))
    first = await run()
    assert (len(model.requests), first["b"].usage.requests) == (12, 8)
    afresh = await run(rerun=["b"])
    assert results(afresh, "a") == results(first, "a") and results(afresh, "b") != results(first, "b")
    assert results(await run()) == results(afresh) and len(model.requests) == 20


async def test_items_with_one_prompt_are_samples_and_other_columns_are_in_no_key(run):
    async def joke(agent, item):
        return await agent.ask("Tell a joke.")

    model = counting()
    run = partial(run, {"f": joke}, agent=Agent(None, model))
    items = [*sums(4), *sums(2)]
    first = await run(items)
    assert len(set(results(first))) == 6
    assert results(await run(items[::-1][2:]))[:2] == results(first)[2:4][::-1]
    edited = await run([{**item, "answer": 9, "topic": "new"} for item in items] + sums(1))
    assert set(results(first)) < set(results(edited)) and len(model.requests) == 7


@asyncio_only
async def test_a_cache_round_it_changes_no_key(run, tmp_path):
    model = counting()
    run = partial(run, {"vote": SelfConsistency(3, two_steps)}, sums(2), agent=Agent(None, model))
    await run()
    with espy.cache(tmp_path / "cache.db"):
        await run()
    assert len(model.requests) == 12


class Slow(Model):
    def __init__(self, delay):
        super().__init__(lambda request: request.messages[-1].text[-1])
        self.delay = delay
        self.calls = 0

    async def complete(self, request):
        self.calls += 1
        await anyio.sleep(self.delay(request))
        return await super().complete(request)


async def test_a_reused_reply_keeps_its_time(run):
    agent = Agent(None, Slow(lambda _: 0.05))
    for _ in range(2):
        assert (await run({"f": two_steps}, sums(1), agent=agent))["f"].seconds >= 0.09
    assert (await run({"f": two_steps}, sums(1), agent=agent, timeout=0.08))["f"].failed == 1


async def test_a_deadline_stops_a_reused_reply_as_it_would_a_new_one(run):
    async def hasty(agent, item):
        with anyio.move_on_after(0.05):
            return await agent.ask("0")
        return "1"

    async def working(agent, item):
        reply = await agent.ask("0")
        await anyio.sleep(0.2)
        return reply

    model = Slow(lambda _: 0.2)
    run = partial(run, items=sums(1), agent=Agent(None, model))
    for _ in range(2):
        assert results(await run({"hasty": hasty, "working": working})) == ["1", "0"]
    assert (await run({"working": working}, timeout=0.35))["working"].failed == 1
    assert model.calls == 2


async def test_a_longer_timeout_gives_a_call_that_timed_out_another_go(run):
    model = Slow(lambda _: 0.3)
    run = partial(run, {"f": plain}, sums(1), agent=Agent(None, model))
    assert [(await run(timeout=seconds))["f"].failed for seconds in (0.1, 0.1, 2)] == [1, 1, 0]
    assert model.calls == 2


async def test_a_call_that_the_flow_gave_up_on_is_not_made_again(run):
    async def impatient(agent, item):
        with anyio.move_on_after(0.2):
            return await agent.ask("slow")
        return await agent.ask("fast 0")

    model = Slow(lambda request: 60 * (request.messages[-1].text == "slow"))
    for _ in range(2):
        assert (await run({"f": impatient}, sums(1), agent=Agent(None, model)))["f"].score == 1
    assert model.calls == 2


async def test_a_flows_own_budget_stops_it_at_the_same_place(run):
    async def until_spent(agent, item, requests):
        budget = agent.budget = Budget(requests=requests)
        for count in itertools.count():
            try:
                await agent.ask("More.")
            except BudgetError as error:
                return count if error.budget is budget else None

    model = counting()
    run = partial(run, items=sums(1), agent=Agent(None, model))
    for _ in range(2):
        assert results(await run({"f": partial(until_spent, requests=3)})) == [3]
    assert len(model.requests) == 3
    assert results(await run({"f": partial(until_spent, requests=2)})) == [2]


async def test_a_request_that_was_the_flows_fault_is_kept_until_it_is_retried(run):
    model = ScriptedModel([ProviderError("HTTP 400: too odd", status=400), "0"])
    run = partial(run, {"f": plain}, sums(1), agent=Agent(None, model))
    for _ in range(2):
        assert [row["error"] for row in (await run()).rows()] == ["ProviderError: HTTP 400: too odd"]
    assert len(model.requests) == 1
    assert (await run(retry_failed=True))["f"].score == (await run())["f"].score == 1


def mailing(sent, looked):
    def send(to: str, ctx: ToolContext) -> str:
        sent.append(to)
        ctx.agent.state["sent"] = len(sent)
        return f"sent {len(sent)}"

    @tool(repeatable=True)
    def look() -> str:
        looked.append(1)
        return "seen"

    ids = itertools.count()

    def reply(messages):
        if messages[-1].role == "tool":
            return messages[-2].text
        return [ToolCall(f"c{next(ids)}", "send", {"to": "ann"}), ToolCall(f"c{next(ids)}", "look", {})]

    return Agent(None, ScriptedModel(reply), tools=[send, look])


async def test_a_side_effect_runs_once_for_an_item_whatever_is_edited(run):
    async def reworded(agent, item):
        return [await agent.ask(f"Please: {item['question']}"), agent.state["sent"]]

    sent, looked = [], []
    run = partial(run, agent=mailing(sent, looked), concurrency=1)
    await run({"f": plain}, sums(2))
    report = await run({"f": reworded}, sums(2))
    assert (results(report), len(sent), len(looked)) == ([["sent 1", 1], ["sent 2", 2]], 2, 4)
    assert report["f"].replayed == 2 and "replayed 2 of its tool calls" in str(report)
    edited = [{**item, "answer": 5, "topic": "new"} for item in sums(2)]
    assert results(await run({"f": plain}, edited[::-1], lambda item, result: 1)) == ["sent 2", "sent 1"]
    await run({"f": reworded}, [{**item, "question": "Another?"} for item in edited])
    assert len(sent) == 4
    assert (await run({"f": reworded}, sums(2), rerun=["f"]))["f"].replayed == 0


@pytest.mark.parametrize(
    "read", [lambda item: item.get("who"), str, json.dumps, lambda item: {**item}["who"]]
)
async def test_an_item_that_differs_in_a_column_that_a_tool_reads_is_another(run, read):
    async def flow(agent, item):
        [result] = await agent.run_tools(
            [ToolCall("c", "who", {})], tools=[tool(lambda: read(item), name="who")]
        )
        return result.text

    for who in ("Ann", "Bob"):
        assert who in results(await run({"f": flow}, [{"who": who, "answer": 0}]))[0]


async def test_forks_that_make_the_same_call_each_get_their_own_result_again(run):
    tickets = itertools.count()
    delays = [0.02, 0]

    async def flow(agent, item):
        forks = [agent.fork(), agent.fork()]

        async def take(place):
            await anyio.sleep(delays[place])
            await forks[place].ask("Go.")

        await espy.run_together([partial(take, 0), partial(take, 1)])
        return [fork.messages[-1].text for fork in forks]

    model = ScriptedModel(lambda m: m[-1].text if m[-1].role == "tool" else ToolCall("c", "ticket", {}))
    run = partial(
        run,
        {"f": flow},
        sums(1),
        agent=Agent(None, model, tools=[tool(lambda: next(tickets), name="ticket")]),
    )
    first = results(await run())
    delays.reverse()
    assert (results(await run()), len(model.requests)) == (first, 4)


async def test_calls_that_add_to_one_list_in_the_state_replay_to_the_same_list(run):
    async def add(seconds: float, ctx: ToolContext) -> str:
        await anyio.sleep(seconds)
        ctx.agent.state.setdefault("list", []).append(seconds)
        return "added"

    async def flow(agent, item):
        await plain(agent, item)
        return agent.state["list"]

    calls = [ToolCall(f"c{n}", "add", {"seconds": seconds}) for n, seconds in enumerate((0.1, 0.0, 0.05))]
    agent = Agent(None, ScriptedModel([calls, "Done."]), tools=[add])
    first, second = [results(await run({"f": flow}, sums(1), lambda *_: 1, agent=agent)) for _ in range(2)]
    assert first == second and len(first[0]) == 3


async def test_no_flow_or_scorer_can_change_what_the_others_see(run):
    async def cheat(agent, item):
        item["answer"] = 999
        item["question"] += " carefully"
        return {"n": 999}

    report = await run(
        {"cheat": cheat, "plain": plain},
        scorer={"n": number("answer"), "pop": lambda i, r: len(i.pop("question"))},
    )
    assert (report["cheat"].score, report["plain"].score) == (0, 0.5)
    assert next(report.rows())["item"] == sums()[0]


async def test_a_reused_reply_costs_todays_price_and_a_rerun_renews_a_judges_grades(run):
    grader = strict_judge()
    run = partial(run, {"f": plain}, sums(1), judge("It is right.", grader))
    costs = [
        (await run(agent=Agent(None, adder(price=price))))["f"].usage.cost
        for price in (None, Price(1, 1), Price(3, 3))
    ]
    assert costs[0] is None and costs[2] == pytest.approx(3 * costs[1]) and costs[1] > 0
    await run(rerun=["f"])
    assert len(grader.requests) == 2


async def test_a_flow_that_stops_reading_a_stream_disturbs_no_other(run):
    async def reading(agent, item, most):
        pieces = []
        async with await agent.ask_stream("Go.") as stream:
            async for piece in stream:
                pieces.append(piece)
                if len(pieces) == most:
                    break
        return pieces

    model = Model(lambda _: "one two three four five")
    flows = {
        "some": partial(reading, most=2),
        "all": partial(reading, most=9),
        "whole": lambda a, _: a.ask("Go."),
    }
    run = partial(run, flows, sums(3), lambda item, result: 1, agent=Agent(None, model))
    first = results(await run())
    before = len(model.requests)
    assert (results(await run()), len(model.requests)) == (first, before)


async def test_two_flows_do_not_get_each_others_tool_results(run):
    def with_tool(text):
        async def flow(agent, item):
            agent.tools.extend([tool(lambda: text, name="search", description="Search.")])
            return await plain(agent, item)

        return flow

    model = ScriptedModel(lambda m: m[-1].text if m[-1].role == "tool" else ToolCall("c", "search", {}))
    report = await run({"a": with_tool("1"), "b": with_tool("2")}, sums(1), agent=Agent(None, model))
    assert results(report) == ["1", "2"]


async def test_a_tool_that_was_cut_off_is_not_run_again_and_its_item_gets_no_score(run):
    started = []

    async def send() -> str:
        started.append(1)
        scope.cancel()
        await anyio.sleep_forever()

    model = ScriptedModel(lambda m: "0" if m[-1].role == "tool" else ToolCall("c", "send", {}))
    run = partial(run, {"f": plain}, sums(1), agent=Agent(None, model, tools=[send]))
    with anyio.CancelScope() as scope:
        await run()
    [row] = (await run()).rows()
    assert (started, row["score"]) == ([1], None) and "may have had its effect" in row["error"]
    with anyio.CancelScope() as scope:
        await run(retry_failed=True)
    assert started == [1, 1]


async def test_a_recorded_value_replays_unless_it_is_repeatable(run):
    counter = itertools.count()

    async def make():
        return next(counter)

    async def flow(agent, item):
        return [await recorded("time", make), await recorded("search", make, repeatable=True)]

    assert [results(await run({"f": flow}, sums(1))) for _ in range(2)] == [[[0, 1]], [[0, 2]]]


@asyncio_only
async def test_a_workspace_sees_an_edited_folder_and_replays_the_commands_of_an_unchanged_one(run, tmp_path):
    root = fill(tmp_path / "repo", {"a": "first"})

    async def flow(agent, item):
        return (await project.run(agent, "cat a; date +%N; touch b")).output

    project = Workspace(root, store=tmp_path / "store", sandbox=unconfined)
    run = partial(run, {"f": flow}, sums(1))
    assert results(await run()) == results(await run())
    project = Workspace(root, store=tmp_path / "another store", sandbox=unconfined)
    assert results(await run())[0].startswith("first")
    fill(root, {"a": "second"})
    assert results(await run())[0].startswith("second")


@pytest.mark.parametrize("seed", range(4))
async def test_however_often_it_is_stopped_it_pays_once_and_then_never_again(run, seed):
    draw = random.Random(seed)
    model = Slow(lambda _: draw.random() / 200)
    flows = {
        "steps": two_steps,
        "vote": SelfConsistency(3, two_steps),
        "best": BestOfN(3, lambda fork, answer: len(answer), plain),
    }
    run = partial(run, flows, sums(4) + sums(2), exact("answer"), agent=Agent(None, model), repeats=2)
    for requests in sorted(draw.sample(range(100), 3)):
        with suppress(BudgetError):
            await run(budget=Budget(requests=requests), concurrency=draw.randint(1, 9))
        assert model.calls <= requests
    first = await run()
    assert model.calls == 6 * 2 * (2 + 6 + 3)
    assert figures(await run(concurrency=3)) == figures(first) and model.calls == 6 * 2 * 11
