"""The flows of word_problems.py."""

from espy.evals import final_number
from espy.flows import SelfConsistency


async def direct(agent, item):
    return await agent.ask(f"{item['question']}\nReply with only the number.")


async def steps(agent, item):
    return await agent.ask(f"{item['question']}\nThink step by step, and end with the answer.")


vote = SelfConsistency(3, steps, key=final_number)
