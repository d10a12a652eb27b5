"""Stream an answer, get a typed value, and fire a listener by its trigger.

With no API key it runs a small model on this machine: `uv run --extra local examples/quickstart.py`.
"""

import anyio
import attrs

from espy import Agent, default_model, function_completion, io_completion, stream_completion


@attrs.frozen
class Person:
    name: str
    age: int


def add_facts(agent: Agent) -> None:
    print("[the 'facts' listener fired]")
    question = agent.messages.pop(role="user")
    agent.messages.push(f"Facts: the library opens at 9:30 am.\nQuestion: {question.text}")


async def main() -> None:
    agent = Agent("You are a helpful assistant. Answer in one or two sentences.", default_model())
    agent.on("facts", add_facts)

    print("A streamed answer:")
    async with await agent.do_action(stream_completion, prompt="Why is the sky blue?") as pieces:
        async for piece in pieces:
            print(piece, end="", flush=True)

    print("\n\nA typed value:")
    print(await agent.do_action(function_completion, Person, prompt="Ada is 36. Give her name and age."))

    print("\nA listener, switched on by its trigger:")
    print(await agent.do_action(io_completion, trigger="facts", prompt="When does the library open?"))

    print(f"\n{agent.usage.requests} requests, {agent.usage.total_tokens} tokens")


anyio.run(main)
