import dataclasses
import datetime
import enum
import json
from typing import Literal, NotRequired, TypedDict

import attrs
import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espy import (
    Function,
    IncompleteReplyError,
    InvalidOutputError,
    Message,
    ToolCall,
    function_completion,
    partial_completion,
    tool,
)
from tests.helpers import scripted, texts
from tests.rounds import rounds

WEATHER = (
    "weather(city!: string, unit: enum('C' | 'F'), days: integer, wind: bool) "
    "where i am 'Get a forecast' city is 'A city name'"
)


@attrs.frozen
class Tree:
    _label: str = attrs.field(validator=attrs.validators.min_len(1))
    children: tuple["Tree", ...] = ()


@dataclasses.dataclass
class Garden:
    tree: Tree | None
    size: int = 3


class Day(pydantic.BaseModel, strict=True):
    on: datetime.date


class Row(TypedDict):
    title: str
    value: NotRequired[int]


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        (Tree, '{"label": "a", "children": [{"label": "b", "children": null}]}', Tree("a", (Tree("b"),))),
        (Garden, '{"tree": {"label": "a"}, "size": null}', Garden(Tree("a"))),
        (Garden, '{"tree": null}', Garden(None)),
        (Day, '{"on": "2030-01-02"}', Day(on=datetime.date(2030, 1, 2))),
        (Row, 'Sure:\n```json\n{"title": "a", "value": null}\n```', {"title": "a"}),
        (list[Tree], '{"value": [{"label": "a"}]}', [Tree("a")]),
        (list[str], 'Here: ["a"].', ["a"]),
        (dict[str, int], '{"value": {"value": 1}}', {"value": 1}),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Colour, "red", Colour.RED),
        (int | None, '{"value": null}', None),
        (Tree | Row, '{"value": {"title": "t"}}', {"title": "t"}),
    ],
)
async def test_a_typed_value_comes_back_validated(kind, reply, value):
    agent = scripted(reply)
    assert await agent.ask("a", output=kind) == value
    schema = agent.model.requests[0].output.parameters
    jsonschema.Draft202012Validator.check_schema(schema)
    assert (schema["type"], texts(agent)) == ("object", ["a", reply])


async def test_an_invalid_reply_goes_back_with_the_reason_and_only_the_valid_one_is_kept():
    agent = scripted("no idea", '{"label": ""}', '{"label": "oak"}')
    agent.messages.push("a")
    assert await function_completion(agent, Tree) == Tree("oak")
    sent = [message.text for message in agent.model.requests[2].messages]
    assert "not JSON" in sent[2]
    assert "must be >= 1" in sent[4]
    assert texts(agent) == ["a", '{"label": "oak"}']


async def test_it_gives_up_after_two_corrections():
    agent = scripted("{}", "{}", "{}", "unused")
    with pytest.raises(InvalidOutputError, match="label: Field required"):
        await agent.ask("a", output=Tree)
    assert (agent.usage.requests, texts(agent)) == (3, [])


async def test_only_plain_text_may_be_cut_off_and_only_by_the_users_own_limit():
    cut = Message("assistant", "12", finish_reason="length")
    agent = scripted(cut, cut, attrs.evolve(cut, tool_calls=[ToolCall("1", "f")]), cut)
    for target in (int, Function.parse("f()"), Function.parse("f()")):
        with pytest.raises(IncompleteReplyError):
            await agent.do_action(function_completion, target, prompt="a", params={"max_tokens": 50})
    assert await agent.ask("a", params={"max_tokens": 5}) == "12"
    assert [m.finish_reason for m in agent.messages] == [None, "length"]


async def test_a_tool_is_filled_in_but_not_run():
    @tool
    def plant(tree: Tree, depth: int = 1):
        raise AssertionError("ran")

    agent = scripted(
        ToolCall("1", "plant", {}), ToolCall("2", "plant", {"tree": {"label": "a"}, "depth": "2"})
    )
    fork = agent.fork(speculative=True)
    assert await fork.do_action(function_completion, plant, prompt="a") == {"tree": Tree("a"), "depth": 2}
    assert agent.model.requests[1].tool_choice == "plant"
    assert agent.model.requests[1].messages[-1].tool_call_id == "1"


async def test_a_typed_answer_comes_after_the_tool_loop():
    def add(a: int, b: int) -> int:
        return a + b

    agent = scripted(ToolCall("1", "add", {"a": 1, "b": 2}), "It is 3.", '{"value": 3}', tools=[add])
    assert await agent.ask("1+2?", output=int) == 3
    assert agent.model.requests[-1].messages[-1].role == "user"
    assert texts(agent) == ["1+2?", "", "3", "It is 3.", '{"value": 3}']


async def test_a_type_with_no_schema_is_refused_before_anything_is_paid_for():
    class Opaque:
        pass

    agent = scripted("unused", tools=[lambda: 1])
    with pytest.raises(TypeError, match="Opaque"):
        await agent.ask("a", output=Opaque)
    with pytest.raises(TypeError, match=r"Function\.parse"):
        await agent.do_action(function_completion, WEATHER)
    assert agent.usage.requests == 0


async def test_espionox_notation_is_read():
    weather = Function.parse(WEATHER)
    assert (weather.name, weather.description) == ("weather", "Get a forecast")
    assert weather.args == {
        "city": {"type": "string", "description": "A city name"},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "integer"},
        "wind": {"type": "boolean"},
    }
    assert weather.schema.parameters["required"] == ["city"]
    agent = scripted(
        ToolCall("1", "weather", {"city": "Oslo", "unit": "K"}), '{"city": "Oslo", "days": null}'
    )
    assert await agent.do_action(function_completion, weather, prompt="a") == {"city": "Oslo"}


def test_the_notation_takes_lines_escapes_and_keywords_as_names():
    parsed = Function.parse("f(\n i!: string,\n where: number,\n)\nwhere\n i is 'it\\'s' i am \"a, (b)\"")
    assert (parsed.description, parsed.args["i"]["description"]) == ("a, (b)", "it's")


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("", 0),
        ("f(a: text)", 5),
        ("f(a: bool, a: bool)", 11),
        ("f(a: enum('x' | ))", 16),
        ("f() where b is 'x'", 10),
    ],
)
def test_notation_that_does_not_parse_gives_its_position(text, position):
    with pytest.raises(ValueError, match=f"position {position} "):
        Function.parse(text)


@settings(derandomize=True, deadline=None, max_examples=rounds(100, 300))
@given(
    st.integers(0, len(WEATHER)),
    st.integers(0, 9),
    st.text("(),:!|'\"\\ \nia\ud800é", max_size=4) | st.text(),
)
def test_damaged_notation_parses_or_gives_a_position(start, length, noise):
    try:
        parsed = Function.parse(WEATHER[:start] + noise + WEATHER[start + length :])
    except ValueError as error:
        assert "position" in str(error)
    else:
        jsonschema.Draft202012Validator.check_schema(parsed.schema.parameters)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["label", "children", "value"]), inner),
    max_leaves=8,
)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@settings(derandomize=True, deadline=None, max_examples=rounds(50, 150))
@given(
    JSON.map(json.dumps)
    | st.text('{}[]",: \\u1e`\ud800')
    | st.sampled_from(["[" * 5000, "[" * 150 + "]" * 150])
)
async def test_any_reply_gives_a_value_or_an_invalid_output_error(reply):
    async def partial(agent):
        trees = await agent.do_action(partial_completion, list[Tree], prompt="a")
        async for _ in trees:
            pass
        return trees.value

    for read in (partial, lambda agent: agent.ask("a", output=list[Tree])):
        agent = scripted(reply, reply, reply)
        try:
            assert all(isinstance(tree, Tree) for tree in await read(agent))
        except InvalidOutputError:
            assert texts(agent) == []


async def test_a_citation_is_no_list_and_a_bare_number_may_be_a_word():
    assert await scripted("As [1] says, they are 2 and 3.", "Here: [2, 3].").ask("?", output=list[int]) == [
        2,
        3,
    ]
    assert await scripted("1").ask("?", output=Literal["1", "2"]) == "1"
