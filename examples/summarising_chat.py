"""A chat that stays short by summarising its older messages.

`python examples/summarising_chat.py` plays a fixed conversation; with `-`, it reads your lines instead.
"""

import sys

from espy import Agent, default_model, estimate_tokens
from espy.memory import Summarize

SCRIPT = [
    "I have five days in Lisbon in May, with 900 euros to spend. I don't eat fish. Where should I stay?",
    "I like old trams, tiled buildings and long walks, but not crowds. What should I see on the first day?",
    "I would also like one day outside the city, somewhere that I can reach by train. Where should I go?",
    "I will take only a small backpack, and I expect to be on my feet all day. What should I pack?",
    "Remind me: how much can I spend, and what don't I eat?",
]

# The limit is small so that a summary comes soon. A real chat would allow thousands of tokens.
agent = Agent("Answer in one sentence.", default_model(), listeners=[Summarize(tokens=120, keep=3)])

for line in filter(None, map(str.strip, sys.stdin if sys.argv[1:] == ["-"] else SCRIPT)):
    print(f"> {line}\n{agent.ask_sync(line)}")
    print(f"  [{len(agent.messages)} messages, about {estimate_tokens(agent.messages)} tokens]")

if agent.messages:
    print(f"\nThe buffer now starts with:\n{agent.messages[0].text}")
