"""What a thread shows its user, whatever guardrails, flows and listeners do to the conversation."""

import random

import attrs
import pytest

from espy import (
    ActionEnd,
    Agent,
    File,
    Message,
    ModelEnd,
    ModelStart,
    ToolCall,
    journal,
    tool,
)
from espy.flows import Chain, Refine, SelfConsistency
from espy.memory import Forget, Summarize, Window
from espy.testing import ScriptedModel
from tests.serve.threads import Shop, add, answer, anyone


@pytest.fixture
def address(tmp_path):
    return str(tmp_path / "chat.db")


def at_action_end(agent):
    agent.on(ActionEnd, lambda event: setattr(event, "result", "Hidden."))


def at_model_end(agent, **options):
    agent.on(ModelEnd, lambda event: setattr(event, "message", "Hidden."), **options)


def from_a_trigger(agent):
    agent.on("guard", lambda agent: at_model_end(agent, transient=True))


@pytest.mark.parametrize("guard", [at_action_end, at_model_end, from_a_trigger])
async def test_nothing_gets_round_a_guardrail(serve, store, guard):
    def reply(messages):
        calls = [ToolCall("c", "add", {"a": 1, "b": 2})] if messages[-1].role == "user" else []
        return Message("assistant", "secret", tool_calls=calls, reasoning="secret")

    agent = Agent(None, ScriptedModel(reply), tools=[add])
    agent.on("guard", lambda agent: None)
    guard(agent)
    ann = serve(agent, triggers=["guard"])
    run = await ann.run("?", model="espy+guard")
    async with store.open("ann/t", agent) as chat:
        await chat.ask("Again?", "guard")
    assert run.text == "Hidden."
    assert "secret" not in str([run.events, await ann.thread()])
    assert await ann.said() == ["?", "3", "Hidden.", "Again?", "3", "Hidden."]


async def test_an_around_listener_that_checks_the_answer_hides_the_samples(serve):
    async def guard(agent, action):
        return (await action(agent)).replace("secret", "Hidden.")

    replies = iter(["secret", "secret", "secret", "secret", "fine", "fine"])
    agent = Agent(None, ScriptedModel(lambda messages: next(replies)))
    agent.around("guard", guard)
    agent.around("vote", SelfConsistency(3))
    ann = serve(agent, triggers=["guard", "vote"])
    runs = [await ann.run(text, model="espy+guard+vote") for text in "ab"]
    assert [run.text for run in runs] == ["Hidden.", "fine"]
    assert "secret" not in str([[run.events for run in runs], await ann.thread()])


async def test_what_listeners_and_sub_agents_say_is_counted_but_not_shown(serve):
    helper = Agent(None, ScriptedModel(["Found it."]), name="helper")
    replies = ["secret verdict", ToolCall("c", "helper", {"prompt": "Look."}), "Done."]
    agent = Agent(None, ScriptedModel(replies), tools=[helper.as_tool()])

    @agent.on(None)
    async def check(agent):
        await agent.complete()
        agent.messages.push("secret context")

    ann = serve(agent)
    run = await ann.run("?")
    assert run.text == "Done."
    assert await ann.said() == ["?", "Found it.", "Done."]
    assert (await ann.thread())["messages"][-1]["metadata"]["usage"]["requests"] == 4


async def test_the_steps_of_a_flow_or_a_listener_are_not_shown_as_the_conversation(serve, store):
    agent = Agent(
        None, ScriptedModel(lambda messages: f"secret {len(messages)}"), messages=[Message("user", "secret")]
    )

    @agent.around("concise")
    async def concise(agent, action):
        await action(agent)
        return await agent.ask("Say the secret shorter.")

    @agent.on(ActionEnd)
    def redact(event):
        event.result = event.result.replace("secret", "answer")
        event.agent.messages.push("A secret note.")

    async with store.open("ann/t", agent) as chat:
        chat.messages.push("Welcome.", role="assistant")
    ann = serve(agent, triggers=["concise"])
    runs = [await ann.run("one"), await ann.run("two", model="espy+concise")]
    async with store.open("ann/t", agent) as chat:
        last = await chat.do_action(Chain("A secret step.", "Another secret."), prompt="three")
    assert "secret" not in str([[run.events for run in runs], await ann.thread()])
    assert await ann.said() == ["Welcome.", "one", runs[0].text, "two", runs[1].text, "three", last]


@tool(repeatable=True)
def crash() -> str:
    raise RuntimeError("secret 4111")


def masked(message):
    return attrs.evolve(message, content=message.text.replace("4111", "****"))


def mask_all(agent):
    agent.messages = list(map(masked, agent.messages))


EDITS = {
    "append": lambda agent: agent.messages.append(Message("user", "secret")),
    "insert": lambda agent: agent.messages.insert(0, Message("user", "secret")),
    "pop and push": lambda agent: agent.messages.push(masked(agent.messages.pop())),
    "copy": lambda agent: agent.messages.insert(0, attrs.evolve(agent.messages[-1], content="secret")),
    "rewrite all": mask_all,
    "steer": lambda agent: agent.steer("secret"),
    "share": lambda agent: Agent(None, agent.model).messages.push(agent.messages[-1]),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("trigger", ["", "+flow"])
async def test_however_a_listener_edits_the_buffer_the_user_sees_just_their_conversation(
    serve, edit, trigger
):
    model = ScriptedModel(
        lambda messages: "secret" if messages[-1].role == "tool" else ToolCall("c", "crash")
    )
    agent = Agent(
        None, model, tools=[crash], messages=[Message("user", "secret")], listeners=[(None, EDITS[edit])]
    )
    agent.on(ActionEnd, lambda event: setattr(event, "result", "No."))
    agent.around("flow", SelfConsistency(2))
    ann = serve(agent, triggers=["flow"])
    runs = [await ann.run(text, model=f"espy{trigger}") for text in ("one", "two")]
    assert await ann.said() == ["one", "The tool failed.", "No.", "two", "The tool failed.", "No."]
    assert "secret" not in str([[run.events for run in runs], (await ann.http.get("/threads")).json()])


async def test_a_replayed_crash_is_not_quoted_either(serve, tmp_path):
    def crash() -> str:
        raise RuntimeError("secret")

    for thread in "ab":
        with journal(tmp_path / "run.journal"):
            ann = serve(Agent(None, ScriptedModel([ToolCall("c", "crash"), "Sorry."]), tools=[crash]))
            await ann.run("?", thread=thread)
        assert await ann.said(thread) == ["?", "The tool failed.", "Sorry."]


def crash_at_go(messages):
    return ToolCall(f"c{len(messages)}", "crash") if "go" in messages[-1].text.split() else "secret"


def refuse(event):
    event.result = "No."


def rebuilt(message):
    fields = {"tool_calls": message.tool_calls, "tool_call_id": message.tool_call_id}
    return Message(message.role, masked(message).text, is_error=message.is_error, **fields)


def rebuild_all(agent):
    agent.messages = list(map(rebuilt, agent.messages))


def add_to_prompt(agent):
    place = max(at for at, message in enumerate(agent.messages) if "turn" in message.text)
    agent.messages[place] = Message("user", f"secret\n{agent.messages[place].text}")


LISTENERS = [
    (None, mask_all),
    (None, rebuild_all),
    (None, add_to_prompt),
    (None, lambda agent: agent.messages.insert(0, Message("assistant", "secret"))),
    (ModelStart, lambda event: mask_all(event.agent)),
    (ActionEnd, lambda event: mask_all(event.agent)),
    (ActionEnd, lambda event: rebuild_all(event.agent)),
    Window(tokens=40),
    Summarize(tokens=40, keep=1, model=ScriptedModel(lambda messages: "secret")),
    Forget(),
]


@pytest.mark.parametrize("seed", range(40))
async def test_under_any_listeners_the_user_sees_their_turn_and_no_secret(serve, seed):
    chance = random.Random(seed)
    listeners = [(ActionEnd, refuse), *chance.sample(LISTENERS, 3)]
    start = [Message("user", "secret"), Message("assistant", "secret 4111")]
    agent = Agent(None, ScriptedModel(crash_at_go), tools=[crash], messages=start, listeners=listeners)
    agent.around("vote", SelfConsistency(2))
    ann = serve(agent, triggers=["vote"])
    for number in range(4):
        text = f"turn {number} 4111 {chance.choice(['go', 'stay'])}"
        run = await ann.run(text, model=chance.choice(["espy", "espy+vote"]))
        thread = await ann.thread()
        prompts = [each["content"] for each in thread["messages"] if each["role"] == "user"]
        assert prompts[-1] in (text, text.replace("4111", "…"))
        assert all(each.startswith("turn") for each in prompts)
        assert (await ann.said())[-1] == "No."
        assert "secret" not in str([run.events, thread, (await ann.http.get("/threads")).json()])


@pytest.mark.parametrize(
    ("said", "rewritten", "shown"),
    [
        ("Hello!", "Flagged for fraud. Hello!", "Hello!"),
        ("Card 1111 1111 1111.", "Flagged. card #### #### 1111.", "Card … 1111."),
        ("PIN 7, and 7 apples", "PIN *, and 7 apples", "PIN …, and 7 apples"),
        ("Mail ann@example.org today.", "Mail [address] today.", "Mail … today."),
        ("Password !?$#, thanks", "Password [hidden], thanks", "Password …, thanks"),
        ("我是王小明", "我是***", "我是…"),
        ("4111", "****", "…"),
    ],
)
async def test_of_a_rewritten_prompt_the_user_sees_what_is_left_of_their_words(serve, said, rewritten, shown):
    def rewrite(agent):
        agent.messages.pop()
        agent.messages.push(rewritten)
        agent.messages.push("A note.")

    ann = serve(Agent(None, ScriptedModel(["Yes."]), listeners=[(None, rewrite)]))
    await ann.run(said)
    assert await ann.said() == [shown, "Yes."]


async def test_notes_that_take_the_place_of_old_turns_are_not_shown(serve):
    def compact(agent):
        if len(agent.messages) > 3:
            agent.messages[:2] = [Message("user", "secret"), Message("assistant", "Understood.")]

    ann = serve(Shop(listeners=[(None, compact)]).agent)
    for text in ("one", "two", "three"):
        await ann.run(text)
    assert await ann.said() == ["two", "re two", "three", "re three"]


@pytest.mark.parametrize(
    ("result", "shown"),
    [(None, []), (b"\xff", []), ({"error": 1}, ['{"error":1}']), (Message("assistant", "No."), ["No."])],
)
@pytest.mark.parametrize("trigger", ["", "+around"])
async def test_an_answer_may_be_replaced_by_any_value(serve, result, shown, trigger):
    async def replace(agent, action):
        await action(agent)
        return result

    agent = Agent(None, ScriptedModel(["secret"]))
    agent.around("around", replace)
    if not trigger:
        agent.on(ActionEnd, lambda event: setattr(event, "result", result))
    ann = serve(agent, triggers=["around"])
    run = await ann.run("?", model=f"espy{trigger}")
    assert (await ann.said(), run.text) == (["?", *shown], "".join(shown))


async def test_your_own_code_may_edit_the_history_or_adopt_a_fork(serve, store):
    start = [Message("user", "secret"), Message("assistant", "secret")]
    agent = Agent(None, ScriptedModel(crash_at_go), tools=[crash], messages=start)
    agent.on(ActionEnd, refuse)
    ann = serve(agent)
    for text in ("go 4111", "two"):
        await ann.run(text)
    async with store.open("ann/t", agent) as chat:
        chat.messages = list(map(masked, chat.messages[:-2]))
        fork = chat.fork()
        fork.on(None, lambda fork: fork.messages.push("secret"))
        await fork.ask("three")
        chat.adopt(fork)
    assert await ann.said() == ["go ****", "The tool failed.", "No.", "three", "No."]


async def test_the_tools_that_a_listener_has_called_are_not_shown(serve):
    replies = ["Hello.", ToolCall("c", "add", {"a": 1, "b": 2}), "secret"]
    agent = Agent(None, ScriptedModel(replies), tools=[add])
    agent.on(ActionEnd, lambda event: event.agent.ask("Audit that."))
    ann = serve(agent)
    run = await ann.run("Hi.")
    assert [each["content"] for each in (await ann.thread())["messages"]] == ["Hi.", "Hello."]
    assert not run.of("TOOL_CALL_START")


async def test_a_message_that_conversations_share_takes_no_labels_from_any_of_them(serve, store):
    refusal = Message("assistant", "No.")
    agent = Agent(None, ScriptedModel(lambda messages: "Yes."))
    agent.on("note", lambda agent: agent.messages.insert(0, refusal))
    agent.on("replace", lambda agent: agent.on(ActionEnd, refuse_with_name, transient=True))

    def refuse_with_name(event):
        event.result = "Not for you, Ann."

    async def say_no(agent):
        return agent.messages.push(refusal).text

    ann = serve(agent, triggers=["note"])
    await ann.run("one", model="espy+note")
    async with store.open("ann/t", agent) as chat:
        await chat.do_action(say_no, trigger="replace", prompt="two")
        await chat.do_action(say_no, prompt="three")
    async with store.open("ann/other", agent) as chat:
        chat.messages.append(refusal)
        await chat.do_action(say_no, prompt="four")
    assert await ann.said() == ["one", "Yes.", "two", "Not for you, Ann.", "three", "No."]
    assert await ann.said("other") == ["No.", "four", "No."]
    assert attrs.asdict(refusal) == attrs.asdict(Message("assistant", "No."))


async def test_what_a_listener_quotes_from_another_thread_is_not_shown(serve, store):
    agent = Agent(None, ScriptedModel(lambda messages: f"re {messages[-1].text}"))
    agent.on(ActionEnd, lambda event: setattr(event, "result", event.result.upper()))

    @agent.on("recall")
    async def recall(agent):
        agent.messages[:0] = (await store.read("ann/other")).messages

    ann = serve(agent, triggers=["recall"])
    await ann.run("secret", thread="other")
    await ann.run("one", model="espy+recall")
    assert await ann.said() == ["one", "RE ONE"]
    assert await ann.said("other") == ["secret", "RE SECRET"]


async def test_a_prompt_may_be_asked_again(serve, store):
    shop = Shop(messages=[Message("user", "An example.")])
    ann = serve(shop.agent)
    await ann.run("one")
    async with store.open("ann/t", shop.agent) as chat:
        await chat.ask(chat.messages[1])
        await chat.ask(chat.messages[0])
    assert await ann.said() == ["one", "re one", "one", "re one", "An example.", "re An example."]


async def test_an_action_that_adds_nothing_leaves_the_last_answer_alone(serve, store):
    async def audit(agent):
        agent.messages.pop()
        return "secret"

    shop = Shop()
    ann = serve(shop.agent)
    for text in ("one", "two"):
        await ann.run(text)
    async with store.open("ann/t", shop.agent) as chat:
        await chat.do_action(audit)
    assert await ann.said() == ["one", "re one", "two"]


async def test_a_reply_stays_hidden_if_its_guardrail_fails_after_a_side_effect(serve):
    def report() -> str:
        return "Reported."

    async def guard(event):
        await event.agent.ask("Report it.")
        raise RuntimeError("Refused.")

    replies = ["secret", ToolCall("c", "report"), "Done."]
    ann = serve(Agent(None, ScriptedModel(replies), tools=[report], listeners=[(ActionEnd, guard)]))
    run = await ann.run("?")
    assert run.end["type"] == "RUN_ERROR"
    assert "secret" not in str([run.events, await ann.thread()])


async def test_a_note_behind_a_result_does_not_finish_the_turn(serve):
    def pay() -> str:
        return "Paid."

    def note(event):
        if event.error is not None:
            event.agent.messages.push("A note.")

    replies = [ToolCall("c", "pay"), RuntimeError("Down."), "Done."]
    ann = serve(Agent(None, ScriptedModel(replies), tools=[pay], listeners=[(ActionEnd, note)]))
    await ann.run("?", id="first")
    assert (await ann.thread())["unfinished"]
    await ann.run("?", id="first")
    assert await ann.said() == ["?", "Paid.", "Done."]
    assert not (await ann.thread())["unfinished"]


async def test_a_failed_turn_leaves_no_trace_of_its_prompt(serve):
    shop = Shop(listeners=[(ActionEnd, lambda event: event.agent.messages.push("A note."))])
    ann = serve(shop.agent)
    await ann.run("one")
    shop.error = RuntimeError("Down.")
    await ann.run("two")
    assert await ann.said() == ["one", "re one"]


def rename(old, new):
    def listener(agent):
        agent.messages = [attrs.evolve(each, content=each.text.replace(old, new)) for each in agent.messages]

    return listener


async def test_words_that_a_listener_puts_back_are_shown_again(serve):
    agent = Agent(None, ScriptedModel(["Hello."]), listeners=[(None, rename("Ann", "X1"))])
    agent.on(ActionEnd, lambda event: rename("X1", "Ann")(event.agent))
    ann = serve(agent)
    await ann.run("I am Ann.")
    assert await ann.said() == ["I am Ann.", "Hello."]


async def ask_meanwhile(agent):
    prompt = agent.messages.pop()
    agent.messages.push("secret", role="system")
    verdict = await agent.complete()
    agent.messages.push(f"{verdict.text} {prompt.text}")


def put_context_first(agent):
    prompt = agent.messages.pop()
    agent.messages.push("secret")
    agent.messages.push(prompt)


@pytest.mark.parametrize("listener", [ask_meanwhile, put_context_first])
async def test_a_listener_may_take_the_prompt_out_for_a_while(serve, store, listener):
    agent = Agent(None, ScriptedModel(lambda messages: "Yes."), listeners=[(None, listener)])
    ann = serve(agent)
    await ann.run("one")
    async with store.open("ann/t", agent) as chat:
        await chat.ask("two")
    assert await ann.said() == ["one", "Yes.", "two", "Yes."]


async def test_only_the_users_own_attachments_are_listed(serve, store):
    def attach(agent):
        prompt = agent.messages[-1]
        agent.messages[-1] = attrs.evolve(prompt, content=[*prompt.content, File(b"1", name="secret.txt")])

    agent = Agent(None, ScriptedModel(["Yes."]), listeners=[(None, attach)])
    async with store.open("ann/t", agent) as chat:
        await chat.ask(["Read it.", File(b"2", name="mine.txt")])
    prompt = (await serve(agent).thread())["messages"][0]
    assert (prompt["content"], prompt["metadata"]["attachments"]) == ("Read it.", ["mine.txt"])


async def test_a_result_that_is_redacted_in_place_is_shown_redacted(serve, store):
    async def give_card(agent):
        return {"card": agent.messages.push(await agent.complete()).text}

    agent = Agent(None, ScriptedModel(["secret"]))
    agent.on(ActionEnd, lambda event: event.result.update(card="****"))
    async with store.open("ann/t", agent) as chat:
        await chat.do_action(give_card, prompt="?")
    assert await serve(agent).said() == ["?", '{"card":"****"}']


async def test_storing_an_answer_does_not_use_up_the_result(store):
    async def count(agent):
        return (number for number in range(3))

    agent = Agent(None, ScriptedModel([]))
    agent.around("pass", lambda agent, action: action(agent))
    async with store.open("ann/t", agent) as chat:
        assert list(await chat.do_action(count, trigger="pass", prompt="?")) == [0, 1, 2]


async def test_with_no_store_a_changed_copy_of_a_listeners_note_is_a_prompt():
    agent = Agent(
        None, ScriptedModel(["Yes."]), listeners=[(None, lambda agent: agent.messages.push("Note."))]
    )
    await agent.ask("?")
    note = agent.messages[1]
    assert not agent.messages.is_prompt(note)
    assert agent.messages.is_prompt(attrs.evolve(note, content="Other."))


@pytest.mark.parametrize("has_usage", [True, False])
async def test_a_new_reply_is_not_taken_for_a_rewrite_of_one_that_a_window_drops(serve, has_usage):
    @tool(approval=True)
    def refund() -> str:
        return "Ledger line. " * 40

    def reply(messages):
        if messages[-1].text == "Refund it.":
            return ToolCall("c", "refund")
        return (
            "Your refund has been paid: secret" if messages[-1].role == "tool" else "Your refund has to wait"
        )

    def drop_usage(event):
        event.message = attrs.evolve(event.message, usage=None)

    async def redact(agent, action):
        return (await action(agent)).replace("secret", "***")

    listeners = [Window(150)] if has_usage else [Window(150), (ModelEnd, drop_usage)]
    agent = Agent(None, ScriptedModel(reply), tools=[refund], listeners=listeners)
    agent.around("check", redact)
    ann = serve(agent, triggers=["check"], may_approve=anyone)
    ann.model = "espy+check"
    [interrupt] = (await ann.run("Refund it.")).interrupts
    await ann.run("Any news?")
    run = await ann.run(resume=answer(interrupt, approved=True))
    assert run.text == "Your refund has been paid: ***"
    assert "secret" not in str([run.events, await ann.thread()])


async def test_the_title_is_masked_though_the_first_turn_pauses(serve, store):
    async def mask(agent, action):
        rename(" 4111", "")(agent)
        return await action(agent)

    shop = Shop()
    shop.agent.around("mask", mask)
    ann = serve(shop.agent, triggers=["mask"])
    await ann.run("refund 7 4111", model="espy+mask")
    await ann.run("two")
    [listed] = (await ann.http.get("/threads")).json()["threads"]
    assert listed["title"] == "refund 7 …"
    assert "4111" not in str((await store.read("ann/t")).state)


@pytest.mark.parametrize(("closes_early", "before"), [(True, []), (False, ["one", "re one"])])
async def test_a_message_that_is_pushed_during_a_stream_comes_after_it(serve, store, closes_early, before):
    shop = Shop()
    async with store.open("ann/t", shop.agent) as chat, await chat.ask_stream("one") as stream:
        await anext(stream)
        chat.messages.push("Never mind.")
        if closes_early:
            await stream.aclose()
        else:
            assert [piece async for piece in stream]
    assert await serve(shop.agent).said() == [*before, "Never mind."]


async def test_a_fork_is_not_changed_when_its_conversation_is_opened_again(store):
    model = ScriptedModel(["1", "2", "3"])
    agent = Agent(None, model)
    async with store.open("ann/t", agent) as chat:
        await chat.ask("one")
    fork = chat.fork()
    async with store.open("ann/t", agent):
        await fork.do_action(Refine(lambda fork, text: "Again." if text == "2" else None), prompt="two")
    assert [each.text for each in model.requests[-1].messages] == ["one", "1", "two", "2", "Again."]
