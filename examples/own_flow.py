"""A flow of your own: draft in several styles at once, then let the model pick."""

import anyio

from espy import Agent, default_model
from espy.flows import fan_out


async def best_of(agent: Agent, task: str) -> str:
    styles = ["plain", "playful", "formal"]
    drafts = await fan_out(agent, Agent.ask, [f"{task} Make it {style}." for style in styles])
    listing = "\n".join(f"- {draft}" for draft in drafts)
    return await agent.ask(f"{task} Here are some drafts:\n{listing}\nRepeat the best one, and nothing else.")


agent = Agent("Reply in one line.", default_model())
print(anyio.run(agent.do_action, best_of, "Write a slogan for a bakery."))
