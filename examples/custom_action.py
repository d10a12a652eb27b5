"""An action is any async function of the agent: this one drafts, criticises on a fork, and rewrites."""

import anyio

from espy import Agent, default_model


async def polish(agent: Agent, topic: str) -> str:
    await agent.ask(f"Write a two-line poem about {topic}.")
    # On a fork, so that the criticism itself stays out of the conversation.
    weakness = await agent.fork().ask("Name the poem's weakest word, in one sentence.")
    return await agent.ask(f"Rewrite the poem. A reader said: {weakness}")


async def main() -> None:
    agent = Agent("You are a poet.", default_model())
    # If any of the three calls fails or time runs out, the buffer is as it was before.
    print(await agent.do_action(polish, "rain", timeout=300))


anyio.run(main)
