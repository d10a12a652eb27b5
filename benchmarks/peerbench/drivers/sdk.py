"""The official SDK as its README uses it, with a hand-written tool loop."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fixtures import KEY, TIMEOUT, Tool, Turns, openai_tool
from openai import AsyncOpenAI


def connect(url: str, model: str) -> Any:
    return AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, timeout=TIMEOUT), model


def make_agent(model: Any, tools: list[Tool]) -> Any:
    client, name = model
    params = {"model": name} | ({"tools": [openai_tool(t) for t in tools]} if tools else {})
    return client, params, {t.__name__: t for t in tools}


def make_history(turns: Turns) -> Any:
    return [{"role": role, "content": text} for role, text in turns]


async def run(agent: Any, prompt: str, history: Any) -> str:
    client, params, tools = agent
    messages = [*history, {"role": "user", "content": prompt}]
    while True:
        message = (await client.chat.completions.create(messages=messages, **params)).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = await tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def stream(agent: Any, prompt: str) -> AsyncIterator[str | None]:
    client, params, _ = agent
    messages = [{"role": "user", "content": prompt}]
    async for chunk in await client.chat.completions.create(messages=messages, stream=True, **params):
        if chunk.choices:
            yield chunk.choices[0].delta.content
