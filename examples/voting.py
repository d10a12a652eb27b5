"""Voting as a listener: the same call takes one sample or several, by its trigger."""

import re

import anyio

from espy import Agent, Budget, InvalidOutputError, Note, default_model
from espy.flows import SelfConsistency


def last_number(text: str) -> float:
    """Replies that are worded differently agree if they end on the same number."""
    if not (numbers := re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))):
        raise InvalidOutputError(f"There is no number in {text!r}.")  # Leaves this sample out.
    return float(numbers[-1])


def show_count(note: Note) -> None:
    if note.name == "vote":
        print("votes:", ", ".join(f"{count} for {answer}" for answer, count in note.data["counts"]))


async def main() -> None:
    agent = Agent("Show each operation on a line of its own.", default_model(), budget=Budget(tokens=50_000))
    agent.around("vote", SelfConsistency(samples=9, key=last_number, confidence=0.95))
    agent.on(Note, show_count)

    question = "What is 33 * 9 + 75?"
    print("one sample:", await agent.fork().ask(question))
    print("the winner:", await agent.ask(question, "vote"))
    print(f"{agent.usage.requests} requests; the buffer keeps {len(agent.messages)} messages")


anyio.run(main)
