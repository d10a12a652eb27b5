"""Processes that take turns on the same conversations while they are killed, and the checks on what is left.

Each process appends to a shared file when a model call, a tool or a turn happens. That file is the truth
that the database is compared with.
"""

import itertools
import json
import multiprocessing
import os
import random
import signal
import time
import traceback
from collections import Counter
from contextlib import suppress

import anyio

from espy import Agent, BudgetError, Paused, Price, ToolCall, Usage, tool
from espy.conversations import Conversations
from espy.testing import ScriptedModel

IDS = ("ann", "bob", "cy")
LIMITS = ({"requests": 12}, {"tokens": 1500}, {"usd": 0.0015})
INTERRUPTED = "interrupted, outcome unknown"


def record(path, *facts):
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, json.dumps(facts).encode() + b"\n")
    os.close(file)


def work(address, log, seed):
    try:
        anyio.run(take_turns, address, log, seed, backend=("asyncio", "trio")[seed % 2])
    except BaseException:
        record(log, "crash", traceback.format_exc())


async def take_turns(address, log, seed):
    rng = random.Random(seed)
    store = Conversations(address)

    async def maybe_die(where):
        """A kill from outside mostly finds a process waiting. These find it at the worst moments."""
        await anyio.sleep(rng.uniform(0, 0.004))
        if rng.random() < 0.02:
            record(log, "killed", where)
            os.kill(os.getpid(), signal.SIGKILL)

    @tool(approval=True)
    async def refund(turn: str) -> str:
        await maybe_die("before the tool")
        record(log, "ran", turn)
        await maybe_die("after the tool")
        return f"refunded {turn}"

    async def model(messages):
        await maybe_die("in a model call")
        turn = next(message.text for message in reversed(messages) if message.role == "user")
        if messages[-1].role == "user" and turn.endswith("!"):
            return ToolCall(turn, "refund", {"turn": turn})
        return f"re {turn}"

    agent = Agent(None, ScriptedModel(model), tools=[refund])
    for number in itertools.count():
        id = rng.choice(IDS)
        async with store.open(id, agent, timeout=None) as chat:
            for call in chat.pending:
                chat.approve(call.id)
                await chat.resume()
            turn = f"{seed}.{number}{rng.choice('.!')}"
            with suppress(Paused):
                await chat.ask(turn)
            record(log, "finished", id, turn, len(chat.messages))
            await maybe_die("after a turn")
        await spend(store, log, rng, maybe_die)


async def spend(store, log, rng, maybe_die):
    """Make a call under a budget that all processes are running down. A new one begins as the log grows."""
    kind = rng.randrange(len(LIMITS))
    name = f"{kind} {os.path.getsize(log) // 15_000}"

    class Paid(ScriptedModel):
        async def complete(self, request):
            reply = await super().complete(request)
            record(log, "paid", name, reply.usage.to_dict())
            await maybe_die("before paying")
            return reply

    model = Paid(lambda messages: "word " * 80, price=Price(1, 1))
    try:
        await Agent(None, model, budget=store.budget(name, **LIMITS[kind])).ask(
            "Talk.", params={"max_tokens": 150}
        )
    except BudgetError:
        record(log, "refused", name)


def read(log):
    lines = log.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]


def run(address, log, *, processes, kills, seed=0):
    """Keep `processes` at work until `kills` of them have died of SIGKILL, and then check the database."""
    context = multiprocessing.get_context("forkserver")  # A fresh interpreter for each would take minutes.
    context.set_forkserver_preload(["tests.conversations.warm", "psycopg"])
    rng = random.Random(seed)
    seeds = itertools.count(seed * 1_000_000)
    log.touch()
    alive = []
    killed = 0
    size_at_last_kill = 0
    try:
        while killed < kills:
            while len(alive) < processes:
                alive.append(context.Process(target=work, args=(address, log, next(seeds))))
                alive[-1].start()
            time.sleep(rng.uniform(0, 0.05))
            # Kills keep pace with the work, so that a slow machine tests as much as a fast one.
            if log.stat().st_size > size_at_last_kill + 1000:
                size_at_last_kill = log.stat().st_size
                rng.choice(alive).kill()
            for process in [each for each in alive if each.exitcode is not None]:
                assert process.exitcode == -signal.SIGKILL, [each for each in read(log) if each[0] == "crash"]
                alive.remove(process)
                killed += 1
    finally:
        for process in alive:
            process.kill()
            process.join()
    return anyio.run(check, address, read(log))


async def check(address, facts):
    """Assert every promise, and return how often each thing happened."""
    store = Conversations(address)
    histories = {}
    for id in IDS:
        async with store.open(id, Agent(None, ScriptedModel([]))) as chat:
            histories[id] = turns_of(chat.messages)

    runs = Counter(fact[1] for fact in facts if fact[0] == "ran")
    assert set(runs.values()) <= {1}, "An approved call ran twice."
    counts = Counter(fact[0] for fact in facts)
    for turns in histories.values():
        for turn, (_, said) in turns.items():
            if turn.endswith("."):
                assert said == [f"re {turn}"], "Two turns are interleaved."
                continue
            whole = ["", f"refunded {turn}", f"re {turn}"]
            assert said in (whole, whole[:2], whole[:1], ["", INTERRUPTED]), "Two turns are interleaved."
            assert said[1:] == [INTERRUPTED] or runs[turn] == (len(said) > 1), "A side effect is misreported."
            counts["interrupted"] += said[1:] == [INTERRUPTED]
    assert all(any(turn in turns for turns in histories.values()) for turn in runs), "A side effect is lost."
    for id, turn, length in (fact[1:] for fact in facts if fact[0] == "finished"):
        assert turn in histories[id], "A finished turn is lost."
        assert histories[id][turn][0] == length - 2, "A turn was taken on another history than is stored."

    paid = {}
    for name, usage in (fact[1:] for fact in facts if fact[0] == "paid"):
        paid[name] = paid.get(name, Usage()) + Usage.from_dict(usage)
    for name, used in paid.items():
        [(limit, most)] = LIMITS[int(name[0])].items()
        spent = store.budget(name).spent
        field = {"requests": "requests", "tokens": "total_tokens", "usd": "cost"}[limit]
        assert getattr(used, field) <= getattr(spent, field) + 1e-12, "A call was not charged."
        assert getattr(spent, field) <= most + 1e-12, "A budget is overspent."
    store.close()
    return counts


def turns_of(messages):
    """For each prompt: its place, and the texts that follow it."""
    turns = {}
    for place, message in enumerate(messages):
        if message.role == "user":
            assert message.text not in turns, "A turn is stored twice."
            said = []
            turns[message.text] = (place, said)
        else:
            said.append(message.text)
    return turns
