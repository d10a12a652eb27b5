"""Carry one conversation, tool calls included, from one model to another.

`python examples/model_swap.py [PROVIDER:NAME]` names the second model. Without it, the second model is
the first with a shorter limit on its replies.
"""

import sys

from espy import Agent, CompletionModel, default_model


def stock(item: str) -> int:
    """How many of an item are in the warehouse."""
    return {"bolts": 120, "nuts": 45}.get(item.lower(), 0)


first = default_model()
agent = Agent("You are a terse storekeeper.", first, tools=[stock])
print(f"{first.name}: {agent.ask_sync('How many bolts are in stock?')}")

# The history is re-encoded for the new provider. If that one fails, the first model answers.
second = sys.argv[1] if len(sys.argv) > 1 else first.name
agent.model = CompletionModel(second, max_tokens=500, fallback=first)
print(f"{agent.model.name}: {agent.ask_sync('Is that enough for an order of 100?')}")
print(agent.usage)
