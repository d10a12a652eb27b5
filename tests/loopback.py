"""The `server` fixture: a keep-alive loopback server that speaks all five wires, and embeddings.

    server.reply("Hello")                                  # queued; rendered for whichever wire asks
    server.reply(tool_calls=[("add", {"a": 1})])           # or ToolCall(...), or (name, args, id)
    server.respond = lambda request: f"{request.text}!"    # once the queue is empty; text, Reply or Raw
    server.error(429, "slow down", headers={"retry-after": "1"})
    server.events({"choices": []}, b": raw bytes\\n\\n", 0.1, STALL)    # a float pauses
    agent = Agent(None, server.model("anthropic"))
    server.requests[-1].body

A request that the real API would reject gets a 400 and fails the test.
"""

import json
import select
import selectors
import socket
import socketserver
import struct
import threading
import time
import zlib
from collections import deque
from contextlib import suppress

import anyio
import attrs
import pytest

from espy import CompletionModel
from espy.providers.catalog import PROVIDERS
from tests.providers import gemini, ollama
from tests.providers.rendering import Reply, render, sse
from tests.providers.rules import problems

__all__ = ["KEY", "RESET", "STALL", "WIRES", "Raw", "Reply", "Server"]

KEY = "sk-loopback-0123456789abcdef"
WIRES = ("openai-chat", "openai", "anthropic")
RESET = object()
"""As a part of a body: drop the connection."""
STALL = object()
"""As a part of a body: say no more until the client hangs up."""
CREDENTIALS = (
    "ESPY_MODEL",
    "OPENAI_",  # The SDKs read more variables than the rows name.
    "ANTHROPIC_",
    *(name for row in PROVIDERS.values() for name in (row.url_variable, *row.key_variables) if name),
)


@attrs.define
class Raw:
    """A response, byte for byte. Each part is bytes, seconds to pause, an `Event` to await, RESET or STALL.

    With `status=None` not even the head is sent.
    """

    parts: list
    status: int | None = 200
    headers: dict = attrs.field(factory=lambda: {"content-type": "application/json"})


@attrs.define
class Received:
    path: str
    headers: dict
    body: dict

    @property
    def wire(self):
        path = self.path.partition("?")[0]
        ends = {"/completions": "chat", "/responses": "responses", "/embeddings": "embeddings"}
        ends |= {"Content": "gemini", ":batchEmbedContents": "gemini-embeddings"}
        ends |= {"/api/chat": "ollama", "/api/show": "ollama-show", "/api/embed": "ollama-embeddings"}
        return next((wire for end, wire in ends.items() if path.endswith(end)), "anthropic")

    @property
    def stream(self):
        return bool(self.body.get("stream")) or self.path.endswith("alt=sse")

    @property
    def messages(self):
        return self.body.get("messages") or self.body.get("input") or self.body.get("contents")

    @property
    def text(self):
        """The text of the last message or tool result."""
        content = self.messages[-1]
        while not isinstance(content, str):
            if isinstance(content, list):
                content = content[-1]
            else:
                keys = ("text", "content", "output", "parts", "functionResponse", "response", "error")
                content = next((content[key] for key in keys if content.get(key)), "")
        return content


def embed(text):
    """A vector that is near those of texts with the same words."""
    vector = [0.0] * 64
    for word in text.lower().split():
        vector[zlib.crc32(word.strip(".,?!").encode()) % 64] += 1.0
    return vector


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 2048
    timeout = 0  # `handle_request` must not wait for a client that has gone again.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.root = f"http://127.0.0.1:{self.server_address[1]}"
        self.url = f"{self.root}/v1"
        self.requests = []
        self.respond = None
        self.embed = embed
        self.shown = ollama.SHOWN
        self.validate = True
        self.problems = []
        self.connections = 0
        self.sockets = set()
        self.closing = threading.Event()
        self._queue = deque()
        self._waker, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def _accept(self):
        """Unlike `serve_forever`, this does not poll, so closing the server takes no time."""
        with self._woken, selectors.DefaultSelector() as selector:
            selector.register(self, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while selector.select() and not self.closing.is_set():
                self.handle_request()

    @property
    def open_connections(self):
        return len(self.sockets)

    async def wait_for_connections(self, count, seconds=5):
        """Wait until at most `count` connections are open."""
        with anyio.fail_after(seconds):
            while self.open_connections > count:
                await anyio.sleep(0.005)

    def model(self, provider="openai-chat", **options):
        """A `CompletionModel` on this server. `provider` may be a whole spec."""
        spec = provider if ":" in provider else f"{provider}:test"
        url = self.root if spec.startswith("anthropic") else self.url
        return CompletionModel(spec, **{"base_url": url, "api_key": KEY, **options})

    def reply(self, text="", **fields):
        """Queue a `Reply`."""
        self._queue.append(Reply(text, **fields))

    def raw(self, *parts, status=200, headers=None):
        """Queue a `Raw` response."""
        self._queue.append(Raw(list(parts), status, {"content-type": "application/json", **(headers or {})}))

    def json(self, body, *, status=200, headers=None):
        self.raw(json.dumps(body).encode(), status=status, headers=headers)

    def error(self, status, message="failed", *, headers=None, **fields):
        self.json({"error": {"message": message, **fields}}, status=status, headers=headers)

    def events(self, *events):
        """Queue a stream. A dict or a str is one event; anything else is a part of a `Raw`."""
        parts = [sse(event) if isinstance(event, dict | str) else event for event in events]
        self.raw(*parts, headers={"content-type": "text/event-stream"})

    def reset(self):
        """Queue a connection that drops with no response."""
        self.raw(RESET, status=None)

    def stall(self):
        """Queue a response that never comes."""
        self.raw(STALL, status=None)

    def answer(self, request):
        if request.wire == "ollama-show":
            return Raw([json.dumps(self.shown).encode()])
        self.requests.append(request)
        if request.wire == "ollama-embeddings" and not self._queue:
            return Raw([json.dumps({"embeddings": list(map(self.embed, request.body["input"]))}).encode()])
        if self.validate and (found := problems(request.wire, request.body)):
            return self._reject(found)
        if request.wire == "gemini-embeddings" and not self._queue:
            return Raw([json.dumps(gemini.embeddings(request.body, self.embed)).encode()])
        if request.wire == "embeddings" and not (self._queue and isinstance(self._queue[0], Raw)):
            texts = request.body["input"]
            data = [{"index": i, "embedding": self.embed(text)} for i, text in enumerate(texts)]
            tokens = sum(len(text.split()) for text in texts)
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return Raw([json.dumps({"data": data, "usage": usage}).encode()])
        try:
            answer = self._queue.popleft()
        except IndexError:
            if self.respond is None:
                return self._reject(["no reply was queued for this request"])
            answer = self.respond(request)
        if isinstance(answer, Raw):
            return answer
        reply = Reply(answer) if isinstance(answer, str) else answer
        time.sleep(reply.delay)
        streamed = "application/x-ndjson" if request.wire == "ollama" else "text/event-stream"
        kind = streamed if request.stream else "application/json"
        parts = render(reply, request.wire, request.stream, len(self.requests))
        return Raw(parts, 200, {"content-type": kind, "x-request-id": f"req_{len(self.requests)}"})

    def _reject(self, found):
        self.problems += found
        return Raw([json.dumps({"error": {"message": "; ".join(found)}}).encode()], 400)

    def process_request(self, request, client_address):
        self.connections += 1
        self.sockets.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        request.close()
        self.sockets.discard(request)

    def close(self):
        self.closing.set()
        self._waker.close()
        self._thread.join()
        for each in list(self.sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def __exit__(self, *_):
        self.close()


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            while (request := self._read()) and self._write(self._answer(request)):
                pass

    def _answer(self, request):
        try:
            return self.server.answer(request)
        except Exception as error:
            return self.server._reject([f"the test's own responder raised {error!r}"])

    def _read(self):
        start, headers = self.rfile.readline().split(), {}
        while line := self.rfile.readline().strip():
            name, _, value = line.decode().partition(":")
            headers[name.lower()] = value.strip()
        size = int(headers.get("content-length", 0))
        body = self.rfile.read(size)
        return Received(start[1].decode(), headers, json.loads(body)) if body and len(body) == size else None

    def _write(self, raw):
        send = self.request.sendall
        if raw.status is not None:
            head = "".join(f"{name}: {value}\r\n" for name, value in raw.headers.items())
            send(f"HTTP/1.1 {raw.status} X\r\n{head}transfer-encoding: chunked\r\n\r\n".encode())
        for part in raw.parts:
            if part is RESET:
                time.sleep(0.05)  # A reset discards what the client has yet to read.
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return False
            if part is STALL:
                poll = select.poll()
                poll.register(self.request, select.POLLIN)
                poll.poll()
                return False
            if isinstance(part, threading.Event):
                while not (part.wait(0.01) or self.server.closing.is_set()):
                    pass
            elif isinstance(part, int | float):
                self.server.closing.wait(part)
            elif part:
                send(part if raw.status is None else b"%x\r\n%b\r\n" % (len(part), part))
        if raw.status is not None:
            send(b"0\r\n\r\n")
        return raw.status is not None


@pytest.fixture
def no_credentials(monkeypatch):
    """An environment with no provider's key or address in it."""
    import os

    for name in [name for name in os.environ if name.startswith(CREDENTIALS)]:
        monkeypatch.delenv(name)


@pytest.fixture
def server(no_credentials):
    with Server() as running:
        yield running
    assert not running.problems
