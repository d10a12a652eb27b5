"""Ways to reach a served app: in this task, on either event loop, or through a real port."""

import json
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx2
import openai
import uvicorn

from espy import Agent
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


def http(app, **options):
    """An HTTP client that calls the app directly. It sees a response only once that has ended."""
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost", **options)


def sdk(app, api_key="unused"):
    return openai.AsyncOpenAI(base_url="http://localhost/v1", api_key=api_key, http_client=http(app))


async def post(app, *, headers=None, **fields):
    body = json.dumps({"model": "espy", "messages": HI, **fields})
    return await http(app).post(
        CHAT, content=body, headers={"content-type": "application/json", **(headers or {})}
    )


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def text_of(response):
    """The answer in a response, whole or streamed."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"][0]["message"]["content"]
    assert response.text.endswith("data: [DONE]\n\n"), response.text
    return "".join(
        choice["delta"].get("content", "") for each in events(response) for choice in each["choices"]
    )


class Stuck:
    """An agent whose model never answers. It counts the calls that are waiting, and votes under `vote`."""

    def __init__(self):
        self.waiting = 0
        self.agent = Agent(None, ScriptedModel(self._never))
        self.agent.around("vote", SelfConsistency(3))

    async def _never(self, messages):
        self.waiting += 1
        try:
            await anyio.sleep_forever()
        finally:
            self.waiting -= 1

    async def until(self, count):
        with anyio.fail_after(20):
            while self.waiting != count:
                await anyio.sleep(0.005)


@asynccontextmanager
async def raw_call(app, body, *, path=CHAT, server=("127.0.0.1", 80)):
    """Post through ASGI itself, and give what the app sends as it comes. Leaving the block hangs up."""
    headers = [(b"host", b"localhost"), (b"content-type", b"application/json"), (b"accept", b"*/*")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]
    gone = anyio.Event()
    writer, reader = anyio.create_memory_object_stream(100)

    async def receive():
        if unread:
            return unread.pop()
        await gone.wait()
        return {"type": "http.disconnect"}

    with writer, reader, anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            group.start_soon(app, {**scope, "server": server}, receive, writer.send)
            yield reader
            gone.set()


class Port:
    """One uvicorn in a thread, for whichever app was last given to `serve`."""

    def __init__(self, url):
        self.url = url
        self._app = None

    def serve(self, app):
        self._app = app
        return self.url

    async def __call__(self, scope, receive, send):
        await self._app(scope, receive, send)


@contextmanager
def open_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = Port(f"http://127.0.0.1:{listener.getsockname()[1]}")
        config = uvicorn.Config(port, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()
