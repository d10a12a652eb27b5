"""A sync and an async listener, switched on by triggers, and one that hears an event."""

import datetime

import anyio

from espy import Agent, AgentListener, ModelEnd, default_model, io_completion


class Today(AgentListener):
    trigger = "today"

    def sync_method(self, agent: Agent) -> None:
        agent.messages.push(f"Today is {datetime.date.today():%A}.", role="system", transient=True)


class Translate(AgentListener):
    trigger = 1

    async def async_method(self, agent: Agent) -> None:
        question = agent.messages.pop(role="user").text
        english = await Agent("Translate into English. Say nothing else.", agent.model).ask(question)
        print(f"[translated: {english}]")
        agent.messages.push(english)


async def main() -> None:
    agent = Agent("You are terse.", default_model(), listeners=[Today(), Translate()])
    agent.on(ModelEnd, lambda event: print(f"[{event.usage.total_tokens} tokens in {event.duration:.1f} s]"))
    print(await agent.do_action(io_completion, trigger="today", prompt="Which day of the week is it?"))
    print(await agent.do_action(io_completion, trigger=1, prompt="Quelle est la capitale du Japon ?"))


anyio.run(main)
