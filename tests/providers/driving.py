"""What the provider tests have in common."""

from espy import Agent, Message, Request, Token

HI = Request(messages=(Message("user", "hi"),))


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


def ping() -> str:
    """Check the line."""
    return "pong"


def agent_on(server, provider="openai-chat", *, streamed=True, tools=(), messages=(), system=None, **options):
    """An agent that makes one attempt a call, unless told otherwise. `agent.data` holds its tokens."""
    model = server.model(provider, **{"max_retries": 0, **options})
    agent = Agent(system, model, tools=tools, messages=messages, data=[])
    if streamed:
        agent.on(Token, lambda event: agent.data.append(event.text))
    return agent


def results(agent):
    return [message.text for message in agent.messages if message.role == "tool"]


def blocks(request, kind):
    """The blocks of one type in a request on the Messages wire."""
    return [block for message in request.messages for block in message["content"] if block["type"] == kind]
