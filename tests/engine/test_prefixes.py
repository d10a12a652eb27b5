"""A prefix that calls share is paid for once, against a server that bills by the providers' rules."""

import random
import threading

import anyio
import pytest

from espy import (
    Agent,
    Budget,
    File,
    Message,
    Price,
    ProviderError,
    ProviderTool,
    ToolCall,
    Usage,
    run_together,
    tool,
)
from espy._layers import prefix
from espy.batch import run_batch
from espy.flows import SelfConsistency, fan_out
from tests.billing import Billing
from tests.loopback import STALL, Raw, Reply

LONG = "word " * 2000
CLAUDE = "anthropic:claude-sonnet-5"
MARKED = [CLAUDE, "openai:gpt-6.2", "openai-chat:gpt-6-luna"]
QUESTIONS = [f"Question {number}: {'why ' * 20}" for number in range(4)]
HISTORY = [Message("user", LONG), Message("assistant", "I have read it.")]


@pytest.fixture(autouse=True)
def _endless_patience(monkeypatch):
    """On a busy machine, a leader would seem to have stalled."""
    monkeypatch.setattr(prefix, "PATIENCE", 600)


@pytest.fixture
def billing(server):
    server.respond = Billing(begins=0.03, ends=0.04)
    return server.respond


@tool(repeatable=True)
def look() -> str:
    """Look around."""
    return "a wall " * 50


def agent_on(server, spec=CLAUDE, system="Be brief.", messages=(), **options):
    agent = Agent(system, server.model(spec, **options))
    agent.messages.extend(messages)
    return agent


def assert_paid_once(billing):
    """One call read nothing, and all the others read the long part."""
    first, *others = sorted(bill.read for bill in billing.bills)
    assert first == 0
    assert others and min(others) >= 2500


@pytest.mark.parametrize("spec", [*MARKED, "openai:gpt-5.4"])
async def test_a_vote_pays_for_its_prompt_once(server, billing, spec):
    agent = agent_on(server, spec)
    await agent.do_action(SelfConsistency(4), prompt=LONG)
    assert_paid_once(billing)
    assert agent.usage.cached_tokens == sum(bill.read for bill in billing.bills)
    # An unknown server on Chat Completions may send no usage with a stream.
    is_watched = not spec.startswith(("openai-chat", "openrouter"))
    assert [request.stream for request in server.requests] == [is_watched, False, False, False]


async def test_usage_says_what_the_cache_saved(server, billing):
    agent = agent_on(server, price=Price(input=4, output=20, cached=0.4, cache_write=5))
    await agent.ask(LONG)
    assert agent.usage.cache_savings < 0
    agent.model = server.model(CLAUDE, price=agent.model.price)
    await agent.do_action(SelfConsistency(3), prompt="Sure?")
    saved = agent.usage.input_tokens * (1 - billing.share) * 4 / 1e6
    assert agent.usage.cache_savings == pytest.approx(saved)
    stored = Usage.from_dict(agent.usage.to_dict())
    assert (stored + agent.usage + Usage(requests=1, cost=1.0)).cache_savings == pytest.approx(2 * saved)
    assert (stored + Usage(requests=1, cached_tokens=5, cost=1.0)).cache_savings is None


@pytest.mark.parametrize("spec", MARKED)
async def test_branches_share_their_history_and_pay_no_premium_for_their_questions(server, billing, spec):
    await fan_out(agent_on(server, spec, messages=HISTORY), Agent.ask, QUESTIONS)
    assert_paid_once(billing)
    assert [bill.written for bill in billing.bills] == [billing.bills[1].read, 0, 0, 0]


@pytest.mark.parametrize("spec", MARKED)
async def test_a_batch_pays_for_its_system_prompt_once(server, billing, spec, tmp_path):
    async def answer(agent, item):
        return await agent.ask(item)

    agent = agent_on(server, spec, system=LONG)
    await run_batch(answer, QUESTIONS, tmp_path / "out.jsonl", agent=agent, concurrency=3, progress=False)
    assert_paid_once(billing)
    assert not any(bill.written for bill in billing.bills[1:])


@pytest.mark.parametrize("spec", MARKED)
async def test_forks_that_queue_for_a_budget_have_their_shared_part_marked(server, billing, spec):
    async def ask(fork, question):
        fork.messages.extend(HISTORY)  # They did not part here, so only the queue shows that this is shared.
        await fork.ask(question)

    agent = agent_on(server, spec)
    agent.budget = Budget(concurrency=1)
    await fan_out(agent, ask, QUESTIONS)
    assert_paid_once(billing)
    assert [bill.written for bill in billing.bills] == [billing.bills[1].read, 0, 0, 0]


async def test_long_documents_that_are_asked_about_once_are_not_cached(server, billing):
    await fan_out(agent_on(server), Agent.ask, [question + LONG for question in QUESTIONS])
    assert billing.share == 1


async def test_branches_are_cached_once_one_of_them_has_gone_on(server, billing):
    async def ask_twice(fork, question):
        await fork.ask(question + LONG)
        await fork.ask("Are you sure?")

    agent = agent_on(server)
    await fan_out(agent, ask_twice, QUESTIONS[:2])
    billing.bills.clear()
    await fan_out(agent, ask_twice, QUESTIONS[2:])
    assert sum(bill.read > 2500 for bill in billing.bills) == 2


async def test_branches_with_tools_read_their_own_questions_again(server, billing):
    billing.reply = lambda request: "ok" if "wall" in request.text else Reply(tool_calls=[("look", {})])
    agent = Agent(None, server.model(CLAUDE), tools=[look])
    await fan_out(agent, Agent.ask, [question + LONG for question in QUESTIONS[:2]])
    assert sum(bill.read > 2500 for bill in billing.bills) == 2


async def test_files_and_the_providers_own_tools_are_shared_too(server, billing):
    agent = Agent(None, server.model(CLAUDE), tools=[ProviderTool("web_search", max_uses=2)])
    agent.messages.push(["Read this.", File(LONG.encode(), "text/plain", "notes.txt")])
    await fan_out(agent, Agent.ask, QUESTIONS[:2])
    assert_paid_once(billing)


async def test_only_the_leader_is_streamed_on_gemini(server):
    server.respond = lambda request: "ok"
    assert await fan_out(agent_on(server, "gemini", system=LONG * 2), Agent.ask, QUESTIONS[:2]) == ["ok"] * 2
    assert [request.stream for request in server.requests] == [True, False]


async def test_separate_agents_find_what_they_share(server, billing):
    model = server.model(CLAUDE)

    async def ask(question):
        agent = Agent(None, model)
        agent.messages.push(LONG)
        await agent.ask(question)

    await run_together(lambda each=each: ask(each) for each in QUESTIONS)
    assert_paid_once(billing)


async def test_forks_that_run_one_after_another_share_their_history(server, billing):
    agent = agent_on(server, messages=HISTORY)
    for question in QUESTIONS[:3]:
        await agent.fork().ask(question)
    assert_paid_once(billing)


@pytest.mark.parametrize("spec", MARKED)
async def test_a_plain_conversation_reads_each_turn_again_and_is_not_streamed(server, billing, spec):
    agent = agent_on(server, spec)
    for prompt in (LONG, "And?", "So?"):
        await agent.ask(prompt)
    assert [bill.read for bill in billing.bills] == [0, billing.bills[0].tokens, billing.bills[1].tokens]
    assert not any(request.stream for request in server.requests)


async def test_a_long_history_that_was_edited_is_taken_for_cold(server, billing):
    agent = agent_on(server, messages=[Message("user", f"{number} {'word ' * 30}") for number in range(80)])
    await agent.ask("Hello")
    agent.messages[0] = Message("user", "Something else.")
    await agent.ask("And?")
    assert "cache_control" not in str(server.requests[-1].messages)  # Nothing in it can be read back.
    await agent.ask("So?")
    assert "cache_control" in str(server.requests[-1].messages)


async def test_followers_go_when_the_reply_begins_even_if_it_begins_with_thinking(server):
    all_came = threading.Event()

    def respond(request):
        if len(server.requests) == 3:
            all_came.set()
        return Reply([all_came, "ok"], reasoning="Hmm.")

    server.respond = respond
    with anyio.fail_after(60):
        assert await fan_out(agent_on(server, system=LONG), Agent.ask, QUESTIONS[:3]) == ["ok"] * 3


@pytest.mark.parametrize("case", ["short", "no stagger", "no marks", "cached"])
async def test_calls_go_together_when_waiting_would_save_nothing(server, case):
    options = {"no stagger": {"stagger": False}, "no marks": {"extra_body": {"cache_control": None}}}
    agent = agent_on(server, system="Be brief." if case == "short" else LONG, **options.get(case, {}))
    if case == "cached":
        server.reply("ok")
        await agent.ask("Hello")
    together = threading.Barrier(3, timeout=30)
    server.respond = lambda request: str(together.wait())
    assert sorted(await fan_out(agent, Agent.ask, QUESTIONS[:3])) == ["0", "1", "2"]
    assert ("cache_control" in str(server.requests[-1].body)) == (case != "no marks")


async def test_a_follower_takes_over_from_a_leader_that_fails(server, billing):
    server.error(400, "no")
    results = await fan_out(agent_on(server, system=LONG), Agent.ask, QUESTIONS, return_exceptions=True)
    assert sum(isinstance(result, ProviderError) for result in results) == 1
    assert_paid_once(billing)


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_leader_that_stalls_or_is_cancelled_strands_nobody(server, billing, monkeypatch, cancelled):
    monkeypatch.setattr(prefix, "PATIENCE", 600 if cancelled else 0)
    server.raw(STALL, status=None)
    agent = agent_on(server, system=LONG)
    leading = anyio.CancelScope()

    async def lead():
        with leading:
            await agent.fork().ask("First")

    async with anyio.create_task_group() as group:
        group.start_soon(lead)
        while not server.requests:
            await anyio.sleep(0.005)
        if cancelled:
            leading.deadline = anyio.current_time() + 0.05
        assert await fan_out(agent, Agent.ask, QUESTIONS) == ["ok"] * 4
        leading.cancel()


async def test_a_follower_that_is_cancelled_costs_its_budget_nothing(server):
    server.respond = lambda request: Raw([STALL], None)
    agent = agent_on(server, system=LONG)
    agent.budget = Budget(requests=4)
    async with anyio.create_task_group() as group:
        group.start_soon(fan_out, agent, Agent.ask, QUESTIONS)
        while not server.requests:
            await anyio.sleep(0.005)
        group.cancel_scope.cancel()
    assert agent.budget.spent.requests == len(server.requests) == 1
    server.respond = lambda request: "ok"
    assert await fan_out(agent, Agent.ask, QUESTIONS[:3]) == ["ok"] * 3


async def test_every_mark_has_the_users_lifetime(server, billing):
    agent = agent_on(server, system=LONG, messages=HISTORY, extra_body={"cache_control": {"ttl": "1h"}})
    await agent.fork().ask("Why?")
    sent = str(server.requests[0].body)
    assert sent.count("cache_control") == sent.count("{'type': 'ephemeral', 'ttl': '1h'}") == 3


@pytest.mark.parametrize("field", ["prompt_cache_breakpoint", "stream"])
async def test_a_server_that_refuses_a_mark_or_the_stream_is_asked_without_it(server, field):
    refusal = Raw([b'{"error": {"message": "Unsupported parameter: %b"}}' % field.encode()], 400)
    server.respond = lambda request: refusal if f"'{field}'" in str(request.body) else "ok"
    agent = agent_on(server, "openai:gpt-6-luna", system=LONG, max_retries=0)
    assert await fan_out(agent, Agent.ask, QUESTIONS) == ["ok"] * 4
    assert len(server.requests) <= 8  # Those that go before the first success may each be refused once.
    server.requests.clear()
    agent.system = f"Another. {LONG}"
    assert await fan_out(agent, Agent.ask, QUESTIONS) == ["ok"] * 4
    assert len(server.requests) == 4


async def test_marks_leave_signed_thinking_in_place(server):
    server.respond = lambda request: Reply("ok", reasoning="Hmm.")
    agent = agent_on(server, system=LONG)
    await agent.ask("Hello")
    await agent.fork().ask("Why?")
    thinking, text = server.requests[-1].messages[1]["content"]
    assert thinking["signature"] and "cache_control" not in thinking
    assert "cache_control" in text


def random_message(draw, number):
    call = ToolCall(draw.choice(["a", "b", "not legal"]), "look")
    return draw.choice(
        [
            Message(draw.choice(["user", "assistant", "system"]), draw.choice([f"text {number}", ""])),
            Message("user", [f"one {number}", "two"]),
            Message("assistant", tool_calls=[call]),
            Message("tool", f"result {number}", tool_call_id=call.id),
        ]
    )


@pytest.mark.parametrize("spec", MARKED)
async def test_any_history_is_marked_so_that_its_branches_read_it(server, spec):
    draw = random.Random(spec)
    server.validate = spec == CLAUDE  # OpenAI's spec is slow to check, and the other tests do that.
    for _ in range(12):
        server.respond = billing = Billing()
        messages = [random_message(draw, number) for number in range(draw.randrange(8))]
        messages.insert(draw.randint(0, len(messages)), Message("user", LONG))
        await fan_out(agent_on(server, spec, messages=messages), Agent.ask, QUESTIONS[:2])
        assert_paid_once(billing)
        assert billing.bills[0].written == billing.bills[1].read
