"""Steers: what the user says to an agent while it works, and the points at which it hears them.

A steer stays in its agent's inbox until the outermost action that heard it has ended. A conversation knows
which steers it has heard. That rolls back and is adopted with its messages, so each is heard exactly once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from espy._engine import wrappers
from espy._engine.buffer import mark_as_steer
from espy._engine.core import Core
from espy._engine.run import current, current_context
from espy._engine.wrappers import OtherStep, StepResult
from espy._values.messages import Content, Message
from espy._values.usage import Tally

if TYPE_CHECKING:
    from espy._agent.agent import Agent


def send(core: Core, text: str) -> Message:
    """Put a steer in the inbox. Any thread may."""
    steer = Message("user", text)
    mark_as_steer(steer)
    core.add_steer(steer)
    return steer


async def hear(agent: Agent, prompt: Content | Message | None = None) -> bool:
    """Push the steers that this conversation has not heard, and return whether there were any.

    Args:
        prompt: The prompt that is about to be pushed, if there is one.
    """
    cores = _steered_by(agent._core)
    is_wrapped = bool(wrappers.active(current_context().blocks))
    if not any(is_wrapped or core.inbox for core in cores):
        return False
    conversation = agent._core.conversation

    def unheard() -> list[tuple[int, Message]]:
        heard = conversation.heard
        return [(level, steer) for level, core in enumerate(cores) for steer in core.unheard(heard)]

    async def describe() -> StepResult:
        return StepResult([[level, steer.text] for level, steer in unheard()], Tally())

    messages = list(conversation.messages)
    if prompt is not None:
        messages.append(prompt if isinstance(prompt, Message) else Message("user", prompt))
    chosen = (await wrappers.other_step(OtherStep("steers", messages), describe)).value
    for level, text in chosen:
        # A journal may replay a steer that this run has not been sent.
        waiting = [steer for at, steer in unheard() if at == level and steer.text == text]
        conversation.hear(waiting[0] if waiting else send(cores[min(level, len(cores) - 1)], text))
    return bool(chosen)


def _steered_by(core: Core) -> list[Core]:
    """The agents whose steers this one hears here: itself, and those that it stands in for.

    What an agent's own tool or listener asks of it is an aside, in which it hears none.
    """
    cores = [core]
    innermost = current()
    for run in innermost.lineage() if innermost else ():
        if run.core is not cores[-1]:
            continue
        if run.stands_in_for is not None:
            cores.append(run.stands_in_for)
        elif run.is_aside:
            return cores[:-1]
    return cores
