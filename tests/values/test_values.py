import copy
import pickle

import attrs
import genai_prices
import pytest

from espy import CompletionModel, Image, Message, MessageStack, Price, ToolCall, Usage, estimate_tokens

PNG = b"\x89PNG\r\n\x1a\n" + b"\0" * 20


def test_a_message_is_frozen_hashable_and_keeps_its_text_exactly():
    message = Message("user", ["  a\r\n", Image(PNG)], tool_calls=[ToolCall("1", "f", {"a": [1]})])
    assert message.text == "  a\r\n"
    assert isinstance(message.content, tuple)
    assert {message, copy.deepcopy(message), pickle.loads(pickle.dumps(message))} == {message}
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        message.role = "system"


def test_a_message_survives_a_round_trip_through_json_values():
    message = Message(
        "assistant",
        ["a", Image(PNG), Image("https://example.com/a.png")],
        tool_calls=[ToolCall("1", "f", malformed="{")],
        usage=Usage(requests=1, input_tokens=3, cost=0.5),
        reasoning="hm",
        echo={"signature": "s"},
    )
    assert Message.from_dict(message.to_dict()) == message


def test_a_wrong_role_or_content_is_named():
    with pytest.raises(ValueError, match="not 'human'"):
        Message("human", "hi")
    with pytest.raises(TypeError, match="not int"):
        Message("user", 3)
    with pytest.raises(TypeError, match="push"):
        MessageStack().append("hi")


def test_an_image_is_known_by_its_bytes_and_not_its_name(tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(PNG)
    assert (
        Image(path) == Image(str(path)) == Image(PNG) == Image(Image(PNG).to_url()) == Image.from_path(path)
    )
    assert Image(path).media_type == "image/png"


def test_what_is_no_image_is_refused(tmp_path):
    path = tmp_path / "huge.png"
    with path.open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match=r"huge\.png is over the limit of 32 MiB"):
        Image(path)
    with pytest.raises(ValueError, match="not a PNG"):
        Image(b"hello")
    with pytest.raises(ValueError, match="not an http"):
        Message.from_dict({"role": "user", "content": [{"image": str(path)}]})


def test_a_stack_pushes_pops_and_filters_by_role():
    stack = MessageStack()
    for text, role in [("a", "user"), ("b", "assistant"), ("c", "user"), ("d", "assistant")]:
        stack.push(text, role)
    assert [m.text for m in stack.filter("user")] == ["a", "c"]
    assert stack.pop(role="user").text == "c"
    assert stack.pop().text == "d"
    assert stack == [Message("user", "a"), Message("assistant", "b")]
    with pytest.raises(IndexError, match="no tool message"):
        stack.pop(role="tool")


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.push("x"),
        lambda s: s.pop(),
        lambda s: s.clear(),
        lambda s: s.reverse(),
        lambda s: s.extend(s),
        lambda s: s.insert(0, s[1]),
        lambda s: s.__delitem__(slice(1)),
        lambda s: s.__setitem__(0, s[1]),
    ],
)
def test_copies_of_a_stack_are_independent(change):
    messages = [Message("user", "a"), Message("user", "b")]
    for changed in (0, 1):
        first = MessageStack(messages)
        stacks = [first, first.copy()]
        change(stacks[changed])
        assert stacks[changed] != messages
        assert stacks[1 - changed] == messages


def test_one_unknown_price_makes_the_total_unknown():
    known = Usage(
        requests=1, input_tokens=100, cached_tokens=90, output_tokens=5, cost=Price(10, 20, cached=1)
    )
    assert (Usage() + known + known).cost == pytest.approx(2 * (100 + 90 + 100) / 1e6)
    assert (known + Usage(requests=1, input_tokens=1)).cost is None
    assert Usage().cost == 0


@pytest.mark.parametrize("spec", ["openai:gpt-6-luna", "anthropic:claude-haiku-5-5"])
@pytest.mark.parametrize("sizes", [[1000], [20_000] * 20, [300_000, 1000], [1000, 300_000, 0]])
def test_a_total_costs_what_its_calls_cost_in_every_price_tier(spec, sizes):
    provider, name = spec.split(":")
    total, expected, price = Usage(), 0, CompletionModel(spec).price
    for size in sizes:
        counts = {"input_tokens": size, "output_tokens": size // 10, "cache_write_tokens": size // 4}
        total += Usage(requests=1, cached_tokens=size // 2, cost=price, **counts)
        listed = genai_prices.Usage(cache_read_tokens=size // 2, **counts)
        expected += genai_prices.calc_price(listed, name, provider_id=provider).total_price
    assert total.cost == pytest.approx(float(expected))
    assert total.cost > 0


def test_other_scripts_are_estimated_at_about_a_token_a_character():
    assert estimate_tokens("word " * 80) == estimate_tokens("天" * 100) == 100
