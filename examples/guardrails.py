"""Guardrails as listeners: one refuses a prompt before it is sent, and one redacts what the model says."""

import asyncio
import re

from espy import ActionStart, Agent, ModelEnd, default_model

CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){15}\d\b")
agent = Agent("You are a bank's assistant.", default_model())


class Refused(Exception):
    """The action rolls back, so the prompt is not kept."""


@agent.on(ActionStart)
def check_prompt(event: ActionStart) -> None:
    if event.prompt is not None and CARD_NUMBER.search(event.prompt.text):
        raise Refused("Please don't send card numbers here.")


@agent.on(ModelEnd)
def redact_reply(event: ModelEnd) -> None:
    if event.message is not None and CARD_NUMBER.search(event.message.text):
        event.message = CARD_NUMBER.sub("[card number]", event.message.text)


@agent.around("checked")
async def hold_back(agent: Agent, action):
    """Under an `around` listener, `ask_stream` shows nothing until the answer has been through the checks."""
    return await action(agent)


async def main() -> None:
    try:
        await agent.ask("Is 4111 1111 1111 1111 my card?")
    except Refused as refusal:
        print(refusal)
    async with await agent.ask_stream("Show me what a card number looks like.", "checked") as pieces:
        async for piece in pieces:
            print(piece)


asyncio.run(main())
