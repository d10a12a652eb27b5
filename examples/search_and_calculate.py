"""Search the web, then calculate, with a model that needs no native tool calls.

Usage: SERPAPI_API_KEY=... python examples/search_and_calculate.py [QUESTION]

SERPAPI_BASE_URL names another search server.
"""

import os
import sys

import anyio

from espy import Agent, ToolEnd, default_model, react_text
from espy.toolkits import SerpAPI, calculator

QUESTION = "How tall is the Eiffel Tower in metres, and what is that number raised to the power of 0.23?"


async def main() -> None:
    try:
        search = SerpAPI(os.environ.get("SERPAPI_API_KEY"), base_url=os.environ.get("SERPAPI_BASE_URL"))
    except ValueError as error:
        sys.exit(str(error))
    agent = Agent(
        "Look facts up, and use the calculator for sums.", default_model(), tools=[search, calculator]
    )
    agent.on(ToolEnd, lambda event: print(f"{event.call.name}({event.args}) -> {str(event.result)[:200]}"))
    print(await agent.do_action(react_text, prompt=" ".join(sys.argv[1:]) or QUESTION))


if __name__ == "__main__":
    anyio.run(main)
