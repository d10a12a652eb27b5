"""Random programs of nested actions, forks, failures and cancellations, with a plain list as oracle."""

import itertools
import random
from contextlib import suppress

import anyio
import pytest

from espy import ActionCancelledError, Agent, Event, ProviderError, Signal, ToolCall, stream_completion
from espy import Message as Said
from tests.helpers import texts
from tests.loopback import STALL, WIRES, Raw, Reply

STEPS = ["ask", "refused", "push", "transient", "drop", "tool", "stream", "break", "close", "nest", "fork"]
ENDINGS = ["return", "return", "raise", "signal", "scope"]


class Oracle:
    """What a buffer must hold, and where each running action would roll it back to."""

    def __init__(self, said=(), kept=None):
        self.said, self.marks, self.kept = list(said), [], kept

    def keep(self, said):
        self.kept, self.marks = list(said), [list(said) for _ in self.marks]


class Program:
    def __init__(self, seed):
        self.random, self.numbers, self.gone = random.Random(seed), itertools.count(), set()

    def expected(self, oracle):
        return [text for text in oracle.said if text not in self.gone]

    async def action(self, agent, oracle, depth):
        ending, signal, scope = self.random.choice(ENDINGS), Signal(), anyio.CancelScope()
        prompt, transient = f"p{next(self.numbers)}", set()

        async def body(agent):
            oracle.said.append(prompt)
            for _ in range(self.random.randrange(5)):
                await self.step(agent, oracle, depth, transient)
            if ending == "raise":
                raise KeyError(prompt)
            if ending != "return":
                stream = await agent.do_action(stream_completion, prompt="stall")
                await anext(stream)
                (signal if ending == "signal" else scope).cancel()
                await self.random.choice([anyio.sleep_forever, stream.__anext__])()

        oracle.marks.append(list(oracle.said))
        with scope, suppress(KeyError, ActionCancelledError):
            await agent.do_action(body, prompt=prompt, cancel=signal)
        mark = oracle.marks.pop()
        oracle.said = oracle.said if ending == "return" else mark
        self.gone |= transient
        assert texts(agent) == self.expected(oracle)

    async def step(self, agent, oracle, depth, transient):
        step, word = self.random.choice(STEPS if depth else STEPS[:-2]), f"w{next(self.numbers)}"
        if step in ("ask", "stream", "break"):
            oracle.said += [word, f"re {word}"]
        if step == "ask":
            await agent.ask(word)
        elif step == "refused":
            with pytest.raises(ProviderError):
                await agent.ask("refuse")
        elif step in ("push", "transient"):
            agent.messages.push(word, transient=step == "transient")
            oracle.said.append(word)
            transient |= {word} if step == "transient" else set()
        elif step == "drop" and agent.messages:
            oracle.said.remove(agent.messages.pop(0).text)
        elif step == "tool":
            agent.messages.push(Said("assistant", f"call {word}", tool_calls=[call := ToolCall(word, "act")]))
            await agent.run_tools([call], tools=[self.tool(word)])
            oracle.said += [f"call {word}", f"did {word}"]
            oracle.keep(oracle.said)
        elif step in ("stream", "break", "close"):
            stream = await agent.do_action(stream_completion, prompt=word)
            async for _ in stream:
                if step != "stream":
                    break
            await (stream.aclose() if step == "close" else agent.do_action(lambda _: anyio.sleep(0)))
        elif step == "nest":
            await self.action(agent, oracle, depth - 1)
        elif step == "fork":
            forks = [(agent.fork(), Oracle(oracle.said), Program(self.random.random())) for _ in range(3)]
            async with anyio.create_task_group() as group:
                for fork, its_own, program in forks:
                    program.numbers, program.gone = self.numbers, self.gone
                    group.start_soon(program.action, fork, its_own, depth - 1)
            fork, its_own, _ = self.random.choice(forks)
            agent.adopt(fork)
            oracle.said = its_own.said
            if its_own.kept is not None:
                oracle.keep(its_own.kept)
        assert texts(agent) == self.expected(oracle)

    def tool(self, word):
        async def act():
            return f"did {word}"

        return act


def respond(request):
    if request.text == "refuse":
        return Raw([b'{"error": {"message": "no"}}'], 400)
    return Reply(["so", STALL]) if request.text == "stall" else f"re {request.text}"


@pytest.mark.parametrize("seed", range(12))
async def test_any_program_leaves_the_right_buffer_and_nothing_running(server, seed):
    server.respond, open_runs = respond, set()
    agent = Agent(None, server.model(WIRES[seed % 3], max_retries=0))
    agent.on(Event, lambda e: type(e).__name__.endswith(("Start", "End")) and open_runs.__ixor__({e.run_id}))
    tasks, program, oracle = len(anyio.get_running_tasks()), Program(seed), Oracle()
    for _ in range(4):
        await program.action(agent, oracle, depth=3)
    assert (open_runs, agent.usage.requests) == (set(), len(server.requests))
    await agent.model.aclose()
    await server.wait_for_connections(0)
    assert len(anyio.get_running_tasks()) == tasks
