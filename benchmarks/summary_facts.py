"""How many of the user's facts a summary keeps, on the real local model. The chats are model-written."""

import sys
from importlib.util import find_spec

import anyio

from espy import Agent, CompletionModel, Message, Price
from espy.memory import Summarize

# Each turn is what the user says, the word that stands for its fact, and the reply.
CHATS = [
    [
        ("My name is Ingrid, and I am planning a trip.", "ingrid", "Gladly. Where would you like to go?"),
        ("To Lisbon, in the spring.", "lisbon", "A fine choice. It is mild there at that time of year."),
        ("I can spend 900 euros.", "900", "That is enough for a week, if you book early."),
        ("I am allergic to shellfish.", "shellfish", "Then ask about the stock in soups and rice dishes."),
    ],
    [
        ("My kettle is a Brewmax, and it has stopped.", "brewmax", "Sorry to hear it. When did you buy it?"),
        ("I bought it in February.", "february", "Then it is still under warranty. What is the order?"),
        ("The order is number 58213.", "58213", "Thank you. We can repair it or replace it."),
        ("Send the new one to Leeds.", "leeds", "I will arrange that. It takes about five working days."),
    ],
]
SEEDS = range(6)


async def facts_kept(chat, seed, *, from_transcript):
    # Only a model that has a price is asked in the conversation.
    model = CompletionModel(
        "local", seed=seed, temperature=0.7, price=None if from_transcript else Price(1, 1)
    )
    memory = Summarize(tokens=60, keep=1)
    messages = [
        Message(role, text)
        for said, _, reply in chat
        for role, text in (("user", said), ("assistant", reply))
    ]
    agent = Agent("You are a helpful assistant.", model, messages=messages, listeners=[memory])
    await agent.ask("Say OK.")
    return sum(fact in agent.messages[0].text.lower() for _, fact, _ in chat)


async def main():
    for name, from_transcript in (("in the conversation", False), ("from a transcript", True)):
        kept = [
            await facts_kept(chat, seed, from_transcript=from_transcript) for chat in CHATS for seed in SEEDS
        ]
        print(f"Asked {name}, it kept {sum(kept)} of {len(SEEDS) * sum(map(len, CHATS))} facts.")


if __name__ == "__main__":
    if find_spec("xllamacpp") is None:
        print("Skipped: this needs the local extra.")
        sys.exit()
    anyio.run(main)
