"""A search over tool-using trajectories, in which side effects wait until a branch has won.

A state is the conversation so far, and a step is one reply with its tool results. Branches get a stand-in
for `order`, which only says what it would do. The winner's orders are then placed, once.
"""

import anyio

from espy import Agent, Budget, Message, ToolCall, ToolError, default_model, tool
from espy.flows import TreeOfThought, fan_out

Trajectory = tuple[Message, ...]
PRICES = {"acme": 9, "bolton": 4, "crane": 6}
TASK = f"Order bolts from the cheapest of these suppliers: {', '.join(PRICES)}. Check their prices first."


@tool(repeatable=True)
def price(supplier: str) -> int:
    """What a supplier charges for a box of bolts."""
    if supplier.lower() not in PRICES:
        raise ToolError(f"The suppliers are {', '.join(PRICES)}.")
    return PRICES[supplier.lower()]


def order(supplier: str) -> str:
    """Order a box of bolts."""
    print(f"[placing a real order with {supplier}]")
    return "Ordered."


@tool(name="order", repeatable=True)
def plan_order(supplier: str) -> str:
    """Order a box of bolts."""
    return f"The order will be placed, at {price(supplier)} a box."


def orders_in(trajectory: Trajectory) -> list[ToolCall]:
    """The calls of `order` that the stand-in accepted."""
    accepted = {message.tool_call_id for message in trajectory if not message.is_error}
    calls = [call for message in trajectory for call in message.tool_calls]
    return [call for call in calls if call.name == "order" and call.id in accepted]


async def take_step(fork: Agent, trajectory: Trajectory) -> Trajectory:
    start = len(fork.messages)
    fork.messages.extend(trajectory)
    fork.tools = [price, plan_order]
    reply = fork.messages.push(await fork.complete(tools=fork.tools, temperature=1))
    await fork.run_tools(reply.tool_calls)
    return tuple(fork.messages[start:])


async def propose(fork: Agent, trajectory: Trajectory) -> list[Trajectory]:
    return await fan_out(fork, take_step, [trajectory] * 3)


def finished(trajectory: Trajectory) -> bool:
    has_answered = bool(trajectory) and trajectory[-1].role == "assistant"
    return has_answered or bool(orders_in(trajectory))


def evaluate(fork: Agent, trajectory: Trajectory) -> float:
    """One order scores more the cheaper it is. Before that, each price that is known is progress."""
    if not finished(trajectory):
        return len({m.text for m in trajectory if m.role == "tool" and not m.is_error})
    orders = orders_in(trajectory)
    return 10 - price(**orders[0].args) if len(orders) == 1 else 0


def outline(trajectory: Trajectory) -> list[str]:
    """The calls without their ids, so that two branches that did the same count as one."""
    return [f"{call.name}({call.args})" for message in trajectory for call in message.tool_calls]


async def shop(agent: Agent) -> None:
    flow = TreeOfThought(
        propose, evaluate, breadth=2, depth=4, finished=finished, key=lambda t: (outline(t), finished(t))
    )
    best = (await agent.do_action(flow, ())).best
    print("The best trajectory:", *outline(best.state), sep="\n  ")
    orders = orders_in(best.state)
    if len(orders) != 1:
        print("No branch made exactly one order, so none is placed.")
        return
    # This is the agent itself and no speculative fork, so the real tool runs, and listeners can refuse it.
    call = ToolCall("winner", "order", orders[0].args)
    agent.messages.push(Message("assistant", tool_calls=[call]))
    await agent.run_tools([call])


async def main() -> None:
    agent = Agent("You buy supplies.", default_model(), tools=[price, order], budget=Budget(requests=30))
    await agent.do_action(shop, prompt=TASK)
    print(f"{agent.usage.requests} requests")


anyio.run(main)
