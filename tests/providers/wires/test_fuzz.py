"""Whatever a server sends, a reply or a `ProviderError` comes out."""

import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from espy import Message, ProviderError, Request
from tests.providers.canned import NAMES, Canned
from tests.providers.driving import HI
from tests.providers.rendering import Reply, render, sse
from tests.providers.rules import problems
from tests.rounds import rounds

REPLY = Reply("café au lait", [("add", {"a": 1}), ("ping", {})], reasoning="hmm")
WORDS = st.sampled_from(
    ["", "type", "text", "error", "tool_use", "message", "function_call", "content", "usage"]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)
fuzz = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=rounds(25, 60),
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def canned(wire, no_credentials):
    return Canned(wire)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def check(canned, wire, blocks, kind="text/event-stream"):
    try:
        *pieces, reply = canned.answer(blocks, kind)
    except ProviderError:
        return
    assert all(isinstance(piece, str) and piece for piece in pieces)
    assert Message.from_dict(json.loads(json.dumps(reply.to_dict(), allow_nan=False))).text == reply.text
    # A reply that was accepted must not spoil the next request.
    canned.answer(
        render(Reply("ok"), NAMES[wire], stream=True), request=Request(messages=(*HI.messages, reply))
    )
    assert problems(NAMES[wire], canned.sent) == []


@fuzz
@given(cuts=st.lists(st.integers(0, 3000), max_size=30), newline=st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_the_reply_is_the_same_wherever_the_bytes_are_cut(canned, wire, cuts, newline):
    stream = b"".join(render(REPLY, NAMES[wire], stream=True)).replace(b"\\u00e9", "é".encode())
    changed, edges = stream.replace(b"\n", newline), [0, *sorted(cuts), None]
    *pieces, reply = canned.answer([changed[start:end] for start, end in itertools.pairwise(edges)])
    assert (pieces, reply.reasoning) == (["café", " au", " lait"], "hmm")
    assert [call.args for call in reply.tool_calls] == [{"a": 1}, {}]


@fuzz
@given(data=st.data())
def test_json_of_the_wrong_shape_gives_a_provider_error_or_a_usable_reply(canned, wire, streamed, data):
    parts = render(REPLY, NAMES[wire], stream=streamed)
    events = [json.loads(part[part.index(b"{") :]) for part in parts if b"{" in part]
    for _ in range(data.draw(st.integers(1, 2))):
        node, key = data.draw(st.sampled_from(list(places(events)) or [([0], 0)]))
        if data.draw(st.integers(0, 3)):
            node[key] = data.draw(JUNK)
        else:
            del node[key]
    if streamed:
        check(canned, wire, [sse(json.dumps(event)) for event in events])
    else:
        check(canned, wire, [json.dumps(event).encode() for event in events], "application/json")


@fuzz
@given(start=st.integers(0, 2000), length=st.integers(0, 50), junk=st.binary(max_size=8))
def test_damaged_bytes_give_a_provider_error_or_a_usable_reply(canned, wire, start, length, junk):
    stream = b"".join(render(REPLY, NAMES[wire], stream=True))
    check(canned, wire, [stream[:start], junk, stream[start + length :]])
