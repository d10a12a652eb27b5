"""The OpenAI SDK at its cheapest, with no engine: bytes in and bytes out, through its public interface.

Each message is encoded once, so the history is already bytes when a turn starts.
"""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import httpx2
from fixtures import KEY, TIMEOUT, Tool, Turns, openai_tool
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from pydantic_core import from_json, to_json

PATH = "/chat/completions"


def message(role: str, text: str) -> bytes:
    return to_json({"role": role, "content": text})


def prefix(params: dict[str, Any]) -> bytes:
    """Everything before the first message, encoded once per agent."""
    return to_json(params)[:-1] + b',"messages":['


def body(head: bytes, messages: list[bytes], stream: bool = False) -> bytes:
    return b"".join((head, b",".join(messages), b'],"stream":true}' if stream else b"]}"))


async def events(response: httpx2.Response) -> AsyncIterator[list[Any]]:
    """The JSON events of each network read. Not a full SSE parser: one `data:` line per event."""
    rest = b""
    try:
        async for block in response.aiter_bytes():
            *lines, rest = (rest + block).split(b"\n")
            yield [from_json(line[6:]) for line in lines if line.startswith(b"data: {")]
    finally:
        await response.aclose()


class Lease(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, release: Callable[[], None]) -> None:
        self.stream = stream
        self.release = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self.stream.__aiter__()

    async def aclose(self) -> None:
        await self.stream.aclose()
        self.release()


class StackTransport(httpx2.AsyncBaseTransport):
    """A stack of one-connection pools, because httpcore2 rescans a whole pool on every request.

    Enough for a benchmark; it has no cap, idle expiry, proxy support or shutdown.
    """

    def __init__(self) -> None:
        self.ssl = httpx2.create_ssl_context()
        self.idle: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        pool = self.idle.pop() if self.idle else httpx2.AsyncHTTPTransport(verify=self.ssl)
        response = await pool.handle_async_request(request)
        response.stream = Lease(response.stream, partial(self.idle.append, pool))
        return response


def connect(url: str, model: str) -> Any:
    http = DefaultAsyncHttpxClient(transport=StackTransport())
    return AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, timeout=TIMEOUT, http_client=http), model


def make_agent(model: Any, tools: list[Tool]) -> Any:
    client, name = model
    params = {"model": name} | ({"tools": [openai_tool(t) for t in tools]} if tools else {})
    return client, prefix(params), {t.__name__: t for t in tools}


def make_history(turns: Turns) -> Any:
    return [message(*turn) for turn in turns]


async def run(agent: Any, prompt: str, history: Any) -> str:
    client, head, tools = agent
    messages = [*history, message("user", prompt)]
    while True:
        response = await client.post(PATH, content=body(head, messages), cast_to=httpx2.Response)
        reply = from_json(response.content)["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return reply["content"]
        messages.append(to_json(reply))
        for call in reply["tool_calls"]:
            result = await tools[call["function"]["name"]](**from_json(call["function"]["arguments"]))
            messages.append(to_json({"role": "tool", "tool_call_id": call["id"], "content": result}))


async def stream(agent: Any, prompt: str) -> AsyncIterator[str | None]:
    client, head, _ = agent
    content = body(head, [message("user", prompt)], stream=True)
    async for batch in events(await client.post(PATH, content=content, cast_to=httpx2.Response, stream=True)):
        for event in batch:
            if event["choices"]:
                yield event["choices"][0]["delta"].get("content")
