"""`FewShot`: worked examples in the request, and never in the buffer."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import anyio
import attrs

from espy import Agent, AgentListener, EmbeddingModel, Event, Message, ModelStart, Schema
from espy.rag._likeness import ByMeaning, ByWords
from espy.rag.index import Embedder
from espy.rag.passage import check_count


class _Example(NamedTuple):
    """An example's messages. `wrapped` is its answer for a request that wants `{"value": ...}`."""

    pair: tuple[str, Any]
    prompt: Message
    answer: Message
    wrapped: Message


@attrs.define
class _Choice:
    """The examples for one prompt, which all the steps and forks that answer it share."""

    prompt: weakref.ref[Message]
    lock: anyio.Lock = attrs.field(factory=anyio.Lock)
    examples: list[_Example] | None = None


class FewShot(AgentListener):
    """Sends examples just before the current prompt, as earlier turns. They are never put in the buffer.

    With `k`, the nearest example comes last, and a `Note` named `"examples"` gives the chosen `prompts`.

    Args:
        examples: `(prompt, answer)` pairs. An answer that is not text is sent as JSON.
        k: Send only this many: those whose prompts are nearest to the current one. By default all are sent.
        embedder: An `EmbeddingModel`, its spec, or an `Embedder`. Without one, nearness is by shared words.
        trigger: The trigger that switches it on; without one it is always on.
    """

    def __init__(
        self,
        examples: Iterable[tuple[str, Any]],
        k: int | None = None,
        embedder: Embedder | str | None = None,
        trigger: str | int | None = None,
    ) -> None:
        if isinstance(trigger, bool) or not isinstance(trigger, str | int | None):
            raise TypeError(f"trigger is a str or an int, or None for always on; not {trigger!r:.60}.")
        super().__init__(ModelStart if trigger is None else trigger)
        self.examples = tuple(_checked(pair) for pair in examples)
        self.k = None if k is None else check_count("k", k)
        self._examples = [_as_messages(prompt, answer) for prompt, answer in self.examples]
        prompts = [prompt for prompt, _ in self.examples]
        if isinstance(embedder, str):
            embedder = EmbeddingModel(embedder)
        self._likeness = ByWords(prompts) if embedder is None else ByMeaning(prompts, embedder)
        self._choices: dict[int, _Choice] = {}  # By the id of the prompt.
        self._served: weakref.WeakSet[ModelStart] = weakref.WeakSet()

    async def async_method(self, subject: Agent | Event, /) -> None:
        if isinstance(subject, ModelStart):
            await self._serve(subject)
        elif isinstance(subject, Agent):
            subject.on(ModelStart, self._serve, transient=True)

    async def examples_for(self, agent: Agent) -> list[tuple[str, Any]]:
        """The examples that it sends with the agent's current prompt, in their order."""
        prompt = current_prompt(agent)
        return [] if prompt is None else [example.pair for example in await self._choose(agent, prompt)]

    async def _serve(self, event: ModelStart) -> None:
        buffer = event.agent.messages
        prompt = current_prompt(event.agent)
        if prompt is None or event in self._served:  # A nested action may give the trigger again.
            return
        self._served.add(event)
        turns = []
        for example in await self._choose(event.agent, prompt):
            turns += [example.prompt, example.wrapped if _wraps(event.output) else example.answer]
        place = _start_of_turn(prompt, buffer, event.messages)
        event.messages[place:place] = turns

    async def _choose(self, agent: Agent, prompt: Message) -> list[_Example]:
        if self.k is None or not self._examples:
            return self._examples
        key = id(prompt)
        if key not in self._choices:
            self._choices[key] = _Choice(weakref.ref(prompt, lambda _: self._choices.pop(key, None)))
        choice = self._choices[key]
        if choice.examples is None:
            async with choice.lock:
                if choice.examples is None:
                    choice.examples = await self._nearest(agent, prompt.text)
        return choice.examples

    async def _nearest(self, agent: Agent, query: str) -> list[_Example]:
        scores = await self._likeness.to(query)
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.k]
        examples = [self._examples[index] for index in reversed(best)]
        await agent.note("examples", prompts=[example.prompt.text for example in examples])
        return examples


def current_prompt(agent: Agent) -> Message | None:
    return next((message for message in reversed(agent.messages) if agent.messages.is_prompt(message)), None)


def _checked(pair: object) -> tuple[str, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"Each example is a (prompt, answer) pair, not {pair!r:.80}.")
    prompt, answer = pair
    if not isinstance(prompt, str):
        raise TypeError(f"An example's prompt is text, not {prompt!r:.80}.")
    if not prompt.strip() or (isinstance(answer, str) and not answer.strip()):
        raise ValueError(f"An example's prompt and answer cannot be empty: {pair!r:.80}.")
    return prompt, answer


def _as_messages(prompt: str, answer: Any) -> _Example:
    from pydantic_core import to_jsonable_python

    try:
        value = to_jsonable_python(attrs.asdict(answer) if attrs.has(type(answer)) else answer)
    except ValueError as error:
        raise TypeError(f"An example's answer is text or a JSON value, not {answer!r:.80}.") from error
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_wrapped = isinstance(value, str) and re.match(
        r'\s*\{\s*"value"\s*:', value
    )  # As a model's own reply is.
    wrapped = text if is_wrapped else json.dumps({"value": value}, ensure_ascii=False)
    messages = Message("user", prompt), Message("assistant", text), Message("assistant", wrapped)
    return _Example((prompt, answer), *messages)


def _wraps(output: Schema | None) -> bool:
    """Whether the request is for a type that is not an object, which the model writes as `{"value": ...}`."""
    return output is not None and output.name == "value"


def _start_of_turn(prompt: Message, buffer: Sequence[Message], request: Sequence[Message]) -> int:
    """The place in the request before the prompt, and before any passages that lead up to it."""
    place = next((place for place in reversed(range(len(request))) if request[place] is prompt), None)
    if place is None:  # An earlier listener has rewritten the prompt, so count user messages from the end.
        asked = [message for message in reversed(buffer) if message.role == "user"]
        later = next(count for count, message in enumerate(asked) if message is prompt)
        users = [place for place, message in enumerate(request) if message.role == "user"]
        place = users[-1 - later] if later < len(users) else 0
    while place and request[place - 1].role == "user":
        place -= 1
    return place
