"""A served request's CPU time beside that of the litellm proxy, and many streams and threads held at once.

The proxy needs an environment of its own. Without one, only espy is measured:

    uv venv ~/.cache/espy-bars/litellm && uv pip install -p ~/.cache/espy-bars/litellm "litellm[proxy]"

`LITELLM_VENV` names another folder. The CPU time is read from /proc, so this runs only on Linux.
"""

import asyncio
import json
import os
import re
import resource
import secrets
import socket
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import httpx2

LITELLM = Path(os.environ.get("LITELLM_VENV") or Path.home() / ".cache/espy-bars/litellm") / "bin/litellm"
# With these, the proxy uses the copies in its own package, and makes no outside request.
LOCAL_COPIES = [
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
]
KEY = f"sk-{secrets.token_hex(16)}"
WORDS = [f"word{number} " for number in range(50)]
ROUNDS = 3
AT_ONCE = 8
STREAMS = 1000
THREADS = 500
# Each workload's prompt, which tells the mock how to reply, and its number of requests in a round.
WORKLOADS = {"whole": 120, "streamed": 40, "streamed, paced": 40}
PACE = 0.01


class Upstream:
    """The model: a mock of Chat Completions. It stops a `hold` stream after one word, until `release`."""

    def __init__(self) -> None:
        self.requests = 0
        self.release = asyncio.Event()
        head = {"id": "chatcmpl-1", "created": 1, "model": "mock", "object": "chat.completion"}
        usage = {"prompt_tokens": 10, "completion_tokens": 50, "total_tokens": 60}
        message = {"role": "assistant", "content": "".join(WORDS)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        self.whole = json.dumps({**head, "choices": [choice], "usage": usage})
        choices = [[{"index": 0, "delta": {"content": word}, "finish_reason": None}] for word in WORDS]
        choices.append([{"index": 0, "delta": {}, "finish_reason": "stop"}])
        chunks = [*({"choices": each} for each in choices), {"choices": [], "usage": usage}]
        events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        self.events = [f"data: {event}\n\n" for event in [*events, "[DONE]"]]

    async def connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                if not head.startswith(b"POST"):  # The proxy asks for the list of models as it starts.
                    writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                    continue
                length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                await self.answer(json.loads(await reader.readexactly(length)), writer)
        writer.close()

    async def answer(self, request: dict, writer: asyncio.StreamWriter) -> None:
        self.requests += 1
        prompt = request["messages"][-1]["content"]
        kind = "text/event-stream" if request.get("stream") else "application/json"
        writer.write(
            f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ntransfer-encoding: chunked\r\n\r\n".encode()
        )
        for part in [*(self.events if request.get("stream") else [self.whole]), ""]:
            writer.write(f"{len(part):x}\r\n{part}\r\n".encode())
            if prompt == "hold":
                await self.release.wait()
            elif "paced" in prompt:
                await asyncio.sleep(PACE)


class Proxy:
    """A running server, and a client of it."""

    def __init__(self, pid: int, client: httpx2.AsyncClient) -> None:
        self.pid = pid
        self.client = client

    def cpu(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self) -> float:
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1024

    async def ask(self, prompt: str, on_first_word=lambda: None) -> None:
        """Send one request, and check the whole reply."""
        body = {"model": "espy", "messages": [{"role": "user", "content": prompt}]}
        if prompt == "whole":
            response = await self.client.post("/v1/chat/completions", json=body)
            assert response.json()["choices"][0]["message"]["content"] == "".join(WORDS), response.text
            return
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        text = ""
        async with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            async for line in response.aiter_lines():
                for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                    text += choice["delta"].get("content") or ""
                    if choice["delta"].get("content") == WORDS[0]:
                        on_first_word()
        assert text == "".join(WORDS), text

    async def chat(self, prompt: str, on_first_word=lambda: None) -> None:
        """Run one turn of a new thread, and check the whole reply."""
        message = {"id": "m", "role": "user", "content": prompt}
        body = {"threadId": secrets.token_hex(8), "runId": "r", "messages": [message]}
        text = ""
        async with self.client.stream("POST", "/agui/espy", json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    event = json.loads(line[6:])
                    text += event.get("delta", "")
                    if event.get("delta") == WORDS[0]:
                        on_first_word()
        assert (text, event["type"]) == ("".join(WORDS), "RUN_FINISHED"), event

    async def cpu_ms(self, prompt: str, requests: int) -> float:
        async def client() -> None:
            for _ in range(requests // AT_ONCE):
                await self.ask(prompt)

        before = self.cpu()
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
        await asyncio.sleep(0.2)  # A server may do its bookkeeping after it has replied.
        return (self.cpu() - before) / requests * 1000


@asynccontextmanager
async def running(command: list, variables: dict, folder: str):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = await asyncio.create_subprocess_exec(
        *command,
        *("--host", "127.0.0.1", "--port", str(port)),
        env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, **variables},
        cwd=folder,
        stdout=asyncio.subprocess.DEVNULL,
    )
    options = {"headers": {"authorization": f"Bearer {KEY}"}, "timeout": 300, "trust_env": False}
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=1)
    try:
        async with httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", limits=limits, **options
        ) as client:
            while True:
                assert process.returncode is None, f"{command[0]} did not start"
                with suppress(httpx2.ConnectError):
                    await client.get("/v1/models")
                    break
                await asyncio.sleep(0.5)
            yield Proxy(process.pid, client)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def espy(url: str, folder: str):
    command = [sys.executable, "-m", "espy", "serve", "-m", "openai-chat:mock"]
    return running(command, {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "x", "ESPY_API_KEY": KEY}, folder)


def litellm(url: str, folder: str):
    model = {
        "model_name": "espy",
        "litellm_params": {"model": "openai/mock", "api_base": url, "api_key": "x"},
    }
    Path(folder, "config.yaml").write_text(json.dumps({"model_list": [model]}))
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL_COPIES}
    return running([LITELLM, "--config", "config.yaml"], {**variables, "LITELLM_MASTER_KEY": KEY}, folder)


async def compare(proxies: dict[str, Proxy], upstream: Upstream) -> None:
    print(f"CPU ms a request: the median of {ROUNDS} rounds, in which the servers take turns")
    for prompt, requests in WORKLOADS.items():
        times = {name: [] for name in proxies}
        for proxy in proxies.values():
            await proxy.cpu_ms(prompt, 2 * AT_ONCE)  # The first requests load modules.
        before = upstream.requests
        for _ in range(ROUNDS):
            for name, proxy in proxies.items():
                times[name].append(await proxy.cpu_ms(prompt, requests))
        assert upstream.requests - before == ROUNDS * requests * len(proxies)
        medians = {name: statistics.median(each) for name, each in times.items()}
        line = "  ".join(f"{name} {median:.2f}" for name, median in medians.items())
        ratio = f"  ratio {medians['litellm'] / medians['espy']:.1f}" if "litellm" in medians else ""
        print(f"{prompt:16} {line}{ratio}", flush=True)


async def hold(proxy: Proxy, upstream: Upstream, ask, count: int, what: str) -> None:
    """No stream may go on until every one of them has brought its first word to its client."""
    begun = asyncio.Semaphore(0)
    upstream.release.clear()
    before = proxy.megabytes()
    cpu_before = proxy.cpu()
    async with asyncio.timeout(600), asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(ask("hold", begun.release))
            await begun.acquire()
        began = time.perf_counter()
        (await proxy.client.get("/health")).raise_for_status()
        health = (time.perf_counter() - began) * 1000
        held = proxy.megabytes()
        upstream.release.set()
    each = (proxy.cpu() - cpu_before) / count * 1000
    print(f"{count} {what} were held at once, and all ended whole, for {each:.1f} ms of CPU each.")
    print(f"Memory went from {before:.0f} to {held:.0f} MB, and /health took {health:.0f} ms meanwhile.")


async def main() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    upstream = Upstream()
    mock = await asyncio.start_server(upstream.connection, "127.0.0.1", 0, backlog=2048)
    url = f"http://127.0.0.1:{mock.sockets[0].getsockname()[1]}/v1"
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        proxies = {"espy": await stack.enter_async_context(espy(url, folder))}
        if LITELLM.exists():
            proxies["litellm"] = await stack.enter_async_context(litellm(url, folder))
        else:
            print(f"There is no {LITELLM}, so only espy is measured.")
        await compare(proxies, upstream)
        await hold(proxies["espy"], upstream, proxies["espy"].ask, STREAMS, "streams")
        fresh = await stack.enter_async_context(espy(url, folder))
        await fresh.chat("streamed")  # It loads modules.
        for _ in range(ROUNDS):  # Memory must not grow from one round to the next.
            await hold(fresh, upstream, fresh.chat, THREADS, "threads")


if __name__ == "__main__":
    asyncio.run(main())
