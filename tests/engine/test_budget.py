import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from espy import (
    ActionTimeoutError,
    Agent,
    Budget,
    BudgetError,
    DeadlockError,
    EmbeddingModel,
    IncompleteReplyError,
    Message,
    ModelEnd,
    ModelStart,
    Price,
    ProviderError,
    Token,
    ToolCall,
    Usage,
    estimate_tokens,
    stream_completion,
)
from espy.flows import fan_out
from espy.testing import ScriptedModel
from tests.flows.helpers import Gate, ticks
from tests.loopback import KEY, WIRES, Reply

PRICE = Price(input=1, output=4)


class Metered:
    """A model that reports the usage that it is told to, and knows how many calls it has in flight."""

    name = "metered"

    def __init__(self, input=10, output=90, *, wait=lambda: ticks(3), price=None, **params):
        self.input, self.output, self.wait, self.price, self.params = input, output, wait, price, params
        self.limits, self.flying, self.most = [], 0, 0
        self.lock = threading.Lock()

    async def complete(self, request):
        limit = request.params.get("max_tokens")
        with self.lock:
            self.limits.append(limit)
            self.flying += 1
            self.most = max(self.most, self.flying)
        try:
            await self.wait()
        finally:
            with self.lock:
                self.flying -= 1
        usage = Usage(requests=1, input_tokens=self.input, output_tokens=min(self.output, limit or math.inf))
        return Message("assistant", "one two", usage=usage)

    async def stream(self, request):
        yield "one "
        reply = await self.complete(request)
        yield "two"
        yield reply


async def ask_all(agent, count):
    """How many of `count` forks got an answer. The rest must have been told that the budget ran out."""
    with anyio.fail_after(20):
        results = await fan_out(agent, Agent.ask, ["Say something, please."] * count, return_exceptions=True)
    assert all(isinstance(result, str | BudgetError) for result in results), results
    return sum(isinstance(result, str) for result in results)


# Limits


@pytest.mark.parametrize("limit", [0, 1, 7, 30])
@pytest.mark.parametrize("concurrency", [None, 3])
async def test_requests_is_exact(limit, concurrency):
    agent = Agent(None, Metered(), budget=Budget(requests=limit, concurrency=concurrency))
    assert await ask_all(agent, 30) == len(agent.model.limits) == agent.budget.spent.requests == limit


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("params", [{}, {"max_tokens": 90}])
async def test_thirty_forks_under_a_thousand_tokens_spend_about_a_thousand(server, wire, params):
    def respond(request):
        (limit,) = (n for name, n in request.body.items() if name.startswith("max_"))
        return Reply("ok", usage=(10, min(limit - 1, 90)))  # A reply that fills its limit counts as cut off.

    server.respond = respond
    agent = Agent(None, server.model(wire, **params), budget=Budget(tokens=1000))
    assert await ask_all(agent, 30) == len(server.requests) == 10
    assert 950 <= agent.usage.total_tokens == agent.budget.spent.total_tokens <= 1000


async def test_max_tokens_is_lowered_to_what_is_unspent():
    agent = Agent(None, Metered(output=4000), budget=Budget(tokens=6000))
    assert await ask_all(agent, 3) == 2
    first, second = agent.model.limits
    assert first == 4096
    assert 1990 - 20 < second < 1990


async def test_a_budget_that_counts_no_tokens_leaves_max_tokens_alone():
    agent = Agent(None, Metered(), budget=Budget(requests=1, concurrency=1))
    await agent.ask("?")
    assert agent.model.limits == [None]


async def test_the_overshoot_is_one_estimates_error_however_many_forks_run():
    prompt = "1 2 3 4 " * 50  # A token a byte, where the estimate is a token for four.
    agent = Agent(None, Metered(input=400, output=10, max_tokens=10), budget=Budget(tokens=4300))
    await fan_out(agent, Agent.ask, [prompt] * 50, return_exceptions=True)
    assert 4300 < agent.usage.total_tokens <= 4300 + 400 - estimate_tokens(prompt)
    assert agent.model.most > 1


async def test_a_prompt_that_cannot_fit_is_never_sent_and_a_smaller_one_still_is():
    agent = Agent(None, Metered(), budget=Budget(tokens=200))
    with pytest.raises(BudgetError, match=r"Budget\(tokens=200\) has run out: 200 tokens left"):
        await agent.ask("word " * 1000)
    assert (agent.model.limits, list(agent.messages)) == ([], [])
    assert await agent.ask("Short.")


async def test_a_typed_value_that_the_budget_cut_off_blames_the_budget():
    agent = Agent(None, ScriptedModel(['{"value": [' + "1, " * 500 + "1]}"]), budget=Budget(tokens=200))
    with pytest.raises(BudgetError) as caught:
        await agent.ask("?", output=list[int])
    assert isinstance(caught.value, IncompleteReplyError)


@pytest.mark.parametrize("limits", [{"tokens": 10**6}, {"usd": 5}, {"requests": 100}, {"concurrency": 100}])
async def test_a_budget_with_plenty_left_does_not_serialise_its_forks(limits):
    agent = Agent(None, Metered(wait=Gate(100).wait, price=PRICE), budget=Budget(**limits))
    assert await ask_all(agent, 100) == agent.model.most == 100


async def test_a_call_waits_for_a_reservation_in_its_way_and_is_not_refused():
    agent = Agent(None, Metered(), budget=Budget(tokens=10_000))
    assert await ask_all(agent, 15) == 15
    assert agent.model.most == 2


async def test_concurrency_is_reached_and_never_passed_and_the_queue_keeps_its_order():
    asked = []

    async def reply(messages):
        asked.append(int(messages[-1].text))
        return "ok"

    agent = Agent(None, Metered(), budget=Budget(concurrency=4))
    assert (await ask_all(agent, 50), agent.model.most) == (50, 4)
    agent.model = ScriptedModel(reply)
    await fan_out(agent, Agent.ask, map(str, range(50)))
    assert asked == list(range(50))


@pytest.mark.parametrize("params", [{}, {"max_tokens": 90}])
async def test_dollars_hold(params):
    agent = Agent(None, Metered(price=PRICE, **params), budget=Budget(usd=0.004))
    assert await ask_all(agent, 30) == 11  # A whole call costs $0.00037.
    assert 0.0039 < agent.budget.spent.cost <= 0.004


async def test_dollars_hold_at_a_published_price(server):
    server.respond = lambda request: Reply("ok", usage=(10, min(request.body["max_output_tokens"], 1000)))
    agent = Agent(None, server.model("openai:gpt-6-luna"), budget=Budget(usd=0.002))
    assert 0 < await ask_all(agent, 30) < 30
    assert 0.0019 < agent.usage.cost <= 0.002


async def test_a_free_model_fits_in_no_dollars():
    assert await ask_all(Agent(None, Metered(price=Price(0, 0)), budget=Budget(usd=0)), 5) == 5


async def test_dollars_with_no_known_price_is_an_error_that_says_how_to_give_one(server):
    budget = Budget(usd=1, requests=1, concurrency=1)
    with pytest.raises(ValueError, match=r"openai-chat:test.*price=Price\("):
        await Agent(None, server.model(), budget=budget).ask("?")
    assert server.requests == []

    server.reply("ok")
    assert await Agent(None, server.model(price=PRICE), budget=budget).ask("?") == "ok"


async def test_usage_from_elsewhere_can_be_charged():
    budget = Budget(requests=5)
    budget.charge(Usage(requests=3))
    assert await ask_all(Agent(None, Metered(), budget=budget), 5) == 2


@pytest.mark.parametrize(
    ("limits", "error"),
    [
        ({"requests": -1}, ValueError),
        ({"requests": True}, TypeError),
        ({"tokens": 1.5}, TypeError),
        ({"usd": "5"}, TypeError),
        ({"usd": math.nan}, ValueError),
        ({"concurrency": 0}, ValueError),
    ],
)
def test_a_wrong_limit_is_named(limits, error):
    with pytest.raises(error, match=next(iter(limits))):
        Budget(**limits)


async def test_an_infinite_dollar_limit_is_no_limit():
    assert await ask_all(Agent(None, Metered(price=PRICE), budget=Budget(usd=math.inf)), 5) == 5


# What shares a budget


def delegating(helper, budget, calls=5):
    asks = [ToolCall(id=f"c{n}", name="helper", args={"prompt": "?"}) for n in range(calls)]
    model = ScriptedModel(lambda messages: "done" if messages[-1].role == "tool" else asks)
    return Agent(None, model, tools=[helper.as_tool("helper")], budget=budget)


async def test_sub_agents_spend_their_callers_budget():
    helper = Agent(None, Metered())
    agent = delegating(helper, Budget(requests=4))
    with pytest.raises(BudgetError):
        await agent.ask("Go.")
    assert (len(helper.model.limits), agent.usage.requests) == (3, 4)


async def test_a_sub_agent_does_not_wait_for_its_callers_slot():
    helper = Agent(None, Metered())
    with anyio.fail_after(10):
        assert await delegating(helper, Budget(concurrency=1)).ask("Go.") == "done"
    assert (len(helper.model.limits), helper.model.most) == (5, 1)


async def test_a_sub_agents_own_budget_holds_as_well():
    helper = Agent(None, Metered(), budget=Budget(concurrency=2))
    agent = delegating(helper, Budget(requests=10))
    await agent.ask("Go.")
    assert (helper.model.most, helper.budget.spent.requests, agent.budget.spent.requests) == (2, 5, 7)


@pytest.mark.parametrize("swap", [False, True])
async def test_a_call_that_waits_for_one_budget_takes_no_room_in_another(swap):
    narrow, wide = Budget(concurrency=1), Budget(concurrency=1)
    narrow, wide = sorted([narrow, wide], key=id, reverse=swap)
    release = anyio.Event()
    busy = Agent(None, Metered(wait=release.wait), budget=narrow)
    outer = Agent(None, Metered(), budget=wide)

    with anyio.fail_after(5):
        async with anyio.create_task_group() as group:
            group.start_soon(busy.ask, "Holds the narrow one.")
            await ticks(5)
            group.start_soon(outer.fork().do_action, lambda _: busy.fork().ask("Needs both."))
            await ticks(5)
            await outer.ask("Needs only the wide one.")
            release.set()
    assert (narrow.spent.requests, wide.spent.requests) == (2, 2)


async def test_embeddings_inside_an_action_are_counted(server):
    embedder = EmbeddingModel("openai:test", base_url=server.url, api_key=KEY)
    agent = Agent(None, Metered(), budget=Budget(requests=1))
    await agent.do_action(lambda _: embedder.embed(["two words"]))
    assert agent.budget.spent.total_tokens == 2
    with pytest.raises(BudgetError):
        await agent.do_action(lambda _: embedder.embed(["more"]))


async def test_retries_are_requests(server):
    for _ in range(3):
        server.error(503)
    agent = Agent(None, server.model(max_retries=9), budget=Budget(requests=1))
    with pytest.raises(BudgetError):
        await agent.ask("?")
    assert len(server.requests) == 1


async def test_a_refused_request_costs_no_tokens_and_its_fallback_is_counted(server):
    server.error(503)
    server.reply("spare", usage=(10, 5))
    model = server.model(max_retries=0, fallback=server.model("anthropic"))
    agent = Agent(None, model, budget=Budget(requests=2, tokens=100))

    assert await agent.ask("?") == "spare"

    assert (agent.budget.spent.requests, agent.budget.spent.total_tokens) == (2, 15)
    assert server.requests[1].body["max_tokens"] < 100
    with pytest.raises(BudgetError):
        await agent.ask("?")


async def test_a_fallback_is_no_way_round_a_budget(server):
    server.error(503)
    model = server.model(max_retries=0, fallback=server.model("anthropic"))
    with pytest.raises(BudgetError):
        await Agent(None, model, budget=Budget(requests=1)).ask("?")
    assert len(server.requests) == 1


async def test_a_fallback_is_charged_at_its_own_price(server):
    server.error(503)
    server.reply("spare", usage=(10, 5))
    model = server.model(max_retries=0, price=PRICE, fallback=server.model(price=Price(100, 200)))
    agent = Agent(None, model, budget=Budget(usd=0.01))
    await agent.ask("?")
    assert server.requests[1].body["max_tokens"] < 50
    assert agent.budget.spent.cost == pytest.approx(0.002)


async def test_a_call_that_waits_to_retry_gives_up_its_slot(server):
    server.error(503)
    server.respond = lambda request: "ok"
    assert await fan_out(Agent(None, server.model(), budget=Budget(concurrency=1)), Agent.ask, ["a", "b"])
    assert [request.text for request in server.requests] == ["a", "b", "a"]


@pytest.mark.parametrize("how", ["no usage", "reset", "timeout"])
async def test_a_call_that_ran_and_gave_no_count_costs_its_reservation(server, how):
    agent = Agent(None, server.model(max_tokens=500, max_retries=0), budget=Budget(tokens=10_000))
    if how == "no usage":
        server.reply("ok", usage=None)
        await agent.ask("?")
    else:
        server.reset() if how == "reset" else server.stall()
        with pytest.raises(ProviderError if how == "reset" else ActionTimeoutError):
            await agent.ask("?", timeout=0.2 if how == "timeout" else None)
    assert agent.budget.spent.requests == 1
    assert 500 < agent.budget.spent.total_tokens < 700


# Nothing waits for ever

tight = pytest.mark.parametrize("limits", [{"concurrency": 1}, {"tokens": 1000}])


@tight
async def test_a_call_cancelled_in_the_queue_costs_nothing_and_blocks_nobody(limits):
    release = anyio.Event()
    agent = Agent(None, Metered(wait=release.wait), budget=Budget(**limits))
    async with anyio.create_task_group() as group:
        group.start_soon(agent.fork().ask, "first")
        await ticks(5)
        with pytest.raises(ActionTimeoutError):
            await agent.fork().ask("gives up", timeout=0.01)
        group.start_soon(agent.fork().ask, "last")
        release.set()
    assert (agent.budget.spent.requests, agent.budget.spent.total_tokens) == (2, 200)


@tight
@pytest.mark.parametrize("pieces_read", [0, 1])
async def test_an_abandoned_stream_blocks_nobody_and_loses_nothing(limits, pieces_read):
    agent = Agent(None, Metered(), budget=Budget(**limits))
    stream = await agent.fork().do_action(stream_completion, prompt="?")
    read = [await anext(stream) for _ in range(pieces_read)]

    assert await ask_all(agent, 3) == 3

    assert read + [piece async for piece in stream] == ["one ", "two"]
    assert agent.budget.spent.total_tokens == 400


async def test_a_closed_stream_gives_back_its_slot():
    agent = Agent(None, Metered(), budget=Budget(concurrency=1))
    async with await agent.do_action(stream_completion, prompt="?") as stream:
        await anext(stream)
    assert (await ask_all(agent, 1), agent.budget.spent.requests) == (1, 2)


def test_a_stream_left_open_when_its_loop_ends_blocks_nobody():
    agent = Agent(None, Metered(), budget=Budget(concurrency=1))

    async def abandon():
        await anext(stream := await agent.fork().do_action(stream_completion, prompt="?"))
        return stream

    kept = anyio.run(abandon)
    assert agent.ask_sync("?", timeout=5) == "one two"
    assert kept.text == "one "


@pytest.mark.parametrize("event", [ModelStart, Token, ModelEnd])
@pytest.mark.parametrize("limits", [{"concurrency": 1}, {"concurrency": 2, "tokens": 100_000}])
async def test_a_listeners_calls_share_their_calls_slot(event, limits):
    agent, judge = Agent(None, Metered(), budget=Budget(**limits)), Agent(None, Metered())
    agent.on(event, lambda _: judge.fork().ask("Is this fine?"))

    assert await ask_all(agent, 5) == 5

    assert len(judge.model.limits) == (10 if event is Token else 5)
    assert agent.budget.spent.requests == 5 + len(judge.model.limits)
    assert judge.model.most <= limits["concurrency"]


async def test_a_listener_that_its_own_call_leaves_no_tokens_for_is_refused_and_does_not_wait():
    agent, judge = Agent(None, Metered(), budget=Budget(tokens=1000)), Agent(None, Metered())
    agent.on(Token, lambda _: judge.ask("Is this fine?"))
    assert await ask_all(agent, 3) == 0
    assert agent.budget.spent.total_tokens <= 1000


@pytest.mark.parametrize("swap", [False, True])
async def test_a_listener_can_use_an_agent_that_a_queued_call_is_waiting_to_use(swap):
    mine, theirs = sorted([Budget(concurrency=1), Budget(concurrency=1)], key=id, reverse=swap)
    agent, judge = Agent(None, Metered(), budget=mine), Agent(None, Metered(), budget=theirs)

    async def consult(_):
        await ticks(5)
        return await judge.fork().ask("?")

    async def branch(fork, listens):
        return await (fork.ask("?", listeners=[(Token, consult)]) if listens else consult(fork))

    with anyio.fail_after(5):
        assert await fan_out(agent, branch, [True, False]) == ["one two"] * 2


async def test_listeners_that_each_need_the_others_slot_do_not_wait_for_ever():
    one, other = (Agent(None, Metered(), budget=Budget(concurrency=1)) for _ in range(2))

    async def branch(_, pair):
        async def consult(_):
            await ticks(5)
            await pair[1].fork().ask("?")

        return await pair[0].fork().ask("?", listeners=[(Token, consult)])

    with anyio.fail_after(5):
        results = await fan_out(Agent(None, Metered()), branch, [(one, other), (other, one)])
    assert results == ["one two"] * 2


async def test_a_listener_that_fans_out_has_one_slot_to_share():
    agent, judge = Agent(None, Metered(), budget=Budget(concurrency=2)), Agent(None, Metered())
    agent.on(Token, lambda _: ask_all(judge, 10))
    await agent.ask("?")
    assert (len(judge.model.limits), judge.model.most) == (20, 2)


async def test_listeners_that_take_turns_on_one_agent_do_not_wait_for_each_others_tokens():
    agent, judge = Agent(None, Metered(), budget=Budget(tokens=10_000)), Agent(None, Metered())
    agent.on(Token, lambda _: judge.ask("Is this fine?"))
    assert await ask_all(agent, 4) == 4


async def test_a_listener_can_wait_for_an_agent_that_is_queueing_for_its_calls_slot():
    agent, judge = Agent(None, Metered(), budget=Budget(concurrency=1)), Agent(None, Metered())

    async def consult(_):
        await ticks(5)
        await judge.ask("From the listener.")

    async def branch(fork, who):
        return await (fork.ask("?", listeners=[(Token, consult)]) if who is None else who.ask("?"))

    with anyio.fail_after(5):
        assert await fan_out(agent, branch, [None, agent.fork(), judge]) == ["one two"] * 3


@pytest.mark.parametrize("limits", [{"requests": 25, "concurrency": 2}, {"tokens": 2500}])
def test_threads_share_a_budget_through_ask_sync(limits):
    agent = Agent(None, Metered(wait=lambda: anyio.sleep(0.001), max_tokens=90), budget=Budget(**limits))

    def ask(_):
        try:
            return bool(agent.fork().ask_sync("Say something, please.", timeout=20))
        except BudgetError:
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(ask, range(60))) == 25
    assert 2490 <= agent.budget.spent.total_tokens <= 2500
    assert agent.model.most <= limits.get("concurrency", 8)


@tight
async def test_ask_sync_refuses_to_wait_for_a_call_on_the_loop_that_it_blocks(limits):
    agent = Agent(None, Metered(), budget=Budget(**limits))
    stream = await agent.fork().do_action(stream_completion, prompt="?")
    await anext(stream)

    with pytest.raises(DeadlockError, match="ask_sync"):
        agent.ask_sync("?", timeout=2)

    assert [piece async for piece in stream] == ["two"]
    assert agent.ask_sync("?") == "one two"


async def test_ask_sync_does_not_queue_behind_calls_on_the_loop_that_it_blocks():
    agent = Agent(None, Metered(), budget=Budget(concurrency=1))

    async def branch(fork, first):
        answer = await fork.ask("?")
        return fork.ask_sync("And?", timeout=2) if first else answer

    assert await fan_out(agent, branch, [True, False, False]) == ["one two"] * 3


class Storm:
    """A model with random sizes, delays and failures, which keeps its own count of what it served."""

    name, price = "storm", PRICE

    def __init__(self, rng):
        self.rng, self.params = rng, rng.choice([{}, {"max_tokens": 20}, {"max_tokens": 200}])
        self.requests = self.tokens = self.usd = self.flying = self.most = self.worst_error = 0

    async def stream(self, request):
        rng, size = self.rng, sum(len(message.text) for message in request.messages)
        self.requests += 1
        if rng.random() < 0.1:
            raise ProviderError("refused", status=503)
        used = rng.randint(size // 4, size), rng.randint(1, request.params.get("max_tokens", 300))
        usage = Usage(requests=1, input_tokens=used[0], output_tokens=used[1], cost=PRICE)
        self.tokens, self.usd = self.tokens + usage.total_tokens, self.usd + usage.cost
        self.worst_error = max(self.worst_error, usage.input_tokens - estimate_tokens(request.messages))
        counted = request.messages[-1].text != "from a listener"
        self.flying += counted
        self.most = max(self.most, self.flying)
        try:
            for piece in "ab":
                await ticks(rng.randrange(6))
                yield piece
            if rng.random() < 0.1:
                raise ProviderError("dropped")
            yield Message("assistant", "ab", usage=usage if rng.random() < 0.9 else None)
        finally:
            self.flying -= counted

    async def complete(self, request):
        return [item async for item in self.stream(request)][-1]


def random_budget(rng):
    limits = {
        "requests": rng.randrange(60),
        "tokens": rng.randrange(20_000),
        "usd": rng.random() * 0.05,
        "concurrency": rng.randint(1, 5),
    }
    return Budget(**{name: limit for name, limit in limits.items() if rng.random() < 0.5})


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 120), marks=pytest.mark.soak)], ids=str)
async def test_any_fan_out_order_failure_and_cancellation_keeps_the_limits_and_ends(seeds):
    for seed in seeds:
        await weather(seed)


async def weather(seed):
    rng = random.Random(seed)
    agent = Agent(None, Storm(rng), budget=random_budget(rng))
    helpers = [Agent(None, agent.model, budget=random_budget(rng)) for _ in range(2)]

    async def cancel(scope):
        await ticks(rng.randrange(30))
        scope.cancel()

    async def branch(fork, level):
        prompt, kind = "x" * rng.randint(1, 400), rng.randrange(8)
        if kind == 0 and level < 2:
            await fan_out(fork, branch, [level + 1] * rng.randrange(6))
        elif kind == 1:
            async with anyio.create_task_group() as group:
                group.start_soon(cancel, group.cancel_scope)
                await fan_out(fork, Agent.ask, [prompt] * 2, return_exceptions=True)
        elif kind == 2:
            await rng.choice(helpers).fork().ask(prompt)
        elif kind == 3:
            listener = (Token, lambda _: rng.choice(helpers).fork().ask("from a listener"))
            await rng.choice([fork, helpers[0].fork()]).ask(prompt, listeners=[listener])
        elif kind == 4:
            stream = await fork.fork().do_action(stream_completion, prompt=prompt)
            await anext(stream)
        else:
            await fork.ask(prompt)

    with anyio.move_on_after(10) as patience:
        results = await fan_out(agent, branch, [0] * rng.randint(1, 40), return_exceptions=True)
    assert not patience.cancelled_caught, seed
    assert all(result is None or isinstance(result, BudgetError | ProviderError) for result in results), seed

    budget, served = agent.budget, agent.model
    assert served.requests == budget.spent.requests == agent.usage.requests, seed
    assert budget.requests is None or served.requests <= budget.requests, seed
    assert budget.concurrency is None or served.most <= budget.concurrency, seed
    assert budget.tokens is None or served.tokens <= budget.tokens + served.worst_error, seed
    assert budget.usd is None or served.usd <= budget.usd + (served.worst_error + 1e-6) / 1e6, seed
