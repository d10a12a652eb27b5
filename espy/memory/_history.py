"""A buffer in steps, and which of them may be dropped."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from espy import Agent, Message, ModelStart

HEADING = "Summary of earlier messages, which are no longer shown:\n"


def is_summary(message: Message) -> bool:
    return message.role == "user" and message.text.startswith(HEADING)


class History:
    """An agent's buffer as it is now, in steps: a reply with its tool results, or any other one message.

    Attributes:
        prompt: The place of the current prompt, or -1.
    """

    def __init__(self, agent: Agent) -> None:
        self._buffer = buffer = agent.messages
        self.messages = messages = list(buffer)
        self._steps: list[list[int]] = []
        self._needed: set[int] = set()
        self.prompt = latest = -1
        unanswered: dict[str | None, tuple[list[int], str, int]] = {}
        for place, message in enumerate(messages):
            if message.role == "tool" and message.tool_call_id in unanswered:
                unanswered.pop(message.tool_call_id)[0].append(place)
            else:
                self._steps.append([place])
            for call in message.tool_calls:
                unanswered[call.id] = (self._steps[-1], call.name, self.prompt)
            if buffer.is_transient(message):
                self._needed.add(place)
            elif message.role != "system" and not buffer.is_steer(message):
                latest = place
                self.prompt = place if buffer.is_prompt(message) else self.prompt
        self._needed |= {self.prompt, latest}
        first = max(self.prompt, 0)  # The steers that came just before the prompt are part of it too.
        while first and buffer.is_steer(messages[first - 1]):
            first -= 1
        self._needed |= {place for place in range(first, len(messages)) if buffer.is_steer(messages[place])}
        # A call that is paused, or whose tool is itself asking this agent, has its result still to come.
        pending = {call.id for call in agent.pending}
        for call_id, (step, name, prompt) in reversed(unanswered.items()):
            if call_id in pending or agent.tools.get(name):
                self._needed |= {step[0], prompt}
                break

    def spare(self, *, before: int) -> list[list[int]]:
        """The steps that end before this place and may be dropped, oldest first."""
        return [step for step in self._steps if step[-1] < before and self._needed.isdisjoint(step)]

    def origins(self, request: Sequence[Message]) -> list[int | None]:
        """For each message of a request, its place in the buffer; `None` if a listener added it."""
        messages = self.messages
        place = len(self.messages) - 1
        places: dict[int, list[int]] = {}
        for index, message in enumerate(messages):
            places.setdefault(id(message), []).append(index)
        sent = set(map(id, request))
        found: list[int | None] = []
        for message in reversed(request):
            own = places.get(id(message))
            if own:
                place = own.pop()
            elif place < 0 or id(messages[place]) in sent or messages[place].role != message.role:
                found.append(None)
                continue
            found.append(place)  # The message itself, or a listener's rewrite of it.
            place -= 1
        return found[::-1]

    def drop(
        self, steps: Collection[list[int]], event: ModelStart | None = None, instead: Sequence[Message] = ()
    ) -> None:
        """Take steps out of the buffer and the event's request, and start both with `instead`."""
        gone = {place for step in steps for place in step}
        if not gone:
            return
        if event is not None:
            origins = self.origins(event.messages)
            # Put `instead` where the next request will have it: after any messages that listeners put
            # first, but before the passages that were retrieved for a prompt.
            first = origins.index(0) if 0 in origins and self.prompt != 0 else 0
            kept = [m for m, place in zip(event.messages, origins, strict=True) if place not in gone]
            event.messages[:] = [*kept[:first], *instead, *kept[first:]]
        # Another call on this agent may have shortened the buffer while a summary was being written.
        if self._buffer[: len(self.messages)] == self.messages:
            kept = [message for place, message in enumerate(self.messages) if place not in gone]
            self._buffer[: len(self.messages)] = [*instead, *kept]
