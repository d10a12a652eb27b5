"""A front desk hands the conversation to billing, which finds its tools by search and keeps state."""

import asyncio

from espy import Agent, ToolContext, ToolEnd, default_model, tool
from espy.toolkits import ToolSearch

model = default_model()


@tool(repeatable=True, sequential=True)
def identify(ctx: ToolContext, account: str) -> str:
    """Note which account the customer has."""
    ctx.agent.state["account"] = account
    return "Noted."


# The model is offered this one only once the customer is known.
@tool(repeatable=True, enabled=lambda agent: "account" in agent.state)
def balance(ctx: ToolContext) -> str:
    """What the customer owes."""
    return f"Account {ctx.agent.state['account']} owes 12 euros."


@tool(repeatable=True)
def opening_hours() -> str:
    """When the billing office is open."""
    return "From 9 to 5."


desk = Agent("Pass each customer to the right desk.", model, name="desk")
repairs = Agent("You help to mend kettles.", model, name="repairs", tools=[desk.as_handoff()])
billing = Agent(
    "You answer questions about bills.",
    model,
    name="billing",
    tools=[identify, ToolSearch([balance, opening_hours]), desk.as_handoff()],
)
desk.tools = [billing.as_handoff(), repairs.as_handoff()]


def interrupt(event: ToolEnd) -> None:
    """Stands in for a customer who types while the agent works."""
    if event.call.name == "transfer_to_billing":
        event.agent.steer("My account is 4711.")


async def main() -> None:
    chat = desk.fork()
    print(await chat.ask("How much do I owe?", listeners=[(ToolEnd, interrupt)]))
    print(f"Now: {chat.system} {chat.state}")


asyncio.run(main())
