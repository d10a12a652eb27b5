"""Which recipes apply to the running code. A step of a flow is a trigger with a recipe on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import attrs

from espy import Agent, Message, Model, ModelEnd
from espy._engine.registry import Registration

StepName: TypeAlias = str | int
NOTE = "step"


class Overrides(NamedTuple):
    """The recipes that take the place of others, wherever those were registered.

    Attributes:
        met: During a search, each step that runs puts its own recipe here, and notes its calls.
    """

    recipes: Mapping[StepName, Any] = {}
    met: dict[StepName, Any] | None = None


@attrs.define(eq=False)
class Step:
    """One use of a recipe.

    Attributes:
        beside: The `around` listeners of the same action, whose recipes add to this one.
        before, after: The agent's system prompt and model without the recipe, and with it.
    """

    beside: Sequence[Registration]
    before: tuple[Any, Model]
    after: tuple[Any, Model]
    _replies: dict[str, list[Message]] = attrs.field(factory=dict)

    @property
    def applies(self) -> bool:
        return self in _APPLYING.get()

    def hear(self, event: ModelEnd) -> None:
        buffer = event.agent.messages
        prompt = next((message for message in reversed(buffer) if buffer.is_prompt(message)), None)
        if _APPLYING.get()[-1:] == (self,) and event.message and prompt and isinstance(prompt.content, str):
            self._replies.setdefault(prompt.content, []).append(event.message)

    def calls(self) -> list[dict[str, Any]]:
        """Each prompt with its reply. Of several it is the commonest, or else the last."""
        calls = []
        for prompt, replies in self._replies.items():
            texts = Counter(reply.text for reply in reversed(replies) if not reply.tool_calls)
            used_tools = any(reply.tool_calls for reply in replies)
            calls.append(
                {
                    "prompt": prompt,
                    "reply": max(texts, key=texts.__getitem__, default=""),
                    "tools": used_tools,
                }
            )
        return calls


OVERRIDES: ContextVar[Overrides] = ContextVar("espy.overrides", default=Overrides())  # noqa: B039
_APPLYING: ContextVar[tuple[Step, ...]] = ContextVar("espy.steps", default=())


def leave_other_steps(fork: Agent, listener: Registration | None) -> tuple[Step, ...]:
    """Take from `fork` what the steps around this `listener` have set. Returns those that still apply."""
    around = _APPLYING.get()
    if listener is None or any(listener in step.beside for step in around):
        return around
    for step in reversed(around):
        if fork.system is step.after[0]:
            fork.system = step.before[0]
        if fork.model is step.after[1]:
            fork.model = step.before[1]
    return ()


@contextmanager
def applying(steps: tuple[Step, ...]) -> Iterator[None]:
    token = _APPLYING.set(steps)
    try:
        yield
    finally:
        _APPLYING.reset(token)
