"""Running the tool calls of one reply, and keeping what happened."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import anyio

from espy._concurrency import run_together
from espy._concurrency.interrupts import protected
from espy._engine import tool_results
from espy._engine.choices import keeping_pending
from espy._engine.conversation import Conversation
from espy._engine.tool_call import ToolRun
from espy._engine.toolbox import Toolbox
from espy._values.messages import Message, ToolCall
from espy.errors import Paused

if TYPE_CHECKING:
    from espy._agent.agent import Agent


@protected
async def run_tools(agent: Agent, calls: Sequence[ToolCall] | None, tools: Toolbox | None) -> list[Message]:
    """Ask the listeners about each call in turn, and then run the allowed ones.

    With no `calls`, it goes on with the paused ones. With no `tools`, it uses the agent's.
    """
    conversation = agent._core.conversation
    state = conversation.state
    keeping = keeping_pending(agent._core)
    if calls is None:
        if not conversation.waiting or (keeping and keeping.prompted and not conversation.blocking()):
            return []
        calls = conversation.calls_to_resume(keep_pending=keeping is not None)
    paused = conversation.take_paused()
    runs: list[ToolRun] = []
    try:
        runs = [ToolRun(agent, call, tools, paused) for call in calls]
        for run in runs:
            await run.ask_listeners()
        state.check()  # No tool is to blame for a change that was made before it began.
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException as error:
        conversation.put_back(paused)
        await _announce_ends(runs, error)
        raise

    step = object()

    def end_step(conversation: Conversation) -> None:
        conversation.end_step(
            step,
            calls,
            [run.message() for run in runs if run.waiting is None],
            newly_paused=[run.waiting for run in runs if run.allowed and run.waiting],
            earlier=paused,
            had_effect=any(run.allowed or run.resumed for run in runs),
        )

    conversation.begin_step(step, end_step)
    untouched = [each for each in paused if all(run.resumed is not each for run in runs)]
    conversation.set_aside(step, [*untouched, *(run.waiting for run in runs if run.waiting)], paused)
    try:
        if len(runs) == 1:
            await runs[0].perform()
        else:
            with state.shared_by(runs):
                await _perform_together(runs)
    finally:
        end_step(conversation)

    for run in runs:
        if run.failure is not None:
            raise run.failure
    if conversation.blocking() if keeping else conversation.waiting:
        raise Paused(agent, agent.pending)
    return [run.message() for run in runs]


async def _perform_together(runs: list[ToolRun]) -> None:
    queue = [run for run in runs if run.tool is not None and run.tool.sequential]
    jobs = [run.perform for run in runs if run not in queue]
    for run in queue:
        run.is_queued = True
    await run_together([functools.partial(_perform_in_order, queue), *jobs] if queue else jobs)


async def _perform_in_order(queue: list[ToolRun]) -> None:
    """Run the calls one after another. None overtakes one that is paused, or follows a fatal error."""
    try:
        for index, run in enumerate(queue):
            await anyio.lowlevel.checkpoint_if_cancelled()
            if run.allowed and any(each.failure or each.waiting for each in queue[:index]):
                if run.resumed is not None:
                    run.waiting = run.resumed  # It keeps its approval.
                elif any(each.failure for each in queue[:index]):
                    run.refuse(tool_results.NOT_STARTED)
                else:
                    run.refuse(tool_results.OUT_OF_TURN)
            await run.perform()
    except BaseException as error:
        unstarted = [run for run in queue if run.is_queued]
        for run in unstarted:
            if run.allowed:
                run.refuse(tool_results.NOT_STARTED)
        await _announce_ends(unstarted, error)
        raise


async def _announce_ends(runs: list[ToolRun], error: BaseException) -> None:
    for run in runs:
        try:
            await run.announce_end(error)
        except Exception as later:
            error.add_note(f"A listener then raised {later!r}")
