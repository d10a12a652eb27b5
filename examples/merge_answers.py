"""Several models answer at once, and one merges what they said.

`python examples/merge_answers.py [MODEL ...]` names the models, each as PROVIDER:NAME. The first one
merges. Without them, the default model answers three times.
"""

import sys

import anyio

from espy import Agent, CompletionModel, Model, ProviderError, default_model, io_completion
from espy.flows import fan_out

MODELS = [CompletionModel(spec) for spec in sys.argv[1:]] or [default_model()] * 3


async def draft(fork: Agent, model: Model) -> str | ProviderError:
    fork.model = model
    try:
        return await io_completion(fork)
    except ProviderError as error:  # One provider's outage should not lose the other drafts.
        print(f"{fork.model.name} failed: {error}", file=sys.stderr)
        return error


async def merged(agent: Agent) -> str:
    drafts = [each for each in await fan_out(agent, draft, MODELS) if isinstance(each, str)]
    listing = "\n".join(f"<draft>{text}</draft>" for text in drafts)
    print(listing)
    # The drafts are transient, so the buffer keeps only the question and the merged answer.
    task = "Merge these drafts into one answer to my question. Leave out what is wrong or repeated."
    agent.messages.push(f"{listing}\n\n{task}", transient=True)
    return await io_completion(agent)


async def main() -> None:
    agent = Agent("Answer in at most two sentences.", MODELS[0])
    print("merged:", await agent.do_action(merged, prompt="Why do leaves change colour in autumn?"))
    print(f"{agent.usage.requests} requests; the buffer keeps {len(agent.messages)} messages")


anyio.run(main)
