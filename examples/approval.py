"""Ask at the terminal before a tool with a side effect runs. Anything but "y" refuses it."""

import sys

import anyio

from espy import Agent, Paused, ToolStart, default_model, react


def send_email(to: str, text: str) -> str:
    """Send an email."""
    print(f"[pretending to send {text!r} to {to!r}]")
    return "Sent."


async def main() -> None:
    agent = Agent("You are a helpful assistant.", default_model(), tools=[send_email])
    agent.on(ToolStart, lambda event: event.pause())
    agent.messages.push("Email team@example.com that lunch is at noon.")
    while True:
        try:
            return print(await agent.do_action(react))
        except Paused as paused:  # Here the agent could also be saved, and approved tomorrow.
            for call in paused.calls:
                print(f"Run {call.name} with {call.args}? [y/N] ", end="", flush=True)
                if sys.stdin.readline().strip().lower() == "y":
                    agent.approve(call.id)
                else:
                    agent.deny(call.id, "The user said no.")


anyio.run(main)
