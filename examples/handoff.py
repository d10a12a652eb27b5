"""A handoff: a tool passes the conversation to another agent, which answers this turn and the later ones."""

import asyncio
from typing import Literal

from espy import Agent, ToolContext, default_model, tool

model = default_model()


@tool(repeatable=True)
def balance() -> str:
    """What the customer owes."""
    return "12 euros"


DESKS = {
    "billing": Agent("You answer questions about bills.", model, tools=[balance]),
    "repairs": Agent("You help to mend kettles.", model),
}


@tool(repeatable=True)
def hand_off(ctx: ToolContext, desk: Literal["billing", "repairs"]) -> str:
    """Pass the customer to the right desk."""
    # The tool loop reads these before each model call, and the buffer stays where it is.
    ctx.agent.system = DESKS[desk].system
    ctx.agent.model = DESKS[desk].model
    ctx.agent.tools = DESKS[desk].tools
    return f"You are now the {desk} desk."


async def main() -> None:
    agent = Agent("Pass each customer to the right desk.", model, tools=[hand_off])
    print(await agent.ask("How much do I owe?"))
    print(f"Now: {agent.system}")


asyncio.run(main())
