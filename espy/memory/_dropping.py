"""The listeners that drop messages."""

from __future__ import annotations

from espy import Agent, AgentListener, ModelStart, estimate_tokens
from espy.memory._history import History, is_summary
from espy.memory._limit import Limit, checked_trigger


class Forget(AgentListener):
    """Drops everything before the current prompt from the buffer, as an action starts.

    The steps inside one action still see each other.

    Args:
        trigger: The trigger that switches it on; without one it is always on.
    """

    def __init__(self, trigger: str | int | None = None) -> None:
        super().__init__(checked_trigger(trigger))

    def sync_method(self, agent: Agent, /) -> None:
        history = History(agent)
        history.drop(history.spare(before=history.prompt))
        if not agent.messages or agent.messages[-1].role != "assistant":
            return
        last = agent.messages[-1]

        # The action has no prompt yet, so it may need the last exchange. Drop that exchange only if the
        # action goes on to push a prompt of its own, as a chain does.
        def forget_at_a_new_prompt(event: ModelStart) -> None:
            history = History(event.agent)
            end = next((i + 1 for i, message in enumerate(history.messages) if message is last), 0)
            if end <= history.prompt:
                history.drop(history.spare(before=end), event)

        agent.on(ModelStart, forget_at_a_new_prompt, transient=True)


class Window(Limit):
    """Drops the oldest messages from the buffer, before any model call at which it is too long.

    It drops down to about half of the limit, so that the next requests start alike and can be read from the
    prompt cache. The current prompt, its steers and the latest step always stay, and a tool call goes with
    its results.

    Args:
        tokens: The limit on the buffer, by `estimate_tokens`. The system prompt and tools come on top.
        trigger: The trigger that switches it on; without one it is always on.
    """

    def __init__(self, tokens: int, *, trigger: str | int | None = None) -> None:
        super().__init__(tokens, trigger)

    async def _shorten(self, history: History, event: ModelStart, excess: int, room: int) -> None:
        size = estimate_tokens(history.messages)
        target = size - excess
        gone: list[list[int]] = []
        for groups in _in_order_of_worth(history, event.agent):
            if size <= target:
                break
            for group in groups:
                rest = size - estimate_tokens(history.messages[place] for place in group)
                if size <= target and rest < self.tokens // 2:
                    break
                size = rest
                gone.append(group)
        history.drop(gone, event)


def _in_order_of_worth(history: History, agent: Agent) -> list[list[list[int]]]:
    """The groups of messages that may go: earlier exchanges, the current loop's steps, and a summary."""
    exchanges: list[list[int]] = []
    steps = []
    summaries = []
    for step in history.spare(before=len(history.messages)):
        first = history.messages[step[0]]
        if is_summary(first):  # It says the most for its size.
            summaries.append(step)
        elif step[0] > history.prompt:
            steps.append(step)
        elif agent.messages.is_prompt(first) or not exchanges:
            exchanges.append([*step])
        else:  # An answer is no use without its question.
            exchanges[-1] += step
    return [exchanges, steps, summaries]
