import asyncio
import functools
import threading
import time

import anyio
import pytest

from espy import (
    ActionCancelledError,
    ActionEnd,
    ActionStart,
    ActionTimeoutError,
    Agent,
    AuthError,
    DeadlockError,
    Message,
    ModelEnd,
    Signal,
    Token,
    ToolCall,
    io_completion,
    stream_completion,
)
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted, silent, texts


async def test_an_action_pushes_its_prompt_and_reply():
    agent = Agent("Be terse.", model := ScriptedModel(["Rayleigh."]))
    agent.messages.push("Why?")
    assert await agent.do_action(io_completion, (), None) == "Rayleigh."
    assert texts(agent) == ["Why?", "Rayleigh."]
    assert model.requests[0].system == "Be terse."


async def test_args_is_one_value_and_an_empty_one_is_passed_only_if_required():
    async def needs(agent, args):
        return args

    async def optional(agent, args="default"):
        return args

    class Flow:
        async def __call__(self, agent, args):
            return args

    agent = echoing()
    for given in [(), None, (1, 2), 0, []]:
        assert await agent.do_action(needs, given) == await agent.do_action(Flow(), given) == given
    assert await agent.do_action(optional, None) == await agent.do_action(optional) == "default"
    assert await agent.do_action(optional, 0) == 0
    assert await agent.do_action(functools.partial(needs, args=5)) == 5


async def test_wrong_calls_say_what_is_wrong():
    agent = echoing()
    with pytest.raises(TypeError, match="use ask"):
        await agent.do_action("hello")
    with pytest.raises(TypeError, match="async def"):
        await agent.do_action(lambda agent: 1, prompt="a")
    with pytest.raises(TypeError, match="Signal"):
        await agent.ask("a", cancel=threading.Event())
    with pytest.raises(TypeError, match="temperature"):
        await agent.complete(temprature=1)
    with pytest.raises(TypeError, match="system prompt"):
        Agent(agent.model)
    assert texts(agent) == []


async def test_a_failure_undoes_edits_too_but_not_usage():
    async def vandal(agent):
        await io_completion(agent)
        del agent.messages[0]
        agent.messages = [Message("user", "other")]
        raise KeyError("mine")

    agent = echoing(messages=[Message("user", "old")])
    with pytest.raises(KeyError, match="mine"):
        await agent.do_action(vandal, prompt="a")
    assert texts(agent) == ["old"]
    assert agent.usage.requests == 1


async def test_a_nested_action_has_its_own_rollback():
    async def outer(agent):
        await agent.ask("a")
        with pytest.raises(ValueError):
            await agent.ask("b")

    agent = scripted("A", ValueError())
    await agent.do_action(outer)
    assert texts(agent) == ["a", "A"]


async def test_actions_on_one_agent_take_turns_nested_or_not():
    async def three(agent):
        async with anyio.create_task_group() as group:
            for prompt in "abc":
                group.start_soon(agent.ask, prompt)

    for run in (three, lambda agent: agent.do_action(three)):
        await run(agent := echoing())
        said = texts(agent)
        assert sorted(zip(said[::2], said[1::2], strict=True)) == [(p, f"re {p}") for p in "abc"]


async def test_forks_run_at_once_share_messages_and_add_up_usage():
    arrived, everyone = [], anyio.Event()

    async def meet(messages):
        arrived.append(1)
        if len(arrived) == 3:
            everyone.set()
        await everyone.wait()
        return "here"

    agent = Agent(None, ScriptedModel(meet), messages=[Message("user", str(n)) for n in range(2000)], data={})
    forks = [agent.fork(), agent.fork(), agent.fork().fork()]
    async with anyio.create_task_group() as group:
        for fork in forks:
            group.start_soon(fork.ask, "hi")
    assert len(agent.messages) == 2000
    assert all(a is b for a, b in zip(agent.messages, forks[2].messages, strict=False))
    assert (agent.usage.requests, forks[0].usage.requests, forks[0].data is agent.data) == (3, 1, True)
    agent.adopt(forks[0])
    forks[0].messages.clear()
    assert texts(agent)[-2:] == ["hi", "here"]


async def test_a_cycle_of_waits_raises_and_the_other_side_finishes():
    first, second, outcomes = echoing(), echoing(), []

    async def visit(agent, other):
        await anyio.wait_all_tasks_blocked()
        return await other.ask("hi")

    async def run(agent, other):
        try:
            outcomes.append(await agent.do_action(visit, other))
        except DeadlockError:
            outcomes.append("deadlock")

    async with anyio.create_task_group() as group:
        group.start_soon(run, first, second)
        group.start_soon(run, second, first)
    assert outcomes == ["deadlock", "re hi"]


async def test_coming_back_through_another_agent_is_no_deadlock():
    first, second = echoing(), echoing()
    assert await first.do_action(lambda _: second.do_action(lambda _: first.ask("a"))) == "re a"


async def test_a_timeout_covers_the_call_the_listeners_and_the_wait_for_the_turn():
    agent = silent()
    agent.on("slow", lambda agent: anyio.sleep_forever())
    for trigger in (None, "slow"):
        with pytest.raises(ActionTimeoutError, match=r"0\.01 s") as caught:
            await agent.ask("a", trigger, timeout=0.01)
    assert isinstance(caught.value, TimeoutError)
    async with anyio.create_task_group() as group:
        group.start_soon(agent.ask, "first")
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(ActionTimeoutError):
            await agent.ask("second", timeout=0.01)
        assert texts(agent) == ["first"]
        group.cancel_scope.cancel()
    assert texts(agent) == []


async def test_a_sync_listener_that_outlasts_the_timeout_stops_the_request():
    agent = echoing(listeners=[("nap", lambda agent: time.sleep(0.03))])
    with pytest.raises(ActionTimeoutError):
        await agent.ask("a", "nap", timeout=0.01)
    assert agent.model.requests == []


async def test_a_signal_cancels_from_another_thread_and_stays_cancelled():
    agent, signal = silent(), Signal()
    timer = threading.Timer(0.05, signal.cancel)
    agent.on(ActionStart, lambda event: timer.start())
    for _ in range(2):
        with pytest.raises(ActionCancelledError):
            await agent.ask("a", cancel=signal)
    timer.join()
    assert (texts(agent), len(agent.model.requests)) == ([], 1)


async def test_an_error_from_a_task_group_comes_out_as_itself():
    async def branches(agent):
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(agent.fork().ask, "a")

    with pytest.raises(AuthError, match="bad key"):
        await scripted("ok", AuthError("bad key"), "ok").do_action(branches)


async def test_a_transient_message_lasts_as_long_as_the_action_that_pushed_it():
    async def outer(agent):
        agent.messages.push("hint", transient=True)
        fork = agent.fork()
        await fork.ask("a")
        await fork.ask("b")
        agent.adopt(fork)

    agent = echoing(messages=[Message("user", "hint")])
    await agent.do_action(outer)
    assert [m.text for m in agent.model.requests[1].messages] == ["hint", "hint", "a", "re a", "b"]
    assert texts(agent) == ["hint", "a", "re a", "b", "re b"]


async def test_a_transient_message_pushed_outside_lasts_through_the_next_action():
    agent = echoing()
    agent.messages.push("hint", transient=True)
    assert await agent.do_action(io_completion) == "re hint"
    assert texts(agent) == ["re hint"]


async def test_an_action_can_be_awaited_directly_and_complete_pushes_nothing():
    agent = echoing(messages=[Message("user", "a")])
    assert (await agent.complete()).text == await io_completion(agent) == "re a"
    assert (texts(agent), agent.usage.requests) == (["a", "re a"], 2)


async def test_events_can_be_looped_over():
    for action in (io_completion, stream_completion):
        async with echoing().events(action, prompt="a") as run:
            events = [event async for event in run]
        assert [e.text for e in events if isinstance(e, Token)] == ["re ", "a"]
        assert [type(e) for e in events[-2:]] == [ModelEnd, ActionEnd]
        assert getattr(run.result, "text", run.result) == events[-1].result == "re a"


async def test_errors_leave_events_as_themselves_and_leaving_early_rolls_back():
    with pytest.raises(AuthError):
        async with scripted(AuthError("no")).events(io_completion, prompt="a") as run:
            async for _ in run:
                pass
    agent = silent()
    with pytest.raises(KeyError):
        async with agent.events(io_completion, prompt="a") as run:
            await anext(run)
            raise KeyError
    async with agent.events(io_completion, prompt="a") as run:
        await anext(run)
    assert texts(agent) == []


def test_ask_sync_works_from_a_script_and_from_many_threads():
    agent = echoing()
    threads = [threading.Thread(target=agent.ask_sync, args=(str(n),)) for n in range(8)]
    for thread in threads:
        thread.start()
    assert agent.ask_sync("a") == "re a"
    for thread in threads:
        thread.join()
    said = texts(agent)
    assert (len(said), [f"re {prompt}" for prompt in said[::2]]) == (18, said[1::2])


async def test_ask_sync_works_inside_a_running_loop_a_listener_and_a_sync_tool():
    helper = echoing()

    def consult() -> str:
        return helper.ask_sync("tool")

    agent = scripted(ToolCall("1", "consult"), "done", tools=[consult])
    agent.on("first", lambda agent: helper.ask_sync("listener"))
    assert helper.ask_sync("loop") == "re loop"
    assert await agent.ask("go", "first") == "done"
    assert texts(helper)[1::2] == ["re loop", "re listener", "re tool"]
    assert agent.usage.requests == 4


async def test_ask_sync_refuses_to_wait_for_the_loop_that_it_blocks():
    agent = silent()
    async with anyio.create_task_group() as group:
        group.start_soon(agent.ask, "a")
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(DeadlockError, match="ask_sync"):
            agent.ask_sync("b")
        group.cancel_scope.cancel()


def test_a_nested_action_left_running_by_gather_cannot_outlive_the_rollback():
    async def answer(messages):
        if messages[-1].text == "bad":
            return ValueError("bad")
        await asyncio.sleep(0.01)
        return "late"

    async def main():
        agent = Agent(None, ScriptedModel(answer))
        with pytest.raises(ValueError, match="bad"):
            await agent.do_action(lambda a: asyncio.gather(a.ask("bad"), a.ask("slow"), a.ask("slow")))
        await asyncio.sleep(0.05)
        assert texts(agent) == []

    asyncio.run(main())


def test_native_cancellation_rolls_back_and_still_ends_the_events():
    async def main():
        ends = []
        agent = silent(listeners=[(ActionEnd, ends.append), (ModelEnd, ends.append)])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(agent.ask("a"), 0.01)
        assert [type(end.error) for end in ends] == [asyncio.CancelledError] * 2
        assert texts(agent) == []

    asyncio.run(main())


def test_a_task_that_outlives_its_action_takes_an_ordinary_turn():
    async def main():
        async def later(agent):
            await asyncio.sleep(0.01)
            await agent.ask("later")

        async def start(agent):
            return [asyncio.create_task(later(agent))]

        agent = echoing()
        [task] = await agent.do_action(start)
        await agent.do_action(lambda _: asyncio.sleep(0.03), prompt="busy")
        assert texts(agent) == ["busy"]
        await task
        assert texts(agent) == ["busy", "later", "re later"]

    asyncio.run(main())


async def test_a_task_that_a_listener_leaves_behind_waits_for_the_action_to_end():
    agent = echoing()
    async with anyio.create_task_group() as group:
        agent.on("title", lambda agent: group.start_soon(agent.ask, "title?") and None)
        await agent.ask("a", "title")
    assert texts(agent) == ["a", "re a", "title?", "re title?"]
