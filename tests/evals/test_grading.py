"""Scorers of every kind, failures, and items that get no score."""

import json
import math
import random
from contextlib import suppress
from functools import partial

import pytest

from espy import Agent, Budget, BudgetError, ProviderError, RateLimitError, ToolCall, tool
from espy.evals import Report, ScorerError, apart, exact, f1, judge, number
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.evals.helpers import Model, asyncio_only, careful, plain, strict_judge, sums


async def test_each_scorer_has_a_report_and_its_reasons(run):
    def short(item, result, longest=8):
        return len(result) <= longest, f"{len(result)} characters"

    report = await run(scorer={"right": number("answer"), "short": short, "words": f1("answer")})
    assert (report.scorers, report["plain"].score) == (("right", "short", "words"), 0.5)
    assert report.metric("short")["careful"].score == 0.25
    assert [row["reason"] for row in report.rows("plain")][:2] == [None, "Its final number is -1."]
    assert next(report.metric("short").rows())["reason"] == "8 characters"
    assert [line.split()[1] for line in str(report).split("\n") if line.startswith("flow")] == [
        *report.scorers
    ]


@pytest.mark.parametrize("keyword", [False, True])
async def test_a_scorer_with_a_third_parameter_gets_the_run(run, keyword):
    def look() -> str:
        return "seen"

    async def flow(agent, item):
        agent.state["mood"] = "calm"
        await agent.fork().note("plan", steps=2)
        return await plain(agent, item)

    seen = []
    scorers = [lambda item, result, it: seen.append(it), lambda item, result, *, run: seen.append(run)]
    agent = Agent(None, ScriptedModel([ToolCall("c", "look", {}), "0"]), tools=[look])
    await run({"f": flow}, sums(1), scorers[keyword], agent=agent)
    [it] = seen
    assert [message.text for message in it.messages] == ["0 + 0", "", "seen", "0"]
    assert ([call.name for call in it.tool_calls], it.state) == (["look"], {"mood": "calm"})
    assert (it.notes, it.usage.requests) == ([("plan", {"steps": 2})], 2)


@pytest.mark.parametrize("wrong", [KeyError("x"), "yes", math.nan, ("yes", "why")])
async def test_a_scorer_that_fails_names_the_item_and_loses_no_reply(run, model, wrong):
    async def scorer(item, result):
        if item["answer"] == 6 and isinstance(wrong, Exception):
            raise wrong
        return wrong if item["answer"] == 6 else True

    with pytest.raises(ScorerError, match=r"item 3 of plain, \{'question': '3 \+ 3'") as caught:
        await run(items=sums(5), scorer=scorer)
    assert caught.value.index == 3
    assert (await run(items=sums(5)))["careful"].score == 1
    assert len(model.requests) == 10


@pytest.mark.parametrize(
    "scorer", [exact("answer"), number("answer"), f1("answer"), exact("answer", field="x")]
)
async def test_a_scorer_that_can_never_match_says_so(run, scorer):
    async def typed(agent, item):
        return {"total": item["answer"], "steps": 2}

    for count in (3, 20):
        with pytest.raises(ScorerError, match=r"field=\"NAME\"|no field 'x'"):
            await run({"f": typed}, sums(count), scorer)
    assert (await run({"f": typed}, scorer=exact("answer", field="total")))["f"].score == 1


async def test_one_result_of_the_wrong_kind_is_only_wrong(run):
    async def mostly_text(agent, item):
        return item["answer"] or {"error": "odd"}

    assert (await run({"f": mostly_text}, scorer=exact("answer")))["f"].score == 0.95


async def test_a_judges_cost_is_apart_and_no_grade_is_paid_for_twice(run, model):
    grader = strict_judge()
    scorer = judge("It is not negative.", model=grader)
    with pytest.raises(BudgetError):
        await run(scorer=scorer, budget=Budget(requests=50))
    assert len(grader.requests) + len(model.requests) == 50
    report = await run(scorer=scorer)
    assert len(grader.requests) == 30  # Ten answers are the same from both flows.
    assert (report["plain"].score, report["plain"].usage.requests) == (0.5, 20)
    assert report["plain"].judge_usage.requests == 20
    assert [row["reason"] for row in report.rows("plain")][:2] == ["Sound.", "Negative."]
    await run(scorer=judge("Another rubric.", model=grader))
    assert (len(grader.requests), len(model.requests)) == (60, 40)


@pytest.mark.parametrize("whose", ["the evaluation's", "the agent's"])
async def test_a_model_call_in_any_scorer_is_budgeted_and_recorded(run, whose):
    model = Model(lambda request: '{"reason": "Fine.", "passed": true}')
    polite = judge("It is polite.")
    run = partial(run, {"f": plain}, sums(5), lambda item, result: polite(item, result))
    budget = Budget(requests=7)
    own = whose == "the agent's"
    with pytest.raises(BudgetError):
        await run(agent=Agent(None, model, budget=budget if own else None), budget=None if own else budget)
    assert len(model.requests) == 7
    for _ in range(2):
        score = (await run(agent=Agent(None, model)))["f"]
    assert (len(model.requests), score.usage.requests, score.judge_usage.requests) == (10, 5, 5)


@pytest.mark.parametrize("limit", [{"requests": 7}, {"tokens": 40}], ids=str)
async def test_a_sync_scorers_calls_are_budgeted_and_recorded_too(run, limit):
    model = Model(lambda _: "0")
    run = partial(run, {"f": plain}, sums(5), agent=Agent(None, model))

    def scorer(item, result):
        return Agent(None, model).ask_sync(f"Is {result} right?") == "0"

    with pytest.raises(BudgetError):
        await run(scorer, budget=Budget(**limit))
    assert len(model.requests) < 10
    assert [(await run(scorer))["f"].judge_usage.requests for _ in range(2)] == [5, 5]
    assert len(model.requests) == 10


async def test_an_outage_behind_a_fallback_or_inside_a_tool_gives_no_score(run):
    def search() -> str:
        raise ConnectionError("reset")

    first = Model(lambda _: ProviderError("down", status=503), name="first")
    first.fallback = [Model(lambda _: "0", name="second")]
    assert (await run({"f": plain}, sums(1), agent=Agent(None, first)))["f"].unscored == 1
    model = ScriptedModel(lambda m: "0" if m[-1].role == "tool" else ToolCall("c", "search", {}))
    for each in (search, tool(search, repeatable=True)):
        assert (await run({"f": plain}, sums(1), agent=Agent(None, model, tools=[each])))["f"].unscored == 1


async def test_an_item_that_a_judge_cannot_grade_is_unscored_and_is_tried_again(run):
    refusing = [True]

    def grade(request):
        is_refused = refusing and "3 + 3" in request.messages[0].text
        return "I can't." if is_refused else '{"reason": "Fine.", "passed": true}'

    grader = Model(grade, name="judge")
    run = partial(run, {"f": plain}, scorer=judge("It is right.", grader))
    report = await run()
    assert (report["f"].score, report["f"].unscored, report["f"].failed) == (1, 1, 0)
    assert list(report.rows())[3]["reason"].startswith("InvalidOutputError")
    refusing.clear()
    before = len(grader.requests)
    assert ((await run())["f"].unscored, len(grader.requests)) == (0, before + 1)


async def test_a_flow_that_always_fails_never_wins(run):
    async def crash(agent, item):
        raise RuntimeError("boom")

    report = await run({"careful": careful, "crash": crash}, scorer=lambda item, result: -item["answer"])
    assert (report["crash"].score, report.compare("crash", "careful").verdict) == (-38, "worse")


@pytest.mark.parametrize(
    "error",
    [RateLimitError("slow"), ProviderError("down", status=503), ProviderError("lost", retryable=True)],
    ids=str,
)
async def test_an_outage_gives_no_score_and_no_verdict_and_the_next_run_mends_it(run, error):
    down = set()

    def reply(request):
        text = request.messages[-1].text
        number = int(text.split()[0])
        return error if "carefully" in text and number in down else 2 * number * ("carefully" in text)

    model = Model(lambda request: said if isinstance(said := reply(request), Exception) else str(said))
    run = partial(run, agent=Agent(None, model))
    down.update({1, 2, 3})
    report = await run()
    pair = report.compare("careful", "plain")
    assert (report["careful"].score, report["careful"].unscored, report["careful"].failed) == (1, 3, 0)
    assert (pair.verdict, pair.unscored, pair.wins) == ("undecided", 3, 16) and "no verdict" in str(report)
    down.remove(1)
    assert (await run()).compare("careful", "plain").verdict == "better"
    assert len(model.requests) == 43


async def test_an_outage_that_a_flow_swallows_counts_unless_its_own_retry_gets_the_reply(run):
    async def persistent(agent, item):
        with suppress(RateLimitError):
            return await plain(agent, item)
        return await plain(agent, item)

    vote = Agent(None, ScriptedModel([RateLimitError("slow"), "0", "0"]))
    assert (await run({"f": SelfConsistency(3, plain)}, sums(1), agent=vote))["f"].unscored == 1
    twice = Agent(None, ScriptedModel([RateLimitError("slow"), "0"]))
    for _ in range(2):
        assert (await run({"f": persistent}, sums(1), agent=twice))["f"].score == 1


async def test_a_timeout_during_an_outage_is_not_the_flows_failure(run):
    model = Model(lambda _: ProviderError("down", status=503, retry_after=60))
    model.max_retries = 3
    score = (await run({"f": plain}, sums(1), agent=Agent(None, model), timeout=0.2))["f"]
    assert (score.unscored, score.failed) == (1, 0) and math.isnan(score.score)


async def test_a_wrong_model_name_stops_the_evaluation_and_is_not_kept(run):
    errors = [ProviderError("HTTP 404: no such model", status=404)]
    agent = Agent(None, Model(lambda _: errors[0] if errors else "0"))
    with pytest.raises(ProviderError, match="no such model"):
        await run(agent=agent, concurrency=1)
    assert len(agent.model.requests) < 20
    errors.clear()
    assert (await run(agent=agent))["plain"].score == 0.05


async def test_a_simulated_users_cost_is_kept_apart(run):
    async def talk(agent, item):
        with apart():
            question = await Agent("You are a customer.", agent.model).ask(item["question"])
        await agent.ask(question)
        return await agent.ask(question)

    agent = Agent(None, Model(lambda _: "0"))
    for _ in range(2):
        score = (await run({"talk": talk}, sums(3), agent=agent))["talk"]
        assert (score.usage.requests, score.judge_usage.requests, len(agent.model.requests)) == (6, 3, 9)


@asyncio_only
async def test_equal_flows_with_outages_at_random_rarely_get_a_verdict(run, tmp_path):
    await run(items=sums(60))
    path = tmp_path / "runs/results.jsonl"
    header = path.read_text().split("\n")[0]
    draw = random.Random(0)

    def simulated(flow, chance, outage_rate):
        if draw.random() < outage_rate:
            return {"flow": flow, "outage": "429", "usage": {}}
        return {
            "flow": flow,
            "result": "",
            "usage": {},
            "scores": {"number('answer')": draw.random() < chance},
        }

    verdicts = 0
    for _ in range(500):
        rates = {"plain": draw.random() / 20, "careful": draw.random() / 8}
        lines = [header]
        for index in range(60):
            chance = draw.random()
            runs = [simulated(flow, chance, rate) for flow, rate in rates.items()]
            lines.append(json.dumps({"index": index, "runs": runs}))
        path.write_text("\n".join(lines))
        verdicts += Report.load(path.parent).compare("careful", "plain").verdict != "undecided"
    assert 0 < verdicts <= 0.06 * 500
