import functools
import threading

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espy import (
    ActionTimeoutError,
    Agent,
    Budget,
    BudgetError,
    IncompleteReplyError,
    Message,
    ModelStart,
    ProviderError,
    StepLimitError,
    ToolCall,
    ToolEnd,
    ToolStart,
    react,
    react_text,
    tool,
)
from espy.flows import fan_out
from espy.testing import ScriptedModel
from tests.helpers import scripted, texts
from tests.loopback import WIRES
from tests.rounds import rounds


async def add(a: int, b: int = 1) -> int:
    return a + b


async def search(query: str) -> str:
    return f"found {query}"


async def wait() -> str:
    await anyio.sleep_forever()


async def test_the_loop_runs_tools_until_the_model_answers():
    agent = scripted([ToolCall("1", "add", {"a": 1}), ToolCall("2", "add", {"a": 2})], "done", tools=[add])
    assert await agent.ask("go") == "done"
    assert [(m.tool_call_id, m.text) for m in agent.model.requests[1].messages[2:]] == [
        ("1", "2"),
        ("2", "3"),
    ]


async def test_a_direct_result_is_the_answer_unless_it_is_an_error():
    calls = ToolCall("1", "add"), ToolCall("2", "add", {"a": 1})
    assert await scripted(*calls, tools=[tool(add, return_direct=True)]).ask("go") == "2"


async def test_the_step_limit_says_how_to_raise_it_and_keeps_the_steps():
    agent = Agent(None, ScriptedModel(lambda messages: ToolCall("1", "add", {"a": 1})), tools=[add])
    with pytest.raises(StepLimitError, match="max_steps=4"):
        await agent.do_action(functools.partial(react, max_steps=2), prompt="go")
    assert texts(agent) == ["go", "", "2", "", "2"]


async def test_listeners_change_arguments_and_results_but_not_the_call():
    agent = scripted(ToolCall("1", "add", {"a": 1}), "done", tools=[add])
    agent.on(ToolStart, lambda event: event.args.update(b=10))
    agent.on(ToolEnd, lambda event: setattr(event, "result", event.result * 2))
    await agent.ask("go")
    assert (agent.messages[1].tool_calls[0].args, agent.messages[2].text) == ({"a": 1}, "22")


async def test_a_failure_after_a_tool_keeps_that_step_through_every_enclosing_action():
    async def outer(agent):
        await agent.ask("go")

    agent = scripted(ToolCall("1", "add", {"a": 1}), ProviderError("down"), "done", tools=[add])
    with pytest.raises(ProviderError):
        await agent.do_action(outer)
    assert texts(agent) == ["go", "", "2"]
    assert await agent.do_action(react) == "done"


async def test_adopting_a_fork_adopts_its_side_effects():
    async def outer(agent):
        fork = agent.fork()
        await fork.ask("go")
        agent.adopt(fork)
        raise KeyError

    agent = scripted(ToolCall("1", "add", {"a": 1}), "done", tools=[add])
    with pytest.raises(KeyError):
        await agent.do_action(outer)
    assert texts(agent) == ["go", "", "2"]


@pytest.mark.parametrize("wire", WIRES)
async def test_a_cancelled_tool_is_answered_so_that_the_next_request_is_valid(server, wire):
    server.reply(tool_calls=[("wait", {}), ("add", {"a": 1})])
    server.reply("fine")
    agent = Agent(None, server.model(wire), tools=[wait, add])
    with anyio.CancelScope() as scope:
        await agent.ask("go", listeners=[(ToolEnd, lambda event: scope.cancel())])
    assert scope.cancelled_caught
    assert texts(agent) == ["go", "", "interrupted, outcome unknown", "2"]
    assert await agent.ask("next") == "fine"
    assert "interrupted, outcome unknown" in str(server.requests[-1].body)


async def test_a_timeout_covers_tools():
    agent = scripted(ToolCall("1", "wait"), tools=[wait])
    with pytest.raises(ActionTimeoutError):
        await agent.ask("go", timeout=0.5)
    assert agent.messages[-1].is_error


async def test_a_failing_end_listener_withholds_only_the_result_that_it_failed_on():
    async def slow() -> str:
        await anyio.sleep(0.01)
        return "slow"

    agent = scripted([ToolCall("1", "slow"), ToolCall("2", "add", {"a": 1})], tools=[slow, add])
    agent.on(ToolEnd, lambda event: {"1": None}[event.call.id])
    with pytest.raises(KeyError):
        await agent.ask("go")
    assert texts(agent)[:3] == ["go", "", "slow"]
    assert texts(agent)[3].startswith("The tool ran, but its result was withheld")


async def test_a_speculative_fork_and_its_sub_agents_refuse_side_effects():
    helper = scripted("unused", tools=[add])
    for action in (
        react,
        react_text,
        lambda _: helper.ask("go"),
        lambda a: a.run_tools([ToolCall("1", "add")]),
    ):
        with pytest.raises(ValueError, match="add may have side effects"):
            await helper.fork(speculative=True).fork().do_action(action)
    assert helper.usage.requests == 0
    assert await scripted("ok", tools=[tool(add, repeatable=True)]).fork(speculative=True).ask("go") == "ok"


async def test_a_sub_agent_answers_on_a_fresh_fork_out_of_its_parents_budget():
    helper = Agent(None, ScriptedModel(lambda messages: str(len(messages))), name="the helper")
    calls = [ToolCall(str(n), "the_helper", {"prompt": "hi"}) for n in range(2)]
    agent = scripted(calls, "done", tools=[helper.as_tool()], budget=Budget(requests=3))
    with pytest.raises(BudgetError):
        await agent.ask("go")
    assert (texts(agent)[2:], texts(helper)) == (["1", "1"], [])
    assert (agent.usage.requests, helper.usage.requests) == (3, 2)


async def test_a_failed_sub_agent_reports_what_it_had_done():
    helper = scripted(ToolCall("1", "add", {"a": 1}), ProviderError("down"), tools=[add])
    agent = scripted(ToolCall("1", "agent", {"prompt": "hi"}), "done", tools=[helper.as_tool()])
    await agent.ask("go")
    assert agent.messages[2].text == "ProviderError: down\nIts tool calls so far: add -> 2"


ADD, SEARCH = ("add", {"a": 1}), ("search", {"query": "blue sky"})


@pytest.mark.parametrize(
    ("reply", "call"),
    [
        ('Action: add\nAction Input: {"a": 1}\nFinal Answer: 7', ADD),
        ('Action: add\nAction Input: {"a": 1}\nObservation: 99\nThought: finished', ADD),
        ('Action: add\nAction Input: {"a": 1} Observation: 99', ADD),
        ('Thought: hm\r\n**Action:** `Add`\r\n**Action Input:**\r\n```json\r\n{"a": 1}\r\n```\r\n', ADD),
        ('```\nThought: hm\nAction: add\nAction Input: {"a": 1}\n```', ADD),
        ("Thought: hm. Action: add Action Input: {'a': 1,}", ADD),
        (
            '<think>Action: search</think>1. action: use the add tool\n2. action_input: {"a": 1}. Then wait.',
            ADD,
        ),
        ("Action: add(a=1)", ADD),
        ("Action: add\nAction Input: 1", ADD),
        ('Action:\n```json\n{"action": "add", "action_input": {"a": 1}}\n```', ADD),
        ('Action: add\nAction Input: {"a": 1}\nAction: search\nAction Input: x', ADD),
        ("Action 1: Search[blue sky]", SEARCH),
        ('Action: search\nAction Input: "blue sky"', SEARCH),
        ("Action: search\nAction Input: search\nObservation: 99", ("search", {"query": "search"})),
        ("Action: search\nAction Input: 1984", ("search", {"query": "1984"})),
        (
            'Action: search\nAction Input: {"query": "a Final Answer: b"}',
            ("search", {"query": "a Final Answer: b"}),
        ),
    ],
)
async def test_text_actions_are_read_as_small_models_write_them(reply, call):
    calls = []
    agent = scripted(reply, "Final Answer: done", tools=[add, search])
    agent.on(ToolStart, lambda event: calls.append((event.call.name, event.args)))
    assert await agent.do_action(react_text, prompt="go") == "done"
    assert calls == [call]
    request = agent.model.requests[1]
    assert [message.role for message in request.messages] == ["user", "assistant", "user"]
    assert request.messages[-1].text == f"Observation: {agent.messages[2].text}"
    assert not any(word in request.messages[1].text for word in ("99", "7"))
    assert (request.tools, "- search" in request.system) == ((), True)


FENCED = 'Write it like this:\n```\nAction: add\nAction Input: {"a": 1}\n```'


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"Final Answer: {FENCED}", FENCED),
        (f"{FENCED}\nFinal Answer: so", "so"),
        ("Thought: easy. Final Answer: a\nObservation: b", "a\nObservation: b"),
        ("Action: None\nFinal Answer: 7", "7"),
        ("Action: Final Answer\nAction Input: 7", "7"),
    ],
)
async def test_a_final_answer_is_kept_whole_and_runs_nothing(reply, answer):
    agent = scripted(reply, tools=[add])
    assert await agent.do_action(react_text, prompt="go") == answer
    assert texts(agent) == ["go", answer]


async def test_an_unreadable_reply_goes_back_with_the_reason():
    agent = scripted(
        "Hmm.", 'Action: add\nAction Input: {"a": ', "Action: sub", "Final Answer: 7", tools=[add]
    )
    assert await agent.do_action(react_text, prompt="go") == "7"
    reasons = [request.messages[-1].text for request in agent.model.requests[1:]]
    for reason, expected in zip(reasons, ("neither", "valid JSON", "Unknown tool 'sub'"), strict=True):
        assert expected in reason
    assert [message.role for message in agent.messages] == ["user", "assistant", "tool", "assistant"]


async def test_a_cut_off_text_action_never_runs():
    agent = scripted(
        Message("assistant", "Action: add\nAction Input: 12", finish_reason="length"), tools=[add]
    )
    with pytest.raises(IncompleteReplyError):
        await agent.do_action(react_text, prompt="go")
    assert texts(agent) == []


async def test_a_model_that_refuses_stop_is_cut_locally(server):
    server.error(400, "not allowed", code="unsupported_parameter", param="stop")
    server.reply('Action: add\nAction Input: {"a": 1}\nObservation: 99')
    server.reply("Final Answer: 2")
    agent = Agent(None, server.model("openai-chat", max_retries=0), tools=[add])
    assert await agent.do_action(react_text, prompt="go") == "2"
    assert ["stop" in request.body for request in server.requests] == [True, False, False]
    assert "99" not in str(server.requests[-1].body)


WORDS = [
    "Action:",
    "Action Input:",
    "Final Answer:",
    "Observation:",
    "add",
    "search",
    "```",
    "\n",
    " ",
    "a=",
    "1e999",
]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@settings(derandomize=True, deadline=None, max_examples=rounds(100, 300))
@given(
    st.lists(st.sampled_from([*WORDS, *"{}[]()\"':,\\\0", '{"a":', "[" * 2000]) | st.text(max_size=3)).map(
        "".join
    )
)
async def test_any_text_reply_leads_on_to_the_next_step(reply):
    for text in (reply, f"Action: add\nAction Input: {reply}", f"Action: {reply}"):
        agent = scripted(text, "Final Answer: end", tools=[add, search])
        answer = await agent.do_action(react_text, prompt="go")
        assert answer == agent.messages[-1].text != ""
        assert sum(len(message.tool_calls) for message in agent.messages) == len(
            agent.messages.filter("tool")
        )


async def test_a_listener_can_hide_a_tool_from_the_text_loop():
    agent = scripted("Final Answer: ok", tools=[add, tool(add, name="secret")])
    agent.on(ModelStart, lambda event: event.tools.pop())
    await agent.do_action(react_text, prompt="go")
    [request] = agent.model.requests
    assert ("- add" in request.system, "secret" in request.system, request.tools) == (True, False, ())


def calling(fn):
    model = ScriptedModel(lambda sent: ToolCall("c", "fn") if sent[-1].role == "user" else sent[-1].text)
    return Agent(None, model, tools=[tool(fn, name="fn")])


async def test_sync_tools_that_fill_every_thread_can_still_ask_an_agent_with_a_sync_tool():
    inner, all_in = calling(lambda: "found"), threading.Barrier(100, timeout=30)

    def research():
        all_in.wait()
        return inner.fork().ask_sync("look")

    assert await fan_out(calling(research), Agent.ask, ["go"] * 100) == ["found"] * 100


async def test_cancelling_a_sync_tool_stops_the_agent_that_it_is_asking():
    started, stopped = anyio.Event(), anyio.Event()

    async def wait():
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    async with anyio.create_task_group() as group:
        group.start_soon(calling(lambda: calling(wait).ask_sync("look")).ask, "go")
        await started.wait()
        group.cancel_scope.cancel()
    with anyio.move_on_after(10):
        await stopped.wait()
    assert stopped.is_set()
