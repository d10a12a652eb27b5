"""The flows in samples/flows-journal-v1.jsonl.

The release wrote that sample by running this file. Never write it again with a later version.
"""

import itertools
import json
from pathlib import Path

import anyio

from espy import Agent, journal
from espy.flows import Chain, SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel

SAMPLE = Path(__file__).parents[1] / "samples" / "flows-journal-v1.jsonl"


async def run(model):
    agent = Agent(None, model, listeners=[("vote", SelfConsistency(3))])
    results = [
        await agent.ask("One?", "vote"),
        (await agent.do_action(SelfConsistency(7, confidence=0.8).vote, prompt="Two?")).samples,
        await agent.do_action(Chain("Three {input}", SelfConsistency(2, SelfConsistency(2))), "?"),
    ]
    for strategy in ("beam", "dfs", "mcts"):
        flow = TreeOfThought(breadth=1, depth=2, strategy=strategy, rollouts=2)
        results.append(str(await agent.do_action(flow, f"By {strategy}?")))
    return json.loads(json.dumps(results))


async def write_sample():
    words = itertools.cycle(["red", "blue", "red", "green", "red"])
    verdicts = itertools.cycle(["wrong", "right", "unsure"])

    def reply(messages):
        if "Check the work" in messages[-1].text:
            return json.dumps({"check": "Done.", "verdict": next(verdicts)})
        return next(words)

    with journal(SAMPLE):
        results = await run(ScriptedModel(reply))
    SAMPLE.with_name("flows-results-v1.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    anyio.run(write_sample)
