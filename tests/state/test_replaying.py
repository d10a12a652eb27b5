"""A journal replays what tools did to the state."""

import itertools
import json

import anyio
import pytest

from espy import Agent, ToolCall, ToolContext, ToolEnd, journal, tool
from espy.testing import ScriptedModel


def planner(ran):
    @tool(sequential=True)
    async def note(ctx: ToolContext, task: str):
        ran.append(task)
        ctx.agent.state["todo"].append(task)
        ctx.agent.state.pop("stale", None)

    @tool(repeatable=True)
    async def count(ctx: ToolContext, key: str, turns: int):
        ctx.agent.state[key] = ctx.agent.state.get(key, 0) + 1
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()

    def reply(messages):
        calls = [("count", {"key": "slow", "turns": 30}), ("note", {"task": "a"}), ("note", {"task": "b"})]
        calls.append(("count", {"key": "quick", "turns": 5}))
        return "Done." if len(messages) > 1 else [ToolCall(str(n), *each) for n, each in enumerate(calls)]

    def tally(event):
        event.agent.state["ends"] += 1

    state = {"todo": [], "stale": 1, "ends": 0}
    return Agent(None, ScriptedModel(reply), tools=[note, count], state=state, listeners=[(ToolEnd, tally)])


async def test_a_replay_gives_the_state_after_each_sequential_call_and_runs_no_tool(tmp_path):
    ran, seen, ends = [], [], []
    for live in (True, False):
        agent = planner(ran)
        agent.on(ToolEnd, lambda e: e.call.name == "note" and seen.append([*e.agent.state["todo"]]))
        with journal(tmp_path / "journal", live=live):
            await agent.ask("Plan.")
        ends.append(json.dumps(agent.state))
    assert (ran, seen) == (["a", "b"], 2 * [["a"], ["a", "b"]])
    assert ends[0] == ends[1] and agent.state == {"todo": ["a", "b"], "ends": 4, "slow": 1, "quick": 1}


async def test_a_run_that_died_at_any_record_ends_with_the_unbroken_state(tmp_path):
    with journal(tmp_path / "whole"):
        await planner([]).ask("Plan.")
    lines = (tmp_path / "whole").read_text().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        records = [json.loads(line) for line in lines[1:kept]]
        notes = {each["key"] for each in records if each.get("tool") == "note"}
        if notes - {each["key"] for each in records if each["kind"] == "result"}:
            continue  # The outcome of that call is unknown.
        (tmp_path / "cut").write_text("".join(lines[:kept]))
        agent = planner([])
        with journal(tmp_path / "cut"):
            await agent.ask("Plan.")
        assert agent.state == {"todo": ["a", "b"], "ends": 4, "slow": 1, "quick": 1}, kept


@pytest.mark.parametrize("backwards", [False, True])
async def test_a_call_that_runs_again_keeps_its_change_beside_one_that_replays(tmp_path, backwards):
    lives = itertools.count()

    @tool(repeatable=True)
    async def add(ctx: ToolContext, word: str):
        if word == "late" and not next(lives):
            await anyio.wait_all_tasks_blocked()
            scope.cancel()
            await anyio.sleep_forever()
        ctx.agent.state["words"].append(word)

    calls = [ToolCall(word, "add", {"word": word}) for word in sorted(["early", "late"], reverse=backwards)]
    for _ in range(2):
        model = ScriptedModel(lambda messages: "Done." if len(messages) > 1 else calls)
        agent = Agent(None, model, tools=[add], state={"words": []})
        with anyio.CancelScope() as scope, journal(tmp_path / "journal"):
            await agent.ask("Go.")
    assert agent.state == {"words": ["early", "late"]}


@pytest.mark.parametrize("beside", ["a reader", "a sub-agent"])
async def test_no_change_is_lost_or_doubled_wherever_the_journal_ends(tmp_path, beside):
    @tool(repeatable=True)
    async def add(ctx: ToolContext, word: str):
        ctx.agent.state["words"].append(word)
        for _ in range(60 if word == "slow" else 0):
            await anyio.lowlevel.checkpoint()

    @tool(repeatable=True)
    async def read(ctx: ToolContext):
        for _ in range(10):
            await anyio.lowlevel.checkpoint()
        return bool(ctx.agent.state["words"])

    def reply(messages):
        if len(messages) > 1:
            return "Done."
        if messages[0].text != "Go.":
            return ToolCall("1", "add", {"word": messages[0].text})
        if beside == "a reader":
            return [ToolCall("1", "add", {"word": "slow"}), ToolCall("2", "read")]
        return [ToolCall(word, "agent", {"prompt": word}) for word in ("slow", "quick")]

    async def words_after(path):
        tools = [add, read, Agent(None, ScriptedModel(reply), tools=[add]).as_tool()]
        agent = Agent(None, ScriptedModel(reply), tools=tools, state={"words": []})
        with journal(path):
            await agent.ask("Go.")
        return sorted(agent.state["words"])

    unbroken = await words_after(tmp_path / "whole")
    lines = (tmp_path / "whole").read_text().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        (tmp_path / "cut").write_text("".join(lines[:kept]))
        assert await words_after(tmp_path / "cut") == unbroken, kept
