"""Which recipes apply to the running code. A step of a flow is a trigger with a recipe on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import attrs

from espy import Agent, Message, Model, ModelEnd
from espy._engine.registry import Registration
from espy.rag.few_shot import current_prompt

StepName: TypeAlias = str | int
NOTE = "step"


class Overrides(NamedTuple):
    """The recipes that take the place of others, wherever those were registered.

    Attributes:
        met: During a search, each step that runs adds its own recipe here, and notes its calls.
    """

    recipes: Mapping[StepName, Any] = {}
    met: dict[StepName, set[Any]] | None = None


@attrs.define(eq=False)
class Step:
    """One use of a recipe.

    Attributes:
        name: Its trigger, if it has one.
        beside: The `around` listeners of the same action, whose recipes add to this one.
        before, after: The agent's system prompt and model without the recipe, and with it.
    """

    name: StepName | None
    beside: Sequence[Registration]
    before: tuple[Any, Model]
    after: tuple[Any, Model]
    _replies: dict[tuple[str, Agent], list[Message]] = attrs.field(factory=dict)

    @property
    def applies(self) -> bool:
        return self in _APPLYING.get()

    def hear(self, event: ModelEnd) -> None:
        prompt = current_prompt(event.agent)
        if _APPLYING.get()[-1:] == (self,) and event.message and prompt and isinstance(prompt.content, str):
            self._replies.setdefault((prompt.content, event.agent), []).append(event.message)

    def calls(self, fork: Agent) -> list[dict[str, Any]]:
        """Each prompt with its reply. Of the samples and tries inside it, only those that `fork` has kept."""
        heard = [(prompt, replies[-1].text) for (prompt, _), replies in self._replies.items()]
        texts = {reply for _, reply in heard}
        kept: dict[str, str] = {}
        prompt = ""
        for message in fork.messages:
            if fork.messages.is_prompt(message):
                prompt = message.text
            elif message.role == "assistant" and message.text in texts:
                kept[prompt] = message.text
        prompts = {prompt for prompt, _ in heard}
        pairs = [pair for pair in kept.items() if pair[0] in prompts] or heard
        with_tools = {
            key[0] for key, replies in self._replies.items() if any(each.tool_calls for each in replies)
        }
        return [{"prompt": prompt, "reply": reply, "tools": prompt in with_tools} for prompt, reply in pairs]


OVERRIDES: ContextVar[Overrides] = ContextVar("espy.overrides", default=Overrides())  # noqa: B039
_APPLYING: ContextVar[tuple[Step, ...]] = ContextVar("espy.steps", default=())


def is_replaced(listener: Registration) -> bool:
    """Whether this recipe already applies, in the place of an earlier one on its trigger."""
    return any(step.name == listener.key and listener in step.beside for step in _APPLYING.get())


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
