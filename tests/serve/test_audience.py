"""What a thread shows its user, whatever guardrails, flows and listeners do to the conversation."""

import random

import attrs
import pytest

from espy import (
    ActionEnd,
    Agent,
    Message,
    ModelEnd,
    ModelStart,
    ToolCall,
    journal,
    tool,
)
from espy.flows import Chain, SelfConsistency
from espy.memory import Forget, Summarize, Window
from espy.testing import ScriptedModel
from tests.serve.threads import Shop, add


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
    @tool(repeatable=True)
    def crash() -> str:
        raise RuntimeError("secret")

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


@tool(repeatable=True)
def crash() -> str:
    raise RuntimeError("secret 4111")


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
        ("Card 1111 1111 1111.", "Flagged. card #### #### 1111.", "Card 1111 … …."),
        ("我是王小明", "我是***", "我是………"),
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
    ("result", "shown"), [(None, []), ({"error": 1}, ['{"error":1}']), (Message("assistant", "No."), ["No."])]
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
