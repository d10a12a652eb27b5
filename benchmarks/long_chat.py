"""What a long chat pays for its input under each memory, at a mock that bills as Anthropic does."""

import sys
from pathlib import Path

import anyio

sys.path.insert(0, str(Path(__file__).parents[1]))

from espy import Agent
from espy.memory import Summarize, Window
from tests.billing import Billing
from tests.loopback import Server

TURNS = 120
LIMIT = 30_000
HALF_A_TURN = "word " * 400  # The server counts four characters as a token.
MOST = {Window: 0.25, Summarize: 0.20}


async def measure(memory):
    with Server() as server:
        server.validate = False
        server.respond = billing = Billing(least=512, reply=lambda request: HALF_A_TURN)
        agent = Agent(
            "Be brief.", server.model("anthropic:claude-haiku-5-5"), listeners=[memory(tokens=LIMIT)]
        )
        for turn in range(TURNS):
            await agent.ask(f"Turn {turn}. {HALF_A_TURN}")
        return billing


if __name__ == "__main__":
    print("| memory | requests | input tokens | share of the uncached price |\n| --- | --: | --: | --: |")
    missed = []
    for memory, most in MOST.items():
        billing = anyio.run(measure, memory)
        tokens = sum(bill.tokens for bill in billing.bills)
        print(f"| `{memory.__name__}` | {len(billing.bills)} | {tokens:,} | {billing.share:.3f} |")
        if billing.share > most:
            missed.append(memory.__name__)
    sys.exit(f"A target was missed by: {', '.join(missed)}" if missed else 0)
