import subprocess
import sys
from pathlib import Path

PROGRAM = """
from collections.abc import Awaitable, Callable
from typing import Any, Literal, assert_type
import attrs
from espy import *
from espy.flows import BestOfN, SelfConsistency
from espy.testing import ScriptedModel

@attrs.frozen
class City:
    name: str

async def count(agent: Agent, word: str) -> int:
    return len(word)

async def plain(agent: Agent) -> list[bytes]:
    return []

@tool(repeatable=True)
def add(a: int, b: int) -> int:
    return a + b

async def main() -> None:
    agent = Agent("s", ScriptedModel(["a"]), tools=[add, len])
    agent.model = "openai:x"
    agent.on(ToolStart, lambda event: event.pause()).remove()
    assert_type(add(1, 2), int)
    assert_type(await agent.do_action(io_completion, (), None), str)
    assert_type(await agent.do_action(stream_completion, prompt="a"), Stream)
    assert_type(await agent.do_action(function_completion, City), City)
    assert_type(await agent.do_action(function_completion, list[City], "rag"), list[City])
    assert_type(await agent.do_action(function_completion, add), dict[str, Any])
    assert_type(await agent.do_action(function_completion, Function.parse("f()")), dict[str, Any])
    assert_type((await agent.do_action(partial_completion, City)).value, City)
    assert_type(await function_completion(agent, City), City)
    assert_type(await agent.do_action(react, trigger=[1, "a"]), str)
    assert_type(await agent.do_action(count, "word"), int)
    assert_type(await agent.do_action(plain), list[bytes])
    assert_type(await agent.ask("a"), str)
    assert_type(await agent.ask("a", output=Literal["x", "y"]), Literal["x", "y"])
    assert_type(agent.ask_sync("a", output=City), City)
    async with agent.events(plain) as run:
        assert_type(run.result, list[bytes])
    assert_type(await agent.resume(output=City, keep_pending=True), City)
    assert_type(await agent.ask_stream("a", model="openai:x", params={"top_p": 1}, max_steps=3), Stream)
    assert_type((await agent.ask_stream("a", output=City)).value, City)
    local = Agent[City](lambda agent: agent.data.name, ScriptedModel([]), data=City("Oslo"))
    assert_type(local.fork().data, City)
    assert_type(ToolContext(local, "id").data, City)
    assert_type(agent.data, Any)
    await local.do_action(count, "word")
    await agent.do_action(count, 3)  # type: ignore[arg-type]

def on_end(event: ModelEnd) -> None: ...
def on_any(event: Event) -> None: ...
async def on_trigger(agent: Agent) -> None: ...
async def wrap(agent: Agent, action: Callable[[Agent], Awaitable[str]]) -> str:
    return await action(agent.fork())

def listen(agent: Agent[City]) -> None:
    agent.on(ModelEnd, on_end)
    agent.on(ModelEnd, on_any)
    agent.on(ModelEnd)(on_end)
    agent.on(Token, lambda event: event.text.upper())
    agent.on("rag", on_trigger)
    agent.on(None)(on_trigger)
    agent.on(7, lambda subject: subject.data.name)
    agent.around("a", wrap)
    agent.around("a")(wrap)
    agent.around("a", SelfConsistency(3))
    agent.around("a", BestOfN(3, lambda fork, reply: 1.0))
    # In strict mode, mypy reports each of these comments if it finds no mistake on that line.
    agent.on(ToolEnd, on_end)  # type: ignore
    agent.on(Token, lambda event: event.usage)  # type: ignore
    agent.on(7, lambda subject: subject.data.size)  # type: ignore
    agent.on(ToolEnd)(on_end)  # type: ignore
    agent.on(Event, on_end)  # type: ignore
    agent.on(ModelEnd, on_trigger)  # type: ignore
    agent.on("rag", on_end)  # type: ignore
    agent.on("rag")(on_end)  # type: ignore
    agent.around("a", on_trigger)  # type: ignore
    agent.around("a")(on_trigger)  # type: ignore
"""
# Reading these packages would take most of the time. Their types become Any, which fails an `assert_type`.
UNREAD = "anthropic genai_prices gguf httpcore2 httpx httpx2 huggingface_hub mcp numpy openai opentelemetry"
UNREAD += " pydantic pydantic_core pytest rich starlette temporalio trio _pytest"
SETTINGS = f"""
[mypy]
strict = True
cache_dir = .mypy_cache/program
[mypy-{",".join(f"{name}.*" for name in UNREAD.split())}]
follow_imports = skip
"""


def test_mypy_infers_each_actions_result_and_checks_each_listener(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "1 source file" in done.stdout, done.stdout + done.stderr
    assert "program.py:" not in done.stdout, done.stdout  # Without every extra, espy's own files have errors.
