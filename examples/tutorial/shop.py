"""The flow of docs/tutorial.md: the model writes the arithmetic, and Python works it out.

The questions here and in the two CSV files are model-written. The answers in orders.csv were computed.
"""

from espy import Agent, CompletionModel, ToolError
from espy.rag import FewShot
from espy.toolkits import calculator

EXAMPLES = [
    ("What do 4 pens cost at $2 each, plus $5 for postage?", "4 * 2 + 5"),
    ("A pack of 8 towels costs $72. What does one cost?", "72 / 8"),
    ("I take 11 pots at $6 each and 5 pans at $21 each. How much is that?", "11 * 6 + 5 * 21"),
]

model = CompletionModel("local", temperature=0)
shop = Agent("You work out prices for a shop. End with the amount.", model)


@shop.around("calc")
async def calculate(agent, action):
    fork = agent.fork()
    fork.system = "Write only the arithmetic that answers the question. Do not work it out."
    fork.insert_listener(FewShot(EXAMPLES))
    arithmetic = await action(fork)
    try:
        answer = f"{arithmetic} = {calculator(arithmetic)}"
    except ToolError:  # It was not arithmetic, so let the model answer in its own way.
        return await action(agent)
    agent.messages.push(answer, role="assistant")
    return answer


async def plain(agent, item):
    return await agent.ask(item["question"])


async def calc(agent, item):
    return await agent.ask(item["question"], "calc")
