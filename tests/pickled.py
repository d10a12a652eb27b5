"""The objects in samples/pickles-v1.json, and the functions that they refer to.

The release wrote that sample by running `write_sample`. Never write it again with a later version.
"""

import base64
import functools
import json
import pickle
from pathlib import Path

import anyio

import espy
from espy import (
    Agent,
    AgentListener,
    Budget,
    CompletionModel,
    EmbeddingModel,
    Function,
    Image,
    Message,
    MessageStack,
    Price,
    Request,
    Schema,
    Tool,
    Toolbox,
    ToolCall,
    Usage,
)
from espy.batch import Summary
from espy.flows import Chain, Node, Search, SelfConsistency, TreeOfThought
from espy.memory import Forget, Window
from espy.rag import Passage
from espy.testing import ScriptedModel
from espy.toolkits import MCP, Files, SerpAPI, WebPage, Wikipedia
from tests.loopback import WIRES

SAMPLE = Path(__file__).parent / "samples" / "pickles-v1.json"
# Stands for the address of the loopback server, whose port changes from run to run.
ADDRESS = b"127.0.0.1:00000"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
PAY = ToolCall("p", "pay", {"amount": 5})
LOOK = ToolCall("l", "look")
USAGE = Usage(requests=1, input_tokens=10, output_tokens=5, cost=0.25)
NOTATION = "weather(city!: string, unit: enum('C' | 'F')) where i am 'Get a forecast'"
PLAIN_ERRORS = [
    "ActionCancelledError",
    "ActionTimeoutError",
    "BudgetError",
    "DeadlockError",
    "EspyError",
    "InvalidOutputError",
    "MissingExtraError",
    "ReplayError",
    "StepLimitError",
    "StorageError",
    "ToolError",
    "UnknownTriggerWarning",
]
PROVIDER_ERRORS = [
    "AuthError",
    "ContextOverflowError",
    "IncompleteReplyError",
    "ProviderError",
    "RateLimitError",
    "RefusalError",
]


def pay(amount: int) -> str:
    """Pay an amount."""
    return f"paid {amount}"


def look() -> str:
    """Look around."""
    return "seen"


def guard(event):
    if event.call.name == "pay":
        event.pause()


class Counter(AgentListener):
    def __init__(self):
        super().__init__("count")
        self.calls = 0

    def sync_method(self, agent):
        self.calls += 1


async def propose(agent, state):
    return [state + "a", state + "b"]


async def evaluate(agent, state):
    return state.count("b")


def values():
    """The objects that compare by value."""
    schema = Schema("pay", "Pay.", {"type": "object", "properties": {}})
    reply = Message("assistant", "On it.", tool_calls=[PAY], usage=USAGE, finish_reason="tool_calls")
    return {
        "Message": reply,
        "Message with an image": Message("user", ["Look:", Image.from_bytes(PNG)]),
        "ToolCall": PAY,
        "Image": Image.from_bytes(PNG),
        "Image by URL": Image.from_url("https://example.com/a.png"),
        "Usage": USAGE,
        "Price": Price(1, 2, cached=0.5),
        "Usage with a price": Usage(requests=1, input_tokens=1000, cost=Price(1, 2)),
        "Schema": schema,
        "Request": Request(system="Be brief.", messages=[reply], tools=[schema], params={"seed": 1}),
        "Function": Function.parse(NOTATION),
        "Passage": Passage("Some text.", "a.md", 0.5),
        "Summary": Summary(2, 1, USAGE),
        "react": espy.react,
        "react_text": espy.react_text,
        "io_completion": espy.io_completion,
        "Agent class": Agent,
    }


def errors():
    found = {name: getattr(espy, name)("It failed.") for name in PLAIN_ERRORS}
    for name in PROVIDER_ERRORS:
        found[name] = getattr(espy, name)("It failed.", status=429, request_id="r1", usage=USAGE)
    return found


def flows_and_listeners():
    return {
        "Chain": Chain(espy.io_completion, espy.io_completion),
        "SelfConsistency": SelfConsistency(3),
        "TreeOfThought": TreeOfThought(propose, evaluate, breadth=2, depth=2),
        "partial of react": functools.partial(espy.react, max_steps=3),
        "Forget": Forget(),
        "Window": Window(5),
    }


def models():
    return {
        "CompletionModel on chat": CompletionModel("openai-chat:gpt-4o-mini", temperature=0.5),
        "CompletionModel on responses": CompletionModel("openai:gpt-4o-mini", fallback="anthropic:x"),
        "CompletionModel on anthropic": CompletionModel("anthropic:claude-haiku-4-5", price=Price(1, 2)),
    }


async def used_models(server):
    """An agent on each wire, after one exchange with the loopback server."""
    found = {}
    for wire in WIRES:
        server.reply("Hello.")
        agent = Agent("Be brief.", server.model(wire))
        await agent.ask("Hi.")
        found[f"Agent on {wire}"] = agent
    found["EmbeddingModel"] = EmbeddingModel("openai-chat:test", base_url=server.url, api_key="k")
    await found["EmbeddingModel"].embed(["a"])
    return found


def toolkits():
    return {
        "Files": Files("/"),
        "MCP": MCP(url="https://example.com/mcp"),
        "SerpAPI": SerpAPI("made-up"),
        "WebPage": WebPage(),
        "Wikipedia": Wikipedia("de"),
    }


def containers():
    stack = MessageStack([Message("user", "Hi."), Message("assistant", "Hello.")])
    stack.push("For now.", transient=True)
    budget = Budget(requests=2, usd=1)
    budget.charge(USAGE)
    return {
        "MessageStack": stack,
        "Budget": budget,
        "Tool": Tool(pay, name="send", timeout=5, repeatable=True),
        "Toolbox": Toolbox([pay, look]),
        "Signal": espy.Signal(),
    }


async def agents():
    # With `parameters` given, a tool has no validator, which pickle would refuse.
    amount = {"type": "object", "properties": {"amount": {"type": "integer"}}}
    tools = [Tool(pay, parameters=amount), Tool(look, parameters={"type": "object", "properties": {}})]
    agent = Agent(
        "Be brief.",
        ScriptedModel(["Hello.", [PAY, LOOK], "Done.", "Bye."], price=Price(1, 2)),
        tools=tools,
        listeners=[(espy.ToolStart, guard), Counter()],
        budget=Budget(requests=10),
        name="clerk",
        data={"user": 7},
    )
    await agent.ask("Hi.")
    try:
        await agent.ask("Pay 5.")
    except espy.Paused:
        approved = pickle.loads(pickle.dumps(agent))
        approved.approve("p")
        new = Agent("Be brief.", ScriptedModel([PAY, "Paid."]), tools=[pay])
        handle = Agent(None, ScriptedModel(["Hello."])).on(espy.ToolStart, guard)
        return {"new Agent": new, "paused Agent": agent, "approved Agent": approved, "Handle": handle}
    raise AssertionError("The payment did not pause.")


async def results():
    """What a run hands to the user's code: events, a vote, a search and errors."""
    events = []
    tools = [Tool(look, parameters={"type": "object", "properties": {}})]
    agent = Agent(None, ScriptedModel([LOOK, "Done.", "4", "4", "5"]), tools=tools)
    handle = agent.on(espy.Event, events.append)
    await agent.ask("Look.")
    handle.remove()
    where = {"agent": agent, "run_id": "r", "parent_id": None}
    events.append(espy.Token(text="Hi", **where))
    events.append(espy.Note(name="step", data={"n": 1}, **where))
    found = {type(event).__name__: event for event in events}
    found["ToolContext"] = espy.ToolContext(agent, "l")
    found["Vote"] = await SelfConsistency(3).vote(agent.fork())
    root = Node("")
    root.children.append(Node("b", parent=root, depth=1, score=1.0))
    found["Search"] = Search(root, list(root.children), "depth")
    try:
        Function.parse(NOTATION).validate({})
    except ValueError as error:
        found["error of validate"] = error
    try:
        wordy = Agent(None, ScriptedModel([json.dumps(["word"] * 5000)]), budget=Budget(tokens=2000))
        await wordy.ask("Go.", output=list[str])
    except espy.BudgetError as error:
        found["error of a budget"] = error
    return found


def _address(server):
    return server.root.removeprefix("http://").encode()


def write_sample(server):
    objects = values() | errors() | flows_and_listeners() | models() | toolkits() | containers()
    objects |= anyio.run(agents) | anyio.run(results) | anyio.run(used_models, server)
    encoded = {}
    for name, each in objects.items():
        data = pickle.dumps(each).replace(_address(server), ADDRESS)
        encoded[name] = base64.b64encode(data).decode()
    SAMPLE.write_text(json.dumps(encoded, indent=1) + "\n")


def load(name, server=None):
    """The object of that name in the sample. With `server`, its model calls go there."""
    data = base64.b64decode(json.loads(SAMPLE.read_text())[name])
    if server is not None:
        assert len(_address(server)) == len(ADDRESS), "A pickle stores the length of each text."
        data = data.replace(ADDRESS, _address(server))
    return pickle.loads(data)
