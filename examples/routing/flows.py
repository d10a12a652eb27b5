"""Three ways to route a shop's messages to a team. Which is best, and what does it cost?

In this folder: espy eval flows.py:plain flows.py:vote flows.py:examples items.csv --score exact:team -o runs

The messages here and in items.csv are model-written and model-labelled, for this project.
"""

from typing import Literal

from espy.evals import Recipe
from espy.flows import SelfConsistency

TEAMS = ("accounts", "billing", "repairs", "shipping")
SOLVED = [
    ("I forgot my password and can't log in.", "accounts"),
    ("Please change the email on my profile.", "accounts"),
    ("How do I close my account?", "accounts"),
    ("The sign-in code never reaches my phone.", "accounts"),
    ("You charged my card twice.", "billing"),
    ("Can I get an invoice with the tax on it?", "billing"),
    ("My refund is less than the price I paid.", "billing"),
    ("The discount was not taken off my payment.", "billing"),
    ("The kettle has stopped heating.", "repairs"),
    ("My lamp is broken and won't turn on.", "repairs"),
    ("The blender leaks and makes a loud noise.", "repairs"),
    ("Can you fix a cracked screen under warranty?", "repairs"),
    ("Where is my parcel?", "shipping"),
    ("Do you deliver to Norway?", "shipping"),
    ("The courier left my order at the wrong address.", "shipping"),
    ("Tracking says that the package is late.", "shipping"),
]


async def plain(agent, item):
    return await agent.ask(item["message"], output=Literal[TEAMS])


vote = SelfConsistency(3, plain)
examples = Recipe(prompt="message", labels=TEAMS, examples=SOLVED, nearest=3, params={"temperature": 0})
