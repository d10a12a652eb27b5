import anyio
import pytest

from espy import (
    ActionEnd,
    ActionStart,
    ActionTimeoutError,
    AgentListener,
    Event,
    ModelEnd,
    ModelStart,
    Note,
    Token,
    ToolCall,
    ToolStart,
    UnknownTriggerWarning,
    io_completion,
    stream_completion,
)
from tests.helpers import echoing, scripted, silent, texts


class Counter(AgentListener):
    count = 0

    def sync_method(self, subject):
        self.count += 1


async def test_listeners_run_in_insertion_order_then_the_arounds_first_outermost():
    agent, order = echoing(), []

    def wrapper(name):
        async def around(agent, action):
            order.append(f"<{name}")
            result = await action(agent)
            order.append(f"{name}>")
            return f"{name}({result})"

        return around

    agent.around("b", wrapper("outer"))
    agent.on("b", lambda agent: order.append("sync"))
    agent.around(0, wrapper("inner"))

    @agent.on(0)
    async def second(agent):
        order.append(f"async after {agent.messages[-1].text}")

    assert await agent.ask("a", [0, "b", 0]) == "outer(inner(re a))"
    assert order == ["sync", "async after a", "<outer", "<inner", "inner>", "outer>"]


async def test_a_removed_listener_is_gone_from_its_agent_only():
    agent, counter = echoing(), Counter(ActionStart)
    handle = agent.insert_listener(counter)
    fork = agent.fork()
    handle.remove()
    handle.remove()
    await agent.ask("a")
    await fork.ask("a")
    assert counter.count == 1


async def test_an_unknown_trigger_warns_and_names_the_nearest():
    agent = echoing(listeners=[one := Counter(1), Counter("rag"), Counter("vote")])
    with pytest.warns(UnknownTriggerWarning, match="'rga'. The nearest is 'rag'") as caught:
        await agent.ask("a", "rga")
    with pytest.warns(UnknownTriggerWarning, match=r"'1'. The nearest is 1\."):
        await agent.do_action(io_completion, trigger="1")
    assert one.count == 0
    assert caught[0].filename == __file__


async def test_nested_actions_inherit_no_trigger_and_fire_no_untriggered_listener_again():
    async def outer(agent):
        await agent.ask("a")
        await agent.fork().ask("b")
        await helper.ask("c")

    helper = echoing(listeners=[its_own := Counter()])
    agent = echoing(listeners=[always := Counter(), keyed := Counter("x")])
    await agent.do_action(outer, trigger="x")
    await agent.ask("again")
    assert (always.count, keyed.count, its_own.count) == (2, 1, 1)


async def test_sync_method_wins_and_a_listener_needs_one_of_the_two():
    class Async(AgentListener):
        trigger = "x"

        async def async_method(self, agent):
            agent.messages.push("async")

    class Both(Async):
        def sync_method(self, agent):
            agent.messages.push("sync")

    agent = echoing(listeners=[Async(), Both()])
    await agent.ask("a", "x")
    assert texts(agent) == ["a", "async", "sync", "re sync"]
    for wrong in (AgentListener("x"), print, Both, (1.5, print), (True, print), ("x", None)):
        with pytest.raises(TypeError):
            agent.insert_listener(wrong)
    with pytest.raises(TypeError):
        agent.around(Token, print)


async def test_a_listener_is_not_fired_by_what_it_starts():
    agent = echoing(listeners=[other := Counter(ModelStart)])
    agent.on(ModelStart, lambda event: event.agent.fork().ask("aside"))
    agent.on("x", lambda agent: agent.ask("nested", "x"))
    await agent.ask("a", "x")
    assert other.count == agent.usage.requests == 4


async def test_the_actions_of_a_tool_start_listener_get_no_tools():
    def pay() -> str:
        return "paid"

    agent = scripted(ToolCall("1", "pay"), "looks fine", "done", tools=[pay])
    agent.on(ToolStart, lambda event: event.agent.ask("Is that safe?"))
    assert await agent.ask("go") == "done"
    assert [len(request.tools) for request in agent.model.requests] == [1, 0, 1]
    assert texts(agent) == ["go", "Is that safe?", "looks fine", "", "paid", "done"]


async def test_each_run_of_a_wrapped_action_has_its_own_rollback():
    async def messy(agent):
        agent.messages.push("scratch")
        return await io_completion(agent)

    agent = scripted(ValueError(), "second")

    @agent.around("retry")
    async def retry(agent, action):
        with pytest.raises(ValueError):
            await action(agent)
        return await action(agent)

    assert await agent.do_action(messy, trigger="retry", prompt="a") == "second"
    assert texts(agent) == ["a", "scratch", "second"]


async def test_around_on_a_stream_is_refused_before_any_request():
    agent = echoing()
    agent.around("x", lambda agent, action: action(agent))
    for action in (stream_completion, lambda agent: stream_completion(agent)):
        with pytest.raises(TypeError, match="stream"):
            await agent.do_action(action, trigger="x", prompt="a")
    assert (agent.model.requests, texts(agent)) == ([], [])


async def test_per_call_listeners_hear_other_agents_and_last_one_call():
    agent, helper, events = echoing(), echoing(), []
    await agent.do_action(lambda _: helper.ask("a"), listeners=[(Event, events.append)])
    await agent.ask("b")
    kinds = [ActionStart, ActionStart, ModelStart, ModelEnd, ActionEnd, ActionEnd]
    assert [type(event) for event in events] == kinds
    outer, inner, call = (event.run_id for event in events[:3])
    assert [(e.run_id, e.parent_id) for e in events[3:]] == [(call, inner), (inner, outer), (outer, None)]
    assert events[1].agent is helper
    assert events[-1].usage.requests == 1


async def test_a_following_listener_hears_each_event_of_other_agents_once():
    counter = Counter(ModelStart)
    counter.follow = True
    plain, both = echoing(), echoing(listeners=[counter])

    async def visit(agent):
        await plain.ask("a")
        await both.ask("b")
        await agent.fork().ask("c")

    await echoing(listeners=[counter]).do_action(visit)
    assert counter.count == 3


async def test_a_transient_listener_ends_with_its_action():
    agent, heard = echoing(), []
    agent.on("x", lambda agent: agent.on(ModelStart, heard.append, transient=True))
    for trigger in ("x", None, "x"):
        await agent.ask("a", trigger)
    assert len(heard) == 2


async def test_editing_a_request_leaves_the_buffer_alone():
    agent = echoing()

    @agent.on(ModelStart)
    def edit(event):
        event.messages.push("extra")
        event.system, event.params["temperature"] = "new", 0

    assert await agent.ask("a") == "re extra"
    assert (texts(agent), agent.system) == (["a", "re extra"], None)
    assert (agent.model.requests[0].system, agent.model.requests[0].params) == ("new", {"temperature": 0})


async def test_only_a_listener_on_token_itself_makes_calls_stream():
    heard = []
    agent = echoing(listeners=[(Event, heard.append)])
    await agent.ask("a")
    assert not any(isinstance(event, Token) for event in heard)
    await agent.ask("b", listeners=[(Token, lambda event: None)])
    assert [event.text for event in heard if isinstance(event, Token)] == ["re ", "b"]


@pytest.mark.parametrize("key", ["x", ActionStart, ModelStart, Token, ModelEnd, ActionEnd])
async def test_a_failing_listener_fails_the_action_and_every_start_has_its_end(key):
    def fail(subject):
        raise KeyError("mine")

    events = []
    agent = echoing(listeners=[("x", lambda agent: None), (key, fail), (Event, events.append)])
    with pytest.raises(KeyError, match="mine"):
        await agent.ask("a", "x")
    starts = [e.run_id for e in events if isinstance(e, ActionStart | ModelStart)]
    assert starts == [e.run_id for e in reversed(events) if isinstance(e, ActionEnd | ModelEnd)] != []
    assert texts(agent) == []


async def test_an_async_listener_hears_the_end_of_a_cancelled_action():
    errors = []

    async def slowly(event):
        await anyio.sleep(0.01)
        errors.append(type(event.error))

    with pytest.raises(ActionTimeoutError):
        await silent(listeners=[(ModelEnd, slowly), (ActionEnd, slowly)]).ask("a", timeout=0.05)
    assert errors == [anyio.get_cancelled_exc_class(), ActionTimeoutError]


async def test_a_note_belongs_to_the_running_action():
    events = []
    await echoing(listeners=[(Event, events.append)]).do_action(lambda agent: agent.note("plan", name="b"))
    start, note, _ = events
    assert isinstance(note, Note)
    assert (note.run_id, note.parent_id, note.name, note.data) == (start.run_id, None, "plan", {"name": "b"})


async def test_the_calls_that_prepare_a_request_give_no_tokens():
    agent, heard = echoing(listeners=[(ModelStart, lambda event: echoing().ask("aside"))]), []
    await agent.ask("a", listeners=[(Token, lambda event: heard.append(event.text))])
    assert (heard, agent.usage.requests) == (["re ", "a"], 2)
