"""Runs for the observers to watch, and a reader of traces that follows docs/observing.md."""

import base64
import json
from pathlib import Path

import anyio

from espy import Agent, Image, Message, ModelStart, Price, ToolCall, ToolStart, Usage
from espy.flows import SelfConsistency, TreeOfThought, fan_out
from espy.testing import ScriptedModel

SAMPLE = Path(__file__).parents[1] / "samples/trace-v1.jsonl"
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
SCORES = {"north": 0.9, "south": 0.2, "east": 0.6, "north>hill": 0.3, "north>lake": 0.1}
SCORES |= {"east>cave": 0.95, "east>road": 0.4}


def weather(city: str) -> dict:
    """Get the forecast."""
    if city == "Atlantis":
        raise LookupError("no such city")
    return {"city": city, "celsius": 21}


def book(city: str) -> str:
    """Book a flight."""
    return "booked"


async def tour(observer):
    """A tool loop with a failure and a denial, a vote, a search and a note: what the sample holds."""
    calls = [ToolCall(f"c{n}", "weather", {"city": city}) for n, city in enumerate(["Oslo", "Atlantis"])]
    usage = Usage(requests=1, input_tokens=1200, output_tokens=80, cached_tokens=1000, reasoning_tokens=30)
    first = Message(
        "assistant",
        tool_calls=[*calls, ToolCall("c2", "book", {"city": "Oslo"})],
        reasoning="Both need a forecast.",
        usage=usage,
    )
    replies = [first, "Oslo is mild.", "42", "41", "42", "42", "7"]
    model = ScriptedModel(replies, name="acme:small", price=Price(1, 5))
    agent = Agent("You plan trips.", model, tools=[weather, book], listeners=[observer], name="planner")
    agent.on(ToolStart, lambda event: event.call.name == "book" and event.deny("Too dear."))
    warmer = agent.on(ModelStart, lambda event: event.params.update(temperature=0.5))
    await agent.ask(["Oslo or Atlantis?", Image(PIXEL)])
    warmer.remove()
    await agent.do_action(SelfConsistency(5), prompt="What is six times seven?")

    async def propose(fork, state):
        ways = {"camp": ["north", "south", "east"], "north": ["hill", "lake"], "east": ["cave", "road"]}
        return [way if state == "camp" else f"{state}>{way}" for way in ways[state]]

    async def evaluate(fork, state):
        return SCORES[state]

    async def wrap_up(agent):
        await agent.note("packed", items=["tent", "map"])

    await agent.do_action(TreeOfThought(propose, evaluate, breadth=2, depth=2), "camp")
    await agent.do_action(wrap_up)


async def crossing(observer):
    """Three forks that all start before any ends, and end in reverse order. Each uses a tool."""
    started, turns = [], {name: anyio.Event() for name in "abc"}

    async def look(at: str) -> str:
        """Look."""
        return f"saw {at}"

    async def reply(messages):
        name = messages[0].text
        if messages[-1].role == "tool":
            return f"answer {name}"
        started.append(name)
        if len(started) == 3:
            turns["c"].set()
        await turns[name].wait()
        return ToolCall(f"call-{name}", "look", {"at": name})

    async def branch(fork, name):
        answer = await fork.ask(name)
        turns[{"c": "b"}.get(name, "a")].set()
        return answer

    async def trunk(agent):
        return await fan_out(agent, branch, ["a", "b", "c"])

    model = ScriptedModel(reply, name="acme:small", price=Price(1, 5))
    agent = Agent(None, model, tools=[look], listeners=[observer])
    await agent.do_action(trunk)
    return agent


def records(path):
    """The records after the header, with each `$ref` replaced by its value and `messages` spelled out."""
    found, values, lists = [], {}, {}
    for record in map(json.loads, path.read_bytes().splitlines()[1:]):
        if record["type"] == "value":
            values[record["id"]] = record["value"]
            continue
        for key, field in record.items():
            if isinstance(field, dict) and list(field) == ["$ref"]:
                record[key] = values[field["$ref"]]
        if "messages" in record:
            messages = []
            for part in record["messages"]:
                messages += [values[part]] if isinstance(part, str) else lists[part[0]][part[1] : part[2]]
            record["messages"] = lists[record["id"] + "+" * (record["type"] == "edit")] = messages
        found.append(record)
    return found


def steps(path, kind):
    """The steps of one kind, each with its edits and its end laid over its start."""
    merged = {}
    for record in records(path):
        if record["type"] == kind:
            merged[record["id"]] = record
        elif record["type"] in ("edit", "end") and record["id"] in merged:
            merged[record["id"]] |= record
    return list(merged.values())
