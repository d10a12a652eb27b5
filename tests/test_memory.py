import functools
import gc
import random
import weakref

import anyio
import attrs
import pytest

from espy import (
    Agent,
    Budget,
    BudgetError,
    IncompleteReplyError,
    InvalidOutputError,
    Message,
    ModelStart,
    Paused,
    Price,
    ProviderError,
    RefusalError,
    Token,
    ToolCall,
    ToolContext,
    ToolStart,
    estimate_tokens,
    io_completion,
    journal,
    react,
    stream_completion,
    tool,
)
from espy.flows import Chain, SelfConsistency
from espy.memory import Forget, Summarize, Window
from espy.testing import ScriptedModel
from tests.billing import Billing
from tests.loopback import WIRES, Reply


def chat(turns):
    pairs = (("user", "question"), ("assistant", "answer"))
    return [Message(role, f"{word} {n}") for n in range(turns) for role, word in pairs]


def texts(messages):
    return [message.text for message in messages]


def asking(*ids, name="look"):
    return Message("assistant", tool_calls=[ToolCall(id, name) for id in ids])


def result(id, text="seen"):
    return Message("tool", text, tool_call_id=id)


def look() -> str:
    return "seen " * 40


def ok():
    return ScriptedModel(lambda messages: "ok")


def scribe():
    return ScriptedModel(lambda messages: "the gist")


def assert_paired(messages):
    calls = [call.id for message in messages for call in message.tool_calls]
    assert sorted(calls) == sorted(message.tool_call_id for message in messages if message.role == "tool")


def limits(tokens):
    return [Window(tokens), Summarize(tokens, keep=0, model=scribe())]


async def test_forget_drops_everything_before_the_prompt():
    agent = Agent("system", ok(), messages=chat(3), listeners=[Forget()])
    await agent.ask("new")
    assert texts(agent.model.requests[0].messages) == ["new"]
    assert texts(agent.messages) == ["new", "ok"]
    assert agent.system == "system"


async def test_forget_leaves_one_action_its_own_steps():
    agent = Agent(None, ok(), messages=chat(3), listeners=[Forget()])
    await agent.do_action(Chain("first", "second"))
    assert [texts(r.messages) for r in agent.model.requests] == [["first"], ["first", "ok", "second"]]


async def test_forget_leaves_the_last_exchange_to_an_action_without_a_prompt():
    agent = Agent(None, ok(), messages=chat(3), listeners=[Forget()])
    await agent.do_action(io_completion)
    assert texts(agent.model.requests[0].messages) == ["question 2", "answer 2"]


async def test_forget_keeps_no_old_message_alive():
    class Terse:
        name = "terse"

        async def complete(self, request):
            return Message("assistant", "ok")

        async def stream(self, request):
            yield await self.complete(request)

    agent, seen = Agent(None, Terse(), listeners=[Forget()]), []
    for turn in range(300):
        await (agent.ask(str(turn)) if turn % 2 else agent.do_action(Chain(str(turn))))
        seen += map(weakref.ref, agent.messages)
    gc.collect()
    assert sum(ref() is not None for ref in seen) <= 4


@pytest.mark.parametrize(
    "make", [Forget, functools.partial(Window, 1), functools.partial(Summarize, 1, 0, model=scribe())]
)
async def test_a_trigger_switches_it_on_for_one_call(make):
    agent = Agent(None, ok(), messages=chat(2), listeners=[make(trigger=0)])
    await agent.ask("plain")
    assert len(agent.messages) == 6
    await agent.ask("short", 0)
    assert "question 0" not in texts(agent.messages)
    size = len(agent.messages)
    await agent.ask("plain")
    assert len(agent.messages) == size + 2


@pytest.mark.parametrize("listener", [Forget(), *limits(1)], ids=type)
class TestEveryKind:
    async def test_a_failed_action_gets_its_messages_back(self, listener):
        agent = Agent(None, ScriptedModel([ProviderError("down")]), messages=chat(3), listeners=[listener])
        with pytest.raises(ProviderError):
            await agent.ask("new")
        assert "question 0" not in texts(agent.model.requests[0].messages)
        assert agent.messages == chat(3)

    async def test_a_paused_call_survives(self, listener):
        model = ScriptedModel([[ToolCall("a", "look"), ToolCall("b", "look")], "done"])
        agent = Agent(None, model, tools=[look], messages=chat(3), listeners=[listener])
        agent.on(ToolStart, lambda event: event.call.id == "b" and event.pause())
        with pytest.raises(Paused):
            await agent.ask("new")
        agent.messages.push("Explain the pause.", transient=True)
        with pytest.raises(Paused):
            await agent.do_action(react)
        agent.approve("b")
        assert await agent.do_action(react) == "done"
        *_, prompt, reply, first, second = model.requests[-1].messages
        assert (prompt.text, len(reply.tool_calls), first.text, second.text) == ("new", 2, look(), look())

    async def test_a_tool_that_asks_its_own_agent_keeps_its_call(self, listener):
        async def ponder(context: ToolContext) -> str:
            return await context.agent.do_action(io_completion, prompt="inner")

        model = ScriptedModel([ToolCall("a", "ponder"), "thought", "done"])
        agent = Agent(None, model, tools=[ponder], messages=chat(3), listeners=[listener])
        await agent.ask("outer")
        assert model.requests[-1].messages[-1].text == "thought"
        assert_paired(model.requests[-1].messages)
        assert_paired(agent.messages)

    async def test_a_transient_message_is_sent_and_is_not_the_prompt(self, listener):
        agent = Agent(None, ok(), messages=chat(3), listeners=[listener])
        agent.messages.push("before", transient=True)
        agent.on("hint", lambda agent: agent.messages.push("after", transient=True))
        await agent.ask("new", "hint")
        assert texts(agent.model.requests[0].messages)[-3:] == ["before", "new", "after"]
        assert texts(agent.messages)[-2:] == ["new", "ok"]
        assert "before" not in texts(agent.messages)

    async def test_it_works_on_a_stream(self, listener):
        agent = Agent(None, ok(), messages=chat(3), listeners=[listener])
        assert [piece async for piece in await agent.do_action(stream_completion, prompt="new")] == ["ok"]
        assert len(agent.model.requests[0].messages) <= 2
        assert texts(agent.messages)[-2:] == ["new", "ok"]

    @pytest.mark.parametrize("wire", WIRES)
    async def test_every_wire_accepts_what_is_left(self, listener, server, wire):
        for _ in range(3):
            server.reply(tool_calls=[("look", {}), ("look", {})], reasoning="hmm")
        server.reply("done")
        agent = Agent(None, server.model(wire), tools=[look], messages=chat(3), listeners=[listener])
        assert await agent.ask("new") == "done"
        assert "question 0" not in str(server.requests[-1].body)


async def test_a_window_keeps_the_newest_whole_exchanges_that_fit():
    kept = [*chat(10)[-4:], Message("user", "new")]
    agent = Agent(None, ok(), messages=chat(10), listeners=[Window(estimate_tokens(kept) + 7)])
    await agent.ask("new")
    assert list(agent.model.requests[0].messages) == kept
    assert agent.messages[:-1] == kept


@pytest.mark.parametrize("listener", limits(1), ids=type)
async def test_a_tool_loop_keeps_the_prompt_and_the_latest_step(listener):
    model = ScriptedModel([*(ToolCall(f"c{n}", "look") for n in range(4)), "done"])
    await Agent(None, model, tools=[look], listeners=[listener]).ask("new")
    for n, request in enumerate(model.requests[1:]):
        *summary, prompt, reply, seen = request.messages
        assert (prompt.text, reply.tool_calls[0].id, seen.tool_call_id) == ("new", f"c{n}", f"c{n}")
        assert len(summary) == (isinstance(listener, Summarize) and n > 0)


async def test_a_call_and_its_results_stay_or_go_together():
    history = [
        Message("user", "go"),
        asking("c1", "c2"),
        result("c1"),
        result("c2"),
        Message("assistant", "a"),
    ]
    last_three = estimate_tokens([*history[-2:], Message("user", "new")])

    agent = Agent(None, ok(), messages=history, listeners=[Window(last_three)])
    await agent.ask("new")
    assert texts(agent.model.requests[0].messages) == ["new"]

    agent = Agent(None, ok(), messages=history, listeners=[Summarize(last_three, keep=3, model=scribe())])
    await agent.ask("new")
    assert list(agent.model.requests[0].messages[1:-1]) == history[1:]


async def test_any_history_is_shortened_whole():
    for seed in range(150):
        rng, history = random.Random(seed), []
        for n in range(rng.randrange(1, 15)):
            ids = [f"c{i}" for i in range(rng.randrange(3))]  # The same ids come back in every step.
            history.append(Message("user", f"{n} " * rng.randrange(1, 40)))
            for _ in range(rng.randrange(4) * bool(ids)):
                history += [asking(*ids), *(result(id, "r" * rng.randrange(200)) for id in ids)]
        tokens = rng.randrange(1, 400)
        listener = rng.choice([Window(tokens), Summarize(tokens, keep=rng.randrange(6), model=scribe())])
        agent = Agent(None, ok(), messages=history, listeners=[listener])
        await agent.complete()

        sent = list(agent.model.requests[0].messages)
        assert sent == agent.messages
        assert_paired(sent)
        prompt = [message for message in history if message.role == "user"][-1]
        assert prompt in sent and sent[-1] is history[-1]
        rest = iter(history)
        assert all(any(each is message for each in rest) for message in sent if "gist" not in message.text)
        if isinstance(listener, Window) and estimate_tokens(sent) > tokens:
            assert sent[0] is prompt and sum(message.role != "tool" for message in sent) <= 2


@pytest.mark.parametrize("listener", limits(10), ids=type)
async def test_an_earlier_listeners_edits_are_kept(listener):
    def edit(event):
        masked = [attrs.evolve(message, content=message.text.replace("e", "#")) for message in event.messages]
        event.messages = [Message("system", "rules"), *masked]

    agent = Agent(None, ok(), messages=chat(3), listeners=[(ModelStart, edit), listener])
    await agent.ask("new")
    first, *summary, last = texts(agent.model.requests[0].messages)
    assert (first, last, len(summary)) == ("rules", "n#w", isinstance(listener, Summarize))
    assert texts(agent.messages)[-2:] == ["new", "ok"]
    if summary:
        assert "qu#stion 0" in listener.model.requests[-1].messages[0].text


async def test_a_summary_replaces_all_but_the_newest_messages():
    model = ScriptedModel(["the gist", "ok"])
    agent = Agent("system", model, tools=[look], messages=chat(10), listeners=[Summarize(100, keep=3)])
    await agent.ask("new")
    asked, answered = model.requests
    assert list(asked.messages[:-1]) == chat(9) and "at most 30 words" in asked.messages[-1].text
    assert (asked.system, asked.tools, asked.tool_choice) == (answered.system, answered.tools, None)
    assert answered.messages[0].text.endswith("the gist")
    assert texts(answered.messages[1:]) == ["question 9", "answer 9", "new"]
    assert agent.messages[:-1] == list(answered.messages)
    assert agent.usage.requests == 2


@pytest.mark.parametrize(
    "first", [ToolCall("1", "pay"), ProviderError("No tools here.", status=400), RefusalError("No.")]
)
async def test_a_summary_runs_no_tool_and_is_then_asked_for_from_a_transcript(first):
    paid = []
    model = ScriptedModel([first, "the gist", "ok"])
    tools = [tool(lambda: paid.append(1), name="pay")]
    agent = Agent("system", model, tools=tools, messages=chat(10), listeners=[Summarize(100, keep=3)])
    await agent.ask("new")
    [transcript] = model.requests[1].messages
    assert "user: question 0" in transcript.text and not model.requests[1].tools
    assert agent.messages[0].text.endswith("the gist") and paid == []


@pytest.mark.parametrize("masks_first", [False, True])
async def test_a_summary_never_has_the_system_prompt_that_a_listener_masks(masks_first):
    listeners = [
        Summarize(10, keep=1),
        Window(9000),
        (ModelStart, lambda event: setattr(event, "system", "#")),
    ]
    agent = Agent("secret", ok(), messages=chat(3), listeners=listeners[::-1] if masks_first else listeners)
    await agent.ask("new")
    assert "secret" not in repr(agent.model.requests)
    assert (agent.model.requests[0].system == "#") == masks_first


async def test_a_free_model_gets_a_transcript():
    model = ScriptedModel(["the gist", "ok"], price=Price(0, 0))
    await Agent("system", model, messages=chat(3), listeners=[Summarize(10, keep=1)]).ask("new")
    [transcript] = model.requests[0].messages
    assert "user: question 0" in transcript.text


@pytest.mark.parametrize("has_own_model", [False, True])
async def test_your_own_instructions_replace_the_word_limit(has_own_model):
    model = ok()
    memory = Summarize(10, keep=1, instructions="Write a page.", model=model if has_own_model else None)
    await Agent(None, model, messages=chat(3), listeners=[memory]).ask("new")
    told = f"{model.requests[0].system} {model.requests[0].messages[-1].text}"
    assert "Write a page." in told and "words" not in told


async def test_forks_with_other_system_prompts_do_not_share_a_summary():
    template = Agent(
        lambda agent: agent.state["user"], ok(), messages=chat(3), listeners=[Summarize(10, keep=1)]
    )
    for user in ("ada", "bob"):
        fork = template.fork()
        fork.state["user"] = user
        await fork.ask("new")
    assert [request.system for request in template.model.requests] == ["ada", "ada", "bob", "bob"]


@pytest.mark.parametrize("memory", [Window, Summarize])
@pytest.mark.parametrize("work", ["chat", "tool loop"])
async def test_a_long_run_keeps_the_prompt_cache(server, memory, work):
    def read(page: int):
        return "word " * 200

    def reply(request):
        is_done = work == "chat" or len(billing.bills) > 60 or "Summarise" in str(request.messages[-1])
        return (
            "word " * 100 if is_done else Reply(tool_calls=[("read", {"page": 1}, f"c{len(billing.bills)}")])
        )

    server.validate = False
    server.respond = billing = Billing(least=512, reply=reply)
    agent = Agent(None, server.model("anthropic:claude-haiku-5-5"), tools=[read], listeners=[memory(6000)])
    for turn in range(60 if work == "chat" else 1):
        await agent.ask(f"{turn} " + "word " * 100, max_steps=100)
    assert billing.share < 0.3 and estimate_tokens(agent.messages) < 6500
    summaries = [
        bill
        for bill, sent in zip(billing.bills, server.requests, strict=True)
        if "Summarise" in str(sent.body)
    ]
    assert bool(summaries) == (memory is Summarize)
    assert all(bill.written == 0 and bill.read > 0.9 * bill.tokens for bill in summaries)


async def test_a_later_summary_takes_in_the_earlier_one():
    writer = ScriptedModel(["gist one", "gist two"])
    agent = Agent(None, ok(), messages=chat(3), listeners=[Summarize(1, keep=1, model=writer)])
    await agent.ask("a")
    await agent.ask("b")
    assert "gist one" in writer.requests[1].messages[0].text
    assert [text.split("\n")[-1] for text in texts(agent.messages)] == ["gist two", "b", "ok"]


async def test_a_summary_alone_is_not_summarised_again():
    writer = ScriptedModel(["gist"])
    agent = Agent(None, ok(), messages=chat(3), listeners=[Summarize(1, keep=0, model=writer)])
    agent.messages.push("new")
    await agent.complete()
    await agent.complete()
    assert len(writer.requests) == 1


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (ProviderError("down"), ProviderError),
        (" \n", InvalidOutputError),
        (Message("assistant", "The user", finish_reason="length"), IncompleteReplyError),
    ],
)
async def test_a_failed_summary_loses_no_message(reply, error):
    agent = Agent(None, ScriptedModel([reply, "gist", "ok"]), messages=chat(9), listeners=[Summarize(10)])
    with pytest.raises(error):
        await agent.complete()  # Outside an action, so no rollback helps.
    assert agent.messages == chat(9)
    assert await agent.ask("again") == "ok"


async def test_a_summary_is_paid_from_the_budget():
    listener = Summarize(10, model=scribe())
    agent = Agent(
        None, ok(), messages=chat(9), listeners=[listener], budget=Budget(requests=1, concurrency=1)
    )
    with pytest.raises(BudgetError):
        await agent.ask("new")
    assert (len(listener.model.requests), agent.model.requests, agent.messages) == (1, [], chat(9))


async def test_the_agents_listeners_do_not_hear_the_summary():
    agent = Agent(None, ScriptedModel(["the gist", "ok"]), messages=chat(9), listeners=[Summarize(10)])
    heard = []
    agent.on(Token, lambda event: heard.append(event.text))
    await agent.ask("new")
    assert heard == ["ok"]


async def test_a_summary_is_not_among_an_actions_tokens():
    agent = Agent(None, ScriptedModel(["the gist", "ok"]), messages=chat(9), listeners=[Summarize(10)])
    async with agent.events(io_completion, prompt="new") as run:
        assert [event.text async for event in run if isinstance(event, Token)] == ["ok"]


async def test_a_shared_summary_replays_from_a_journal(tmp_path):
    buffers = []
    for live in (True, *[False] * 8):
        model = ScriptedModel(["the gist", *"xxxxx"] if live else [])
        agent = Agent(None, model, messages=chat(9), listeners=[Summarize(10)])
        with journal(tmp_path / "journal", live=live):
            await agent.do_action(SelfConsistency(5), prompt="new")
        buffers.append(texts(agent.messages))
    assert all(buffer == buffers[0] for buffer in buffers)


async def test_the_samples_of_a_vote_share_one_summary():
    listener = Summarize(10, model=scribe())
    agent = Agent(None, ok(), messages=chat(9), listeners=[listener])
    await agent.do_action(SelfConsistency(7), prompt="new")
    assert (len(listener.model.requests), len(agent.model.requests)) == (1, 7)
    assert agent.messages[0].text.endswith("the gist")


async def test_calls_at_once_on_one_agent_shorten_it_once():
    agent = Agent(None, ok(), messages=chat(9), listeners=[Summarize(10, keep=2, model=scribe())])
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(agent.complete)
    assert texts(agent.messages)[1:] == ["question 8", "answer 8"]
    assert all(list(request.messages) == agent.messages for request in agent.model.requests)


async def test_a_very_long_history_is_summarised_in_parts():
    listener = Summarize(1000, model=scribe())
    await Agent(None, ok(), messages=chat(2000), listeners=[listener]).ask("new")
    parts = [request.messages[0].text for request in listener.model.requests]
    assert len(parts) > 3 and max(map(estimate_tokens, parts)) < 4100
    assert "question 0\n" in parts[0] and "question 1998" in parts[-1] and "the gist" in parts[-1]


async def test_a_window_drops_a_summary_last():
    listeners = [Summarize(40, keep=9, model=scribe()), Window(40)]
    agent = Agent(None, ok(), messages=chat(9), listeners=listeners)
    await agent.ask("new")
    sent = agent.model.requests[0].messages
    assert sent[0].text.endswith("the gist") and estimate_tokens(sent) <= 40


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Window(0), ValueError, "tokens"),
        (lambda: Window("4k"), ValueError, "'4k'"),
        (lambda: Summarize(100, keep=-1), ValueError, "keep"),
        (lambda: Summarize(100, model="nobody:x"), ValueError, "nobody"),
        (lambda: Forget(ModelStart), TypeError, "trigger"),
    ],
)
def test_a_wrong_setting_fails_where_it_is_written(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize("memory", [Forget(), *limits(20)])
async def test_a_listeners_context_is_not_taken_for_the_prompt(memory):
    agent = Agent(None, ok(), messages=chat(3))
    agent.on("rag", lambda agent: agent.messages.push("context " * 50))
    agent.insert_listener(memory)
    await agent.ask("Why?", "rag")
    assert texts(agent.model.requests[-1].messages)[-2:] == ["Why?", "context " * 50]


async def test_a_listener_may_bring_the_prompt():
    agent = Agent(None, ok(), messages=chat(3))
    agent.on("ask", lambda agent: agent.messages.push("Why?"))
    agent.insert_listener(Forget())
    await agent.do_action(io_completion, (), "ask")
    assert texts(agent.messages) == ["Why?", "ok"]
