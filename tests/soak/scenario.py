"""One life of a program that uses many features at once. At a chosen point it is killed or cancelled.

A seed draws the features. The program handles orders: for each it charges, has a sub-agent ship, and refunds
once that is approved. All that really happens goes to the file `log`. To add a feature, draw it in `Plan`
and use it in `Life`.
"""

import os
import pickle
import random
import re
import signal
from contextlib import ExitStack, suppress
from functools import partial

import anyio
import attrs

import espy
from espy import Agent, Budget, BudgetError, Event, Message, ModelEnd, ProviderError, ToolCall, ToolStart
from espy.batch import run_batch
from espy.conversations import Conversations
from espy.flows import BestOfN, Refine, SelfConsistency, TreeOfThought, fan_out
from espy.memory import Forget, Summarize, Window
from espy.observe import Trace
from espy.rag import Index, Retrieve
from espy.testing import ScriptedModel
from tests.soak.cancelling import run_until
from tests.soak.desk import Desk
from tests.soak.tenants import Tenants, check_none_is_locked

CANCELLED = 3  # The status of a life whose work was cancelled.
SECRET = "sk-soak-0123456789abcdef"
ORDERS = ["ash", "birch", "cedar", "damson"]
HISTORY = [Message(role, "Earlier talk. " * 20) for role in ("user", "assistant") * 3]


@attrs.frozen
class Plan:
    driver: str
    memory: str
    flow: str
    retrieval: bool
    streams: bool
    cache: bool
    fallback: str
    failures: float
    changes: bool
    requests: int
    concurrency: int
    stored: bool
    tenants: bool
    desk: bool

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        return cls(
            driver=chance.choice(["batch", "batch", "fan_out", "queue", "shared"]),
            memory=chance.choice(["none", "forget", "window", "summarize", "summarize"]),
            flow=chance.choice(["none", "vote", "tree", "best_of_refined"]),
            retrieval=chance.random() < 0.3,
            streams=chance.random() < 0.5,
            cache=chance.random() < 0.2,
            fallback=chance.choice(["none", "none", "scripted", "scripted", "server"]),
            failures=chance.choice([0, 0, 0.03]),
            changes=chance.random() < 0.15,
            requests=chance.choice([1000, 1000, 1000, chance.randint(5, 40)]),
            concurrency=chance.choice([1, 2, 8]),
            stored=chance.random() < 0.25,
            tenants=chance.random() < 0.4,
            desk=chance.random() < 0.5,
        )


class Life:
    def __init__(self, plan, folder, chance, fuse, server_url):
        self.plan = plan
        self.folder = folder
        self.chance = chance
        self.fuse = fuse
        self.server_url = server_url
        self.in_flight = 0
        self.is_killed = chance.random() < 0.6  # Otherwise it is cancelled.

    def log(self, *words):
        with open(self.folder / "log", "a") as file:
            print(*words, file=file)

    def tick(self, event=None):
        if isinstance(event, ModelEnd) and event.message and not event.replayed:
            self.log("answered")
        if isinstance(event, ModelEnd) and event.error:
            (self.folder / "error.pickle").write_bytes(pickle.dumps(event.error.args))
        self.fuse -= 1
        if self.fuse == 0 and self.is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fuse == 0:
            self.cancel.set()

    async def dawdle(self):
        self.tick()
        await anyio.sleep(self.chance.random() / 1000)

    def effect(self, name, **options):
        async def run(order: str) -> str:
            await self.dawdle()
            self.log("ran", name, order)
            await self.dawdle()
            return f"{name} done"

        return espy.tool(run, name=name, **options)

    async def reply(self, messages):
        """As a real model's do, its ids and its wording differ each time."""
        self.in_flight += 1
        try:
            if self.in_flight > self.plan.concurrency:
                self.log("overspent", "concurrency")
            await self.dawdle()
        finally:
            self.in_flight -= 1
        if self.chance.random() < self.plan.failures:
            raise ProviderError("The server fell over.", status=400)
        words = f"Step {os.urandom(2).hex()}: 7"
        calls = [ToolCall(os.urandom(4).hex(), name, args) for name, args in next_calls(messages)]
        return Message("assistant", words, tool_calls=calls)

    def model(self):
        scripted = ScriptedModel(self.reply)
        if self.plan.fallback == "server":  # It refuses each request, and repeats the key in its error.
            options = {"base_url": self.server_url, "api_key": SECRET, "max_retries": 0}
            model = espy.CompletionModel("openai-chat:soak", **options)
            with suppress(TypeError, pickle.PicklingError):
                (self.folder / "model.pickle").write_bytes(pickle.dumps(model))
            return espy.CompletionModel("openai-chat:soak", **options, fallback=[scripted])
        if self.plan.fallback == "scripted":

            async def flaky(messages):
                if self.chance.random() < 0.3:
                    raise ProviderError("Overloaded.", status=529)
                return await self.reply(messages)

            primary = ScriptedModel(flaky, name="flaky")
            primary.fallback = [scripted]
            return primary
        return scripted

    async def agent(self, stack):
        plan = self.plan
        listeners = [(ToolStart, lambda event: event.pause() if event.call.name == "refund" else None)]
        listeners.append(stack.enter_context(Trace(self.folder / "trace.jsonl")))
        memories = {"forget": Forget(), "window": Window(300), "summarize": Summarize(300, keep=2)}
        if plan.memory in memories:
            listeners.append(memories[plan.memory])
        if plan.retrieval:
            index = Index(self.folder / "index.db")
            await index.add("Every ash and birch order is sent by boat.", source="notes")
            listeners.append(Retrieve(index, trigger=None))
        model = self.model()
        clerk = Agent(None, model, name="clerk", tools=[self.effect("ship")])
        tools = [
            self.effect("stock", repeatable=True),
            self.effect("charge"),
            self.effect("refund"),
            clerk.as_tool(),
        ]
        system = f"Clerk {os.getpid()}." if plan.changes and plan.driver != "batch" else "Clerk."
        return Agent(system, model, tools=tools, messages=HISTORY, listeners=listeners, budget=self.budget)

    async def handle(self, agent, order):
        listeners = [(Event, self.tick)]
        if self.plan.streams:
            listeners.append((espy.Token, lambda event: None))
        return await agent.do_action(self.work_on, order, listeners=listeners)

    async def work_on(self, agent, order):
        try:
            await agent.ask(f"handle {order}")
        except espy.Paused as pause:
            agent.approve(pause.calls[0].id)
            await agent.do_action(espy.react)
        if self.plan.streams:
            async for _ in await agent.do_action(espy.stream_completion, prompt="Sum up."):
                break
        judge = agent.fork()
        judge.tools = []
        if self.plan.flow == "vote":
            await judge.do_action(SelfConsistency(3), prompt="Was that right?")
        if self.plan.flow == "best_of_refined":
            refine = Refine(lambda fork, text: "Again." if text[5] < "8" else None, rounds=2, keep_last=True)
            await judge.do_action(
                BestOfN(2, lambda fork, text: ord(text[5]), action=refine), prompt="Say it well."
            )
        if self.plan.flow == "tree":
            await judge.do_action(TreeOfThought(propose, score, depth=2), "Think.")
        return order

    async def drive_stored(self, agent):
        """With no journal, only its conversation says how far an order has come."""
        store = self.store
        agent.budget = store.budget("all", requests=self.plan.requests, concurrency=self.plan.concurrency)

        async def attempt(fork, order):
            with suppress(ProviderError):
                async with store.open(order, fork) as chat:
                    if not chat.usage.requests:
                        await self.handle(chat, order)
                    while chat.pending or chat.messages[-1].role == "tool":
                        for call in chat.pending:
                            chat.approve(call.id)
                        with suppress(espy.Paused):
                            await chat.do_action(espy.react, listeners=[(Event, self.tick)])

        await fan_out(agent, attempt, ORDERS)

    async def drive(self, agent):
        if self.plan.stored:
            await self.drive_stored(agent)
            return
        driver = self.plan.driver
        if driver == "batch":
            for retry_failed in (False, True):
                options = {"agent": agent, "concurrency": 3, "retry_failed": retry_failed, "progress": False}
                await run_batch(self.handle, ORDERS, self.folder / "rows.jsonl", **options)
            return

        async def attempt(agent, order):
            try:
                await self.handle(agent, order)
            except ProviderError:
                self.log("failed", order)

        async def worker(fork, _):
            for order in queue:
                await attempt(fork.fork(), order)

        async def report(fork, order):
            with suppress(ProviderError):
                await fork.ask(f"Look at {order}.")
            await attempt(agent, order)

        queue = iter(ORDERS)
        action, items = {"fan_out": (attempt, ORDERS), "queue": (worker, [1, 2]), "shared": (report, ORDERS)}[
            driver
        ]
        with espy.journal(self.folder / "journal.jsonl"):
            await fan_out(agent, action, items)

    async def drive_to_the_end(self, agent):
        if self.plan.desk:
            await Desk(self).run()
        try:
            await self.drive(agent)
        except BudgetError:
            self.log("exhausted")
        except espy.ReplayError as error:
            self.log("stopped", error)

    async def live(self):
        self.budget = Budget(requests=self.plan.requests, concurrency=self.plan.concurrency)
        self.store = Conversations(self.folder / "chats.db") if self.plan.stored else None
        self.cancel = anyio.Event()
        with ExitStack() as stack:
            agent = await self.agent(stack)
            if self.plan.cache:
                stack.enter_context(espy.cache(self.folder / "cache.db"))
            is_done = await run_until(self.cancel, partial(self.drive_to_the_end, agent), self.chance)
        if self.budget.spent.requests > self.plan.requests:
            self.log("overspent", "requests")
        await self.check_nothing_is_held()
        with anyio.fail_after(30):
            await agent.do_action(take_a_turn)
        if self.store is not None:
            await check_none_is_locked(self.store, ORDERS, agent, self.log)
        if not is_done:
            os._exit(CANCELLED)
        if self.plan.tenants:
            await Tenants(self.folder, self.chance, self.log).run()

    async def check_nothing_is_held(self):
        """Exactly as many calls as the budget has slots must fit, and be in flight together."""
        slots = self.plan.concurrency
        self.budget.requests = self.budget.spent.requests + slots
        arrived = []
        together = anyio.Event()

        async def meet(messages):
            arrived.append(messages)
            if len(arrived) == slots:
                together.set()
            await together.wait()
            return "Here."

        with anyio.fail_after(30):
            await fan_out(Agent(None, ScriptedModel(meet), budget=self.budget), Agent.ask, ["Hi"] * slots)


async def take_a_turn(agent):
    pass


def next_calls(messages):
    last = messages[-1]
    if last.role == "tool":
        call = next(message for message in reversed(messages) if message.tool_calls).tool_calls[-1]
        if call.name == "charge":
            return [("clerk", {"prompt": f"ship {call.args['order']}"})]
        if call.name == "clerk":
            return [("refund", {"order": call.args["prompt"].split()[-1]})]
        return []
    asked = re.fullmatch(r"(handle|ship) (\w+)", last.text)
    if asked is None:
        return []
    names = ["stock", "charge"] if asked[1] == "handle" else ["ship"]
    return [(name, {"order": asked[2]}) for name in names]


async def propose(fork, state):
    return [await fork.ask("Go on."), "Stop."]


async def score(fork, state):
    return len(str(state))
