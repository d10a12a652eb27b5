from __future__ import annotations

import datetime
import functools
import threading
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Literal

import anyio
import attrs
import jsonschema
import pytest
from pydantic import BaseModel, Field

from espy import Image, ToolCall, ToolContext, ToolError, tool
from tests.helpers import scripted

if TYPE_CHECKING:
    from fractions import Fraction

PNG = Image(b"\x89PNG\r\n\x1a\n")


class Box(BaseModel):
    size: int


class Part(BaseModel):
    parts: list[Part] = []


async def result(fn, /, **args):
    agent = scripted(tools=[fn])
    [message] = await agent.run_tools([ToolCall("c1", agent.tools[0].name, args)])
    return message


def test_a_tool_describes_itself_from_its_docstring_and_stays_callable():
    @tool(return_direct=True)
    def report(company: str, year: Annotated[int, "Which year."], top: int = Field(5, ge=1)) -> Fraction:
        """Make a report.

        Args:
            company: Whose report.
        """
        return company

    assert (report.name, report.description, report.return_direct) == ("report", "Make a report.", True)
    assert report.args["company"] == {"type": "string", "description": "Whose report."}
    assert (report.args["year"]["description"], report.args["top"]["minimum"]) == ("Which year.", 1)
    assert report.parameters["required"] == ["company", "year"]
    assert report("x", 1) == "x"
    assert (tool(report, name="other").name, tool(report, name="other").return_direct) == ("other", True)


async def test_postponed_annotations_resolve_in_the_module_and_the_enclosing_function():
    @attrs.frozen
    class Lid:
        tight: bool

    @tool
    def pack(box: Box, mode: Literal["a", "b"], lid: Lid) -> str:
        return f"{box!r} {mode} {lid.tight}"

    assert (await result(pack, box={"size": 1}, mode="a", lid={"tight": True})).text == "Box(size=1) a True"


async def test_null_for_a_defaulted_parameter_means_its_default():
    def find(text: str, limit: int = 5, tag: str | None = None, cap: int | None = 9):
        return [text, limit, tag, cap]

    assert (await result(find, text="x", limit=None, tag=None, cap=None)).text == '["x",5,null,null]'


async def test_a_recursive_type_has_a_finite_schema_that_resolves():
    @tool
    def count(root: Part) -> int:
        return 1 + sum(map(count, root.parts))

    args = {"root": {"parts": [{"parts": [{}]}, {}]}}
    jsonschema.validate(args, count.parameters)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"root": {"parts": [{"parts": 1}]}}, count.parameters)
    assert (await result(count, **args)).text == "4"


async def test_parameters_may_have_any_name():
    @tool
    def note(title: str, type: str, default: int = 0, self=1, _id=2, schema=3, model_config=4, fn=5):
        return [title, type, self, _id, schema, model_config, fn]

    assert list(note.args) == ["title", "type", "default", "self", "_id", "schema", "model_config", "fn"]
    assert note.parameters["required"] == ["title", "type"]
    assert (await result(note, title="a", type="b", self=0, _id=0, fn=0)).text == '["a","b",0,0,3,4,0]'


async def test_each_instance_has_its_own_method_tool():
    @attrs.define
    class Shelf:
        stock: int

        @tool
        def take(self, n: int) -> int:
            return self.stock - n

    assert list(Shelf(1).take.args) == ["n"]
    assert [(await result(Shelf(stock).take, n=1)).text for stock in (5, 9)] == ["4", "8"]
    assert Shelf(3).take(1) == 2


def kinds(a: int, b: int = 2, /, c: int = 3, *rest: int, d: int = 4, **more):
    return [a, b, c, *rest, d, more]


class Doubler:
    async def __call__(self, a: int):
        return 2 * a


@functools.wraps(Doubler().__call__)
def wrapped(*args, **kwargs):
    return Doubler()(*args, **kwargs)


def counting(a: int):
    yield from range(a)


async def counting_later(a: int):
    yield a


@pytest.mark.parametrize(
    ("fn", "args", "text"),
    [
        (kinds, {"a": 1, "rest": [7, 8], "x": 0}, '[1,2,3,7,8,4,{"x":0}]'),
        (functools.partial(kinds, 9, d=5), {}, "[9,2,3,5,{}]"),
        (lambda a: a * 2, {"a": "x"}, "xx"),
        (Doubler(), {"a": "2"}, "4"),
        (wrapped, {"a": 2}, "4"),
        (counting, {"a": 2}, "[0,1]"),
        (counting_later, {"a": 2}, "[2]"),
        (Box, {"size": 1}, '{"size":1}'),
        (len, {"obj": "abc"}, "3"),
    ],
)
async def test_any_callable_is_a_tool(fn, args, text):
    assert (await result(fn, **args)).text == text


async def test_the_model_can_neither_see_nor_set_the_context_or_what_a_partial_fixes():
    def fetch(url: str, context: ToolContext, token: str = "default-secret", **more):
        return f"{context.call_id} {len(context.agent.tools)} {token}"

    fixed = tool(functools.partial(fetch, token="secret"))
    assert list(fixed.args) == ["url"]
    assert "secret" not in str(tool(fetch).parameters)
    assert (await result(fixed, url="u", token="mine", context="fake")).text == "c1 1 secret"


@attrs.frozen
class Account:
    owner: str
    key: str = attrs.field(repr=False)


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (
            {datetime.date(2030, 1, 2): Decimal("1.50"), "at": datetime.datetime(2030, 1, 2)},
            '{"2030-01-02":"1.50","at":"2030-01-02T00:00:00"}',
        ),
        (Account("é", "secret"), '{"owner":"é"}'),
        (Decimal("1.50"), "1.50"),
        (b"\xff", "b'\\xff'"),
        (PNG, (PNG,)),
        (["look", PNG], ("look", PNG)),
    ],
)
async def test_any_result_reaches_the_model_readably(value, content):
    assert (await result(lambda: value)).content == content


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("k"), "KeyError: 'k'"),
        (ToolError("Try later."), "Try later."),
        (ExceptionGroup("tasks", [ValueError("bad unit")]), "ValueError: bad unit"),
    ],
)
async def test_an_exception_is_an_error_result(error, text):
    async def fail():
        raise error

    message = await result(fail)
    assert (message.text, message.is_error) == (text, True)


async def test_a_models_mistakes_go_back_to_it():
    def add(a: int = 0):
        raise AssertionError("ran")

    calls = [
        ToolCall("1", "add", {"a": "x", "b": 1}),
        ToolCall("2", "sub"),
        ToolCall("3", "add", malformed="{a"),
    ]
    wrong, unknown, malformed = await scripted(tools=[add]).run_tools(calls)
    assert "a: Input should be a valid integer" in wrong.text
    assert "b: Extra inputs" in wrong.text
    assert "Unknown tool 'sub'. The tools are: add." in unknown.text
    assert "not a valid JSON object: {a" in malformed.text


async def test_a_timeout_is_an_error_result_even_for_a_blocked_thread():
    release = threading.Event()
    try:
        for fn in (lambda: release.wait(), anyio.sleep_forever):
            message = await result(tool(fn, timeout=0.01))
            assert message.is_error
            assert "timed out after 0.01 s" in message.text
    finally:
        release.set()


async def test_blocking_tools_run_at_once_and_leave_the_loop_free():
    everyone = threading.Barrier(3, timeout=30)

    def nap(n: int) -> int:
        everyone.wait()
        return n

    async def tick():
        while everyone.n_waiting < 2:
            await anyio.sleep(0.001)
        everyone.wait()

    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        results = await scripted(tools=[nap]).run_tools([ToolCall(str(n), "nap", {"n": n}) for n in (1, 2)])
    assert [message.text for message in results] == ["1", "2"]


async def test_a_ready_schema_passes_the_arguments_through():
    schema = {"properties": {"a-b": {"type": "integer"}, "c": {"type": "string"}}, "required": ["a-b"]}
    ready = tool(lambda **given: given, name="ready", parameters=lambda: schema)
    assert (await result(ready, **{"a-b": 1, "c": None})).text == '{"a-b":1}'
    assert "a-b: Field required" in (await result(ready)).text


def test_the_toolbox_takes_functions_and_toolkits_and_refuses_a_second_name():
    class Kit:
        tools = (counting,)

    agent = scripted(tools=[kinds, Kit()])
    fork = agent.fork()
    fork.tools.remove(kinds)
    fork.tools += [len]
    assert [[each.name for each in a.tools] for a in (agent, fork)] == [
        ["kinds", "counting"],
        ["counting", "len"],
    ]
    with pytest.raises(ValueError, match="Two tools are named 'kinds'"):
        agent.tools.append(kinds)
    with pytest.raises(ValueError, match="1 to 64 letters"):
        tool(kinds, name="a b")
    with pytest.raises(TypeError, match="as_tool"):
        agent.tools.append(fork)
    assert len(agent.tools) == 2


async def test_a_parameter_with_no_schema_names_its_tool():
    def wait(lock: threading.Thread):
        pass

    with pytest.raises(TypeError, match=r"wait cannot be a tool.*Thread"):
        await scripted(tools=[wait]).ask("a")
