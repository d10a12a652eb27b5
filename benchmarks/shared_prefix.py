"""What a shared prefix costs, and how close a paced batch comes to a server's limit.

Usage: python benchmarks/shared_prefix.py [cost] [rates] [local]

`cost` and `rates` use a loopback server that follows the providers' written rules. `local` uses the real
local model.
"""

import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import anyio

sys.path.insert(0, str(Path(__file__).parents[1]))

from espy import Agent, CompletionModel, Message, ModelEnd
from espy.batch import run_batch
from espy.flows import SelfConsistency, fan_out
from tests.billing import Billing, RateLimit
from tests.loopback import Server

BEGINS = 0.3
ENDS = 1.2
PREFIX = "word" * 10_000  # The server counts four characters as a token.
QUESTIONS = [f"Question {number}: {'word' * 100}" for number in range(64)]
MODELS = {
    "Anthropic": "anthropic:claude-haiku-5-5",
    "OpenAI, from GPT-5.6": "openai:gpt-6.2",
    "OpenAI, earlier": "openai:gpt-5.4",
}


async def batch(agent, items):
    async def answer(fork, item):
        return await fork.ask(item)

    with tempfile.TemporaryDirectory() as folder:
        await run_batch(answer, items, Path(folder, "out.jsonl"), agent=agent, concurrency=16, progress=False)


async def vote(model):
    await Agent("Be brief.", model).do_action(SelfConsistency(8), prompt=PREFIX)


async def branches(model):
    agent = Agent("Be brief.", model)
    agent.messages.extend([Message("user", PREFIX), Message("assistant", "I have read it.")])
    await fan_out(agent, Agent.ask, QUESTIONS[:16])


async def one_system_prompt(model):
    await batch(Agent(PREFIX, model), QUESTIONS)


async def short_vote(model):
    await Agent("Be brief.", model).do_action(SelfConsistency(8), prompt=QUESTIONS[0])


# Each work, with the most that it may cost under Anthropic's rules and the most single calls it may take.
WORKS = {
    "a vote of 8": (vote, 0.27, 1.6),
    "16 branches": (branches, 0.19, 1.6),
    "a batch of 64": (one_system_prompt, 0.14, 5),
    "a short vote of 8": (short_vote, 1.0, 1.2),
}


async def measure(work, spec, **options):
    """The share of the uncached input price that the work pays, and its time in single calls."""
    with Server() as server:
        server.validate = False
        model = server.model(spec, **options)
        server.reply("ok")
        await batch(Agent(None, model), ["This loads the SDK, the price list and what a batch needs."])
        server.respond = billing = Billing(BEGINS, ENDS, least=512 if "claude" in spec else 1024)
        began = time.perf_counter()
        await work(model)
        return billing.share, (time.perf_counter() - began) / ENDS


async def cost():
    print(f"| work | {' | '.join(MODELS)} | Anthropic, stagger=False |")
    met = True
    for name, (work, most_share, most_time) in WORKS.items():
        results = [await measure(work, spec) for spec in MODELS.values()]
        results.append(await measure(work, MODELS["Anthropic"], stagger=False))
        print(f"| {name} | {' | '.join(f'{share:.3f} in {took:.2f}' for share, took in results)} |")
        met &= results[0][0] <= most_share and results[0][1] <= most_time
    return met


async def paced(name, limit, size, items):
    with Server() as server:
        server.validate = False
        server.respond = rate_limit = RateLimit(limit, size=size)
        await batch(
            Agent(None, server.model(**{name: limit})), [f"{n} {'word' * size}" for n in range(items)]
        )
    # The first and the last minute's worth are compared, so that a burst at the start gains nothing.
    a_minute = limit // size
    times = rate_limit.accepted
    periods = [later - earlier for earlier, later in zip(times, times[a_minute:], strict=False)]
    reached = 60 * len(periods) / sum(periods)
    print(f"{name}={limit}: {items} items, {rate_limit.refused} got a 429, {reached:.0%} of the limit")
    return not rate_limit.refused and reached >= 0.9


async def rates():
    return all([await paced("rpm", 600, 1, 900), await paced("tpm", 100_000, 500, 400)])


async def local():
    if find_spec("xllamacpp") is None:
        print("Skipped: this needs the local extra.")
        return True
    prompt = " ".join(f"Box {number} holds {number * 7 % 31} nails." for number in range(150))
    agent = Agent("Be brief.", CompletionModel("local", max_tokens=8))
    calls = []
    agent.on(ModelEnd, lambda event: calls.append(event.usage))
    await agent.do_action(SelfConsistency(5), prompt=f"{prompt} How many nails are in box 3?")
    read = [call.input_tokens - call.cached_tokens for call in calls]
    print(f"A vote of 5 on a prompt of {calls[0].input_tokens:,} tokens. Each call read: {read}")
    return sum(read) < 1.05 * calls[0].input_tokens


if __name__ == "__main__":
    parts = {"cost": cost, "rates": rates, "local": local}
    missed = [name for name in sys.argv[1:] or parts if not anyio.run(parts[name])]
    sys.exit(f"A target was missed in: {', '.join(missed)}" if missed else 0)
