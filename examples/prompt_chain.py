"""A chain of prompts and actions, each given the result of the one before."""

import anyio

from espy import Agent, default_model
from espy.flows import Chain


async def first_line(agent: Agent, text: str) -> str:
    """Any action can be a step, even one that calls no model."""
    return text.strip().partition("\n")[0]


advertise = Chain(
    "In one sentence, name the main benefit of {input}.",
    "Write one short slogan for this benefit: {input}",
    first_line,
    "Translate this into French: {input}",
)


async def main() -> None:
    agent = Agent("You write advertisements. Reply with the text only.", default_model())
    slogan = await agent.do_action(advertise, "a folding bicycle")

    for message in agent.messages[:-1]:  # The steps are one conversation.
        print(f"{message.role}: {message.text}")
    print(f"\n{slogan}")


anyio.run(main)
