"""Let Kimi, Ollama or any other model read a folder and look things up on Wikipedia.

Usage:
    ESPY_MODEL=ollama:qwen3 python examples/files_and_wikipedia.py [FOLDER [QUESTION]]
    ESPY_MODEL=moonshot:kimi-k2-thinking MOONSHOT_API_KEY=... python examples/files_and_wikipedia.py

WIKIPEDIA_BASE_URL names another MediaWiki.
"""

import os
import sys

import anyio

from espy import Agent, ToolStart, default_model
from espy.toolkits import Files, Wikipedia

QUESTION = "What is this folder about? Read a file or two, then explain its main subject from Wikipedia."


async def main() -> None:
    files = Files(sys.argv[1] if len(sys.argv) > 1 else ".")
    wikipedia = Wikipedia(base_url=os.environ.get("WIKIPEDIA_BASE_URL"))
    agent = Agent("Answer from what your tools find, briefly.", default_model(), tools=[files, wikipedia])
    agent.on(ToolStart, lambda event: print(f"{event.call.name}({event.args})"))
    print(await agent.ask(" ".join(sys.argv[2:]) or QUESTION))


if __name__ == "__main__":
    anyio.run(main)
