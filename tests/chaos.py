"""Seeded faults on all three wires, under forks, tools, budgets and cancellation.

`python -m tests.chaos [ACTIONS] [asyncio|trio] [SEED]` is the long run; test_chaos.py is the short one.
"""

import gc
import itertools
import json
import os
import random
import re
import sys
import threading
from collections import Counter

import anyio

from espy import ActionEnd, Agent, Budget, EspyError, Signal, ToolContext, react, stream_completion, tool
from tests.loopback import RESET, STALL, WIRES, Raw, Reply, Server
from tests.providers.rendering import render

GARBAGE = [
    b"<html>",
    b'{"choices": 7, "output": 7, "content": 7}',
    b"data: {\xff\n\n",
    b"data: []\n\n",
    b"null",
]
FAULTS = ["reset", "stall", "cut", "cut and reset", "429", "5xx", "garbage", "drip"]
INPUT_TOKENS = 20


class Chaos:
    def __init__(self, server, seed):
        self.server, self.seed, self.nonces = server, seed, itertools.count()
        self.sent, self.runs, self.faults, self.outcomes = Counter(), Counter(), Counter(), Counter()
        self.lock = threading.Lock()
        server.respond = self.respond

    def respond(self, request):
        body = json.dumps(request.body)
        with self.lock:
            episode = re.search(r"episode (\d+)", body)[1]
            self.sent[episode] += 1
            dice = random.Random(f"{self.seed} {episode} {self.sent[episode]}")
            fault = dice.choice(FAULTS) if dice.random() < 0.3 else "none"
            self.faults[fault] += 1
            self.server.requests.clear()
        limit = int((re.search(r'"max_(?:\w+_)?tokens": (\d+)', body) or [0, 9])[1])
        count = (
            dice.choice([0, 0, 1, 3])
            if request.body.get("tools") and "tool_choice" not in request.body
            else 0
        )
        calls = [(dice.choice(["act", "act_in_thread"]), {"nonce": next(self.nonces)}) for _ in range(count)]
        reply = Reply('{"value": "café au lait"}', calls, usage=(INPUT_TOKENS, min(9, limit)))
        data = b"".join(render(reply, request.wire, request.stream, next(self.nonces)))
        cut, headers = (
            dice.randrange(len(data)),
            {"content-type": "text/event-stream"} if request.stream else {},
        )
        if fault in ("429", "5xx"):
            status = 429 if fault == "429" else dice.choice([500, 502, 503, 529])
            return Raw([dice.choice([b'{"error": {"message": "busy"}}', b"<html>"])], status)
        parts = {
            "none": [data],
            "reset": [RESET],
            "stall": [data[:cut], STALL],
            "cut": [data[:cut]],
            "cut and reset": [data[:cut], RESET],
            "garbage": [data[: data.rfind(b"\n\n", 0, cut) + 1], b"\n", dice.choice(GARBAGE)],
            "drip": [part for at in range(0, len(data), 61) for part in (data[at : at + 61], 0.002)],
        }[fault]
        return Raw(parts, None if fault == "reset" else 200, headers)

    def tools(self):
        def act_in_thread(nonce: int) -> str:
            with self.lock:
                self.runs[nonce] += 1
            return "done"

        async def act(nonce: int, context: ToolContext) -> str:
            self.runs[nonce] += 1
            context.agent.effects.append(nonce)
            await anyio.sleep(nonce % 5 / 50)
            return str(1 / (nonce % 7))

        return [tool(act, timeout=0.07), act_in_thread]

    async def episode(self, number, actions):
        """Four forks of one agent under one budget, each doing its share of the actions."""
        dice = random.Random(f"{self.seed} {number}")
        requests, tokens = dice.choice([None, actions]), dice.choice([None, 60 * actions, 100_000])
        budget = Budget(requests=requests, tokens=tokens, concurrency=dice.choice([None, 1, 3]))
        fallback = dice.choice([None, self.server.model(dice.choice(WIRES), timeout=0.5, max_retries=0)])
        options = {"timeout": 0.5, "max_retries": dice.randrange(2), "fallback": fallback, "max_tokens": 50}
        model = self.server.model(WIRES[number % 3], **options)
        agent = Agent(f"episode {number}", model, tools=self.tools(), budget=budget)
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(self.converse, agent.fork(), random.Random(dice.random()), actions // 4)
        await model.aclose()
        assert self.sent[str(number)] <= budget.spent.requests == agent.usage.requests <= (requests or 10**9)
        assert budget.spent.total_tokens <= (tokens or 10**9) + INPUT_TOKENS

    async def converse(self, agent, dice, actions):
        agent.effects = []
        for _ in range(actions):
            before, signal, outcome = list(agent.messages), Signal(), "cancelled from outside"
            stop, delay = dice.choice([None, None, None, "timeout", "signal", "scope"]), dice.random() / 10

            ends = []  # A stream that was read ahead, or a watched action, may end before its reader stops.

            async def cancel_later(signal=signal, delay=delay):
                await anyio.sleep(delay)
                signal.cancel()

            async with anyio.create_task_group() as group:
                if stop == "signal":
                    group.start_soon(cancel_later)
                with anyio.move_on_after(delay if stop == "scope" else None):
                    try:
                        limits = {"cancel": signal, "timeout": delay if stop == "timeout" else None}
                        limits["listeners"] = [(ActionEnd, ends.append)]
                        outcome = await self.act(agent, dice, limits)
                    except EspyError as error:
                        outcome = type(error).__name__
                group.cancel_scope.cancel()
            self.outcomes[outcome] += 1
            succeeded = bool(ends) and ends[-1].error is None
            assert outcome in ("ok", "closed", "cancelled from outside") if succeeded else outcome != "ok"
            self.check(agent, before, succeeded)

    async def act(self, agent, dice, limits):
        kind = dice.choice(["ask", "ask", "typed", "stream", "close", "events"])
        if kind == "events":
            async with agent.events(react, prompt="go", **limits) as run:
                async for _ in run:
                    pass
        elif kind in ("ask", "typed"):
            await agent.ask("go", output=str if kind == "typed" else None, **limits)
        else:
            async with await agent.do_action(stream_completion, prompt="go", **limits) as stream:
                async for _ in stream:
                    if kind == "close":
                        return "closed"
        return "ok"

    def check(self, agent, before, succeeded):
        messages = list(agent.messages)
        assert messages[: len(before)] == before
        calls = [call for message in messages for call in message.tool_calls]
        assert [call.id for call in calls] == [m.tool_call_id for m in messages if m.role == "tool"]
        assert set(agent.effects) <= {call.args["nonce"] for call in calls}, "a side effect was forgotten"
        if succeeded:
            assert messages[-1].text == '{"value": "café au lait"}'
        else:
            assert len(messages) == len(before) or messages[-1].role == "tool"


async def run(actions, seed, at_once=10):
    gc.collect()
    tasks, files = len(anyio.get_running_tasks()), len(os.listdir("/dev/fd"))
    with Server() as server:
        chaos, episodes = Chaos(server, seed), iter(range(actions // 20))

        async def worker():
            for number in episodes:
                with anyio.fail_after(100):
                    await chaos.episode(number, 20)

        async with anyio.create_task_group() as group:
            for _ in range(at_once):
                group.start_soon(worker)
        await server.wait_for_connections(0)
    assert not server.problems
    assert set(chaos.runs.values()) == {1}
    assert len(anyio.get_running_tasks()) == tasks
    assert len(os.listdir("/dev/fd")) <= files
    return chaos


if __name__ == "__main__":
    count, backend, seed = [*sys.argv[1:], *["10000", "asyncio", "0"][len(sys.argv) - 1 :]]
    done = anyio.run(run, int(count), seed, backend=backend)
    for thread in threading.enumerate()[1:]:
        thread.join(15)  # Trio keeps idle worker threads for ten seconds.
    assert threading.active_count() == 1, threading.enumerate()
    print(f"{done.outcomes.total()} actions, {done.runs.total()} tool runs\n{done.faults}\n{done.outcomes}")
