"""Several callers share one model, one served agent, one store and one cache, and some are cancelled.

Each caller puts its own name in all that it sends and stores. No other name may ever come back to it, or
stand in one of its requests. One of them sends a temperature that the server refuses.
"""

import json
from contextlib import closing, suppress
from functools import partial

import anyio

import espy
from espy import ActionTimeoutError, Agent, ToolContext
from espy.conversations import Conversations
from espy.serve import create_app
from tests.loopback import Raw, Reply, Server
from tests.serve.driving import post, text_of
from tests.soak.cancelling import run_until

TEMPERATURES = {"acme": 0.1, "bolt": 0.2, "crux": 1.9}
REFUSED = 1.9
REFUSAL = Raw([json.dumps({"error": {"message": "Unsupported value: 'temperature'"}}).encode()], 400)


def names_in(value):
    return {name for name in TEMPERATURES if name in str(value)}


def respond(request):
    if request.body.get("temperature") == REFUSED:
        return REFUSAL
    if request.messages[-1]["role"] == "tool":
        return request.text
    return Reply(tool_calls=[("documents", {})])


class Tenants:
    def __init__(self, folder, chance, log):
        self.folder = folder
        self.chance = chance
        self.log = log

    async def documents(self, context: ToolContext) -> str:
        """List the caller's documents."""
        context.data["read"].append(context.data["tenant"])
        await anyio.sleep(self.chance.random() / 500)
        return str(context.data)

    async def prepare(self, request, agent):
        agent.data["tenant"] = request.headers["x-tenant"]
        await anyio.sleep(self.chance.random() / 500)

    async def served(self, name):
        fields = {"temperature": TEMPERATURES[name], "stream": self.chance.random() < 0.5}
        messages = [{"role": "user", "content": f"I am {name}."}]
        self.check(
            name, text_of(await post(self.app, headers={"x-tenant": name}, messages=messages, **fields))
        )

    async def stored(self, name):
        async with self.store.open(name, self.agent, timeout=20) as chat:
            chat.data["tenant"] = name
            self.check(name, await chat.ask(f"I am {name}.", params={"temperature": TEMPERATURES[name]}))
            self.check(name, list(chat.messages))

    def check(self, name, seen):
        if names_in(seen) != {name}:
            self.log("leaked:", name, "saw", sorted(names_in(seen)))

    async def call(self, name):
        """One call, which may be cancelled at any moment of it."""
        work = partial(self.chance.choice([self.served, self.stored]), name)
        signal = anyio.Event()

        async def set_signal():
            await anyio.sleep(self.chance.expovariate(10))
            signal.set()

        async with anyio.create_task_group() as group:
            group.start_soon(set_signal)
            is_done = await run_until(signal, work, self.chance)
            group.cancel_scope.cancel()
        self.log("tenant served" if is_done else "tenant cancelled")

    async def keep_calling(self, name):
        with suppress(ActionTimeoutError):  # The check that follows says why.
            for _ in range(3):
                await self.call(name)

    async def run(self):
        with Server() as server, closing(Conversations(self.folder / "tenants.db")) as self.store:
            server.validate = False
            server.respond = respond
            self.agent = Agent(None, server.model(), tools=[self.documents], data={"read": []})
            self.app = create_app(self.agent, prepare=self.prepare)
            with espy.cache(self.folder / "tenants-cache.db"):
                await espy.run_together(partial(self.keep_calling, name) for name in [*TEMPERATURES] * 2)
            await check_none_is_locked(self.store, TEMPERATURES, self.agent, self.log)
        if self.agent.data != {"read": []} or self.agent.messages:
            self.log("leaked: the shared agent was changed")
        for request in server.requests:
            [name, *others] = names_in(request.body)
            temperature = request.body.get("temperature", REFUSED)
            if others or temperature != TEMPERATURES[name]:
                self.log("leaked: a request of", name, "had", others, "and the temperature", temperature)


async def check_none_is_locked(store, ids, agent, log):
    for id in ids:
        try:
            async with store.open(id, agent, timeout=20):
                pass
        except ActionTimeoutError:
            log("locked:", id)
