"""An agent explores OpenAI's spec, then POSTs to /chat/completions for a joke, printing each step.

Usage: OPENAI_API_KEY=... python examples/openapi_joke.py SPEC

SPEC is the path or URL of openapi.yaml, from github.com/openai/openai-openapi. OPENAI_BASE_URL names
another server, and JOKE_MODEL the model to ask there.
"""

import os
import sys

import anyio

from espy import Agent, ToolEnd, ToolStart, default_model, react
from espy.toolkits import OpenAPIToolkit

SYSTEM = "You call an HTTP API. Find the operation and its required fields with json_explorer, then send it."


async def main(api: OpenAPIToolkit) -> None:
    agent = Agent(SYSTEM, default_model(), tools=[api])
    comedian = os.environ.get("JOKE_MODEL", "gpt-6-luna")
    prompt = f"Create a chat completion that asks the model {comedian} for a joke, and tell me the joke."
    async with agent.events(react, prompt=prompt) as run:
        async for event in run:
            if isinstance(event, ToolStart):
                print(f"> {event.call.name}({event.args})", flush=True)
            elif isinstance(event, ToolEnd):
                print(f"{str(event.result)[:300]}\n", flush=True)
    print(run.result)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.environ.get("OPENAI_API_KEY"):
        sys.exit(__doc__)
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    anyio.run(main, OpenAPIToolkit(sys.argv[1], base_url=os.environ.get("OPENAI_BASE_URL"), headers=headers))
