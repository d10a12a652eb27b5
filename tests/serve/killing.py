"""Two workers on one port, killed while clients chat and approve, and the checks on what is left."""

import itertools
import multiprocessing
import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import httpx
import uvicorn

from espy import Agent, ToolCall, tool
from espy.conversations import Conversations
from espy.serve import create_app
from espy.testing import ScriptedModel
from tests.conversations.killing import read, record
from tests.serve.threads import Run, answer, anyone, body_of

THREADS = ("a", "b", "c")
CLIENTS = 6  # Two share each thread, so they steer each other, wait, and race to approve.


def work(listener, address, log, seed):
    rng = random.Random(seed)

    async def maybe_die(chance):
        await anyio.sleep(rng.uniform(0, 0.01))
        if rng.random() < chance:
            os.kill(os.getpid(), signal.SIGKILL)

    @tool(approval=True)
    async def refund(call: str) -> str:
        await maybe_die(0.03)
        record(log, "ran", call)
        await maybe_die(0.03)
        return f"refunded {call}"

    async def model(messages):
        await maybe_die(0.01)
        last = messages[-1]
        if last.role == "user" and last.text.endswith("!"):
            return ToolCall("call_0", "refund", {"call": f"{rng.getrandbits(64):x}"})
        return f"re {last.text}"

    agent = Agent(None, ScriptedModel(model), tools=[refund])
    app = create_app(agent, conversations=Conversations(address), may_approve=anyone)
    uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none")).run([listener])


def chat(url, log, number, done):
    """Take turns until `done`. A request that a kill cuts off is sent again, as a front end would."""
    rng = random.Random(number)
    thread = THREADS[number % len(THREADS)]
    limits = httpx.Limits(max_keepalive_connections=0)  # Each request may go to either worker.
    with httpx.Client(base_url=url, timeout=60, trust_env=False, limits=limits) as client:

        def post(body):
            while True:
                with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
                    return client.post("/agui/espy", json=body)
                record(log, "cut off")

        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            text = f"{number}.{turn}{rng.choice('.!')}"
            run = Run(post(body_of(text, thread=thread)).text)
            assert run.outcome in ("success", "interrupt"), run.end
            record(log, "finished", thread, text, run.text)
            for interrupt in run.end["outcome"].get("interrupts", ()):
                response = post(body_of(thread=thread, resume=answer(interrupt["id"], approved=True)))
                if response.status_code != 409:
                    assert Run(response.text).outcome in ("success", "interrupt"), response.text
                    record(log, "approved", interrupt["metadata"]["args"]["call"])


def run(address, log, *, kills):
    """Keep two workers up until `kills` of them have died of SIGKILL, and count what happened."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.conversations.warm", "psycopg", __name__])
    rng = random.Random(0)
    seeds = itertools.count()
    done = threading.Event()
    log.touch()
    alive = []
    killed = 0
    size_at_last_kill = 0
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(CLIENTS) as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        clients = [pool.submit(chat, url, log, number, done) for number in range(CLIENTS)]
        try:
            while not all(client.done() for client in clients):
                while len(alive) < 2:
                    alive.append(context.Process(target=work, args=(listener, address, log, next(seeds))))
                    alive[-1].start()
                time.sleep(rng.uniform(0, 0.05))
                if log.stat().st_size > size_at_last_kill + 1500:  # Kills keep pace with the work.
                    size_at_last_kill = log.stat().st_size
                    rng.choice(alive).kill()
                for process in [each for each in alive if each.exitcode is not None]:
                    assert process.exitcode == -signal.SIGKILL
                    alive.remove(process)
                    killed += 1
                if killed >= kills or any(client.done() for client in clients):
                    done.set()
        finally:
            done.set()
            for process in alive:
                process.kill()
                process.join()
    for client in clients:
        client.result()
    return anyio.run(check, address, read(log)) + Counter(killed=killed)


async def check(address, facts):
    store = Conversations(address)
    said = {thread: (await store.read(f"default/{thread}")).messages for thread in THREADS}
    store.close()
    runs = Counter(fact[1] for fact in facts if fact[0] == "ran")
    assert set(runs.values()) <= {1}, "An approved call ran twice."
    assert all(runs[fact[1]] for fact in facts if fact[0] == "approved"), "An approved call did not run."
    for thread, text, reply in (fact[1:] for fact in facts if fact[0] == "finished"):
        texts = [message.text for message in said[thread]]
        assert texts.count(text) == 1, "A finished turn is lost, or was taken twice."
        later = "".join(each.text for each in said[thread][texts.index(text) :] if each.role == "assistant")
        assert reply in later, "A reply that a client got is lost."
    steers = sum(messages.is_steer(each) for messages in said.values() for each in messages)
    return Counter(fact[0] for fact in facts) + Counter(steered=steers)
