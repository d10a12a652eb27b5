import itertools
import random

import h11
import pytest

from espy import Agent, stream_completion
from espy.providers.http.chunks import Joiner
from tests.loopback import STALL, Raw
from tests.providers.rendering import delta, sse

CHUNKED = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
HEADS = [
    *[CHUNKED] * 5,
    b"HTTP/1.1 100 Continue\r\n\r\n" + CHUNKED,
    b"HTTP/1.1 200 OK\r\nX: transfer-encoding: chunked\r\n\r\n",
    b"HTTP/1.1 200 OK\n\n" + CHUNKED,
]
BODIES = [b"a", b"data: {}\n\n", b"1\r\nb\r\n1\r\nc\r\n", b"\r\n", b"0\r\n\r\n", b"x" * 300]
FRAMES = [*[b"%x\r\n%b\r\n"] * 30, b"%X\r\n%b\r\n", b"%04x\r\n%b\r\n", b"%x;a=b\r\n%b\r\n", b"%x\r\n%b??"]


def parsed(reads):
    """After each read, the body so far and how it ended, as httpcore's parser sees them; and the chunks."""
    parser, body, seen, chunks = h11.Connection(h11.CLIENT), b"", [], 0
    parser.send(h11.Request(method="POST", target="/", headers={"host": "x"}.items()))
    for data in reads:
        parser.receive_data(data)
        try:
            while (event := parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.Data):
                    body, chunks = body + event.data, chunks + 1
        except h11.RemoteProtocolError:
            return [*seen, (body, "broken")], chunks
        seen.append((body, parser.their_state))
    return seen, chunks


def test_joining_changes_neither_a_body_nor_when_it_arrives():
    dice, saved = random.Random(0), 0
    for _ in range(3000):
        frames = [dice.choice(FRAMES) % (len(body), body) for body in dice.choices(BODIES, k=12)]
        whole = dice.choice(HEADS) + b"".join(frames) + dice.choice([b"0\r\n\r\n", b"0\r\nA: b\r\n\r\n", b""])
        cuts = sorted({0, len(whole), *dice.choices(range(len(whole)), k=dice.randrange(8))})
        reads = [whole[start:end] for start, end in itertools.pairwise(cuts)]
        (plain, many), (joined, few) = parsed(reads), parsed(map(Joiner().join, reads))
        assert joined == plain, reads
        saved += many - few
    assert saved > 3000


def test_joining_goes_on_wherever_a_read_ends():
    frames = b"1a\r\n%b\r\n" % bytes(26) * 20
    for cut in range(len(frames)):
        assert parsed(map(Joiner().join, [CHUNKED + frames[:cut], frames[cut:] + frames]))[1] <= 4


@pytest.mark.parametrize("cut", range(1, 12))
async def test_pieces_that_came_together_are_given_apart_and_at_once(server, cut):
    events = [sse(delta({"content": text})) for text in "abcd"]
    whole = CHUNKED + b"".join(b"%x\r\n%b\r\n" % (len(event), event) for event in events)
    at = whole.index(events[2]) - 8 + cut
    server.respond = lambda _: Raw([whole[:at], 0.01, whole[at:], STALL], status=None)
    agent = Agent(None, server.model())
    async with await agent.do_action(stream_completion, prompt="go") as stream:
        assert [await anext(stream) for _ in events] == list("abcd")
