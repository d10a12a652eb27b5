"""A cascade: the cheap model answers if three of its samples agree, and otherwise the dear one does.

`python examples/cascade.py [CHEAP DEAR]` names the models, each as PROVIDER:NAME. Without them, the
default model plays both parts.
"""

import sys

import anyio

from espy import Agent, CompletionModel, Note, default_model, function_completion
from espy.flows import Cascade, SelfConsistency, Vote


async def number(fork: Agent) -> int:
    return await fork.do_action(function_completion, int)


def is_unanimous(fork: Agent, vote: Vote[int]) -> bool:
    return max(vote.counts.values()) == 3


def show_steps(note: Note) -> None:
    if note.name == "cascade":
        print("  asked:", ", then ".join(step["model"] for step in note.data["steps"]))


async def main() -> None:
    models = [CompletionModel(spec) for spec in sys.argv[1:]] or [default_model()] * 2
    cascade = Cascade(models, is_unanimous, SelfConsistency(3, number).vote)

    agent = Agent("You do arithmetic.", models[0], listeners=[(Note, show_steps)])
    for question in ("What is 3 + 4?", "What is 487 * 362 - 9041?"):
        print(question)
        vote = await agent.fork().do_action(cascade, question)
        print(f"  answer: {vote.answer}, from the votes {vote.counts}")
    print(agent.usage)


anyio.run(main)
