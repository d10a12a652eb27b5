"""Responders for the loopback server that keep a prompt cache or a rate limit by a provider's written rules.

server.respond = billing = Billing(begins=0.3, ends=1.2)
...
billing.share    # What the input cost, as a share of its price with no cache.
"""

import hashlib
import json
import threading
import time
from itertools import accumulate

import attrs

from tests.loopback import Raw, Reply, render

WRITE = 1.25
READ = 0.1
_MARKS = ("cache_control", "prompt_cache_breakpoint")
_LOOK_BACK = 20  # Blocks, on Anthropic's wire.


@attrs.frozen
class Bill:
    arrived: float
    tokens: int
    read: int
    written: int


@attrs.frozen
class _Block:
    said: str
    marked: bool = False
    cacheable: bool = True


def _block(role, part):
    said = part.get("text") or json.dumps({key: part[key] for key in part if key not in _MARKS})
    return _Block(f"{role}: {said}", any(mark in part for mark in _MARKS))


def _blocks(body):
    """The prompt in the order in which it is cached: tools, system prompt, messages."""
    blocks = [_block("tool", tool) for tool in body.get("tools", ())]
    if "instructions" in body:
        blocks.append(_Block(body["instructions"], cacheable=body["model"] < "gpt-6.2"))
    items = [{"role": "system", "content": body["system"]}] if "system" in body else []
    for item in items + (body.get("messages") or body["input"]):
        content = item.get("content") or item.get("output") or json.dumps(item)
        parts = [{"text": content}] if isinstance(content, str) else content
        blocks += [_block(item.get("role"), part) for part in parts]
    return blocks


class Billing:
    """Anthropic's rules on its wire. On the others, OpenAI's: marks from GPT-5.6, and none before.

    A token is four characters. An entry can be read once its writer's reply has begun.
    """

    def __init__(self, begins=0.0, ends=0.0, least=1024, reply=lambda request: "ok"):
        self.begins = begins
        self.ends = ends
        self.least = least
        self.reply = reply
        self.bills = []
        self._readable_at = {}
        self._lock = threading.Lock()

    @property
    def share(self):
        tokens = sum(bill.tokens for bill in self.bills)
        extra = sum(bill.written * (WRITE - 1) - bill.read * (1 - READ) for bill in self.bills)
        return (tokens + extra) / tokens

    def __call__(self, request):
        reply = self.reply(request)
        if isinstance(reply, Raw):
            return reply
        with self._lock:
            bill = self._bill(request)
            self.bills.append(bill)
        return self._response(request, Reply(reply) if isinstance(reply, str) else reply, bill)

    def _bill(self, request):
        body = request.body
        blocks = _blocks(body)
        sizes = list(accumulate(len(block.said) // 4 for block in blocks))
        keys = list(
            accumulate((b.said for b in blocks), lambda a, b: hashlib.md5(f"{a}{b}".encode()).hexdigest())
        )
        marks = [index for index, block in enumerate(blocks) if block.marked]
        last = len(blocks) - 1
        automatic = request.wire != "anthropic" and body["model"] < "gpt-5.6"
        if automatic:
            assert not marks, "a breakpoint is a 400 on this model"
            marks = looked_at = range(len(blocks))
        elif request.wire == "anthropic":
            marks += [last] if "cache_control" in body else []
            looked_at = [index for mark in marks for index in range(max(mark - _LOOK_BACK, 0), mark + 1)]
        else:
            explicit = body.get("prompt_cache_options", {}).get("mode") == "explicit"
            marks = marks[-4:] if explicit else [*marks[-3:], last]
            looked_at = marks
        if not all(block.cacheable for block in blocks):
            marks = looked_at = []
        now = time.monotonic()
        read = max((sizes[i] for i in looked_at if self._readable_at.get(keys[i], now + 1) <= now), default=0)
        marks = [index for index in marks if sizes[index] >= self.least]
        for index in marks:
            self._readable_at.setdefault(keys[index], now + self.begins)
        written = 0 if automatic else max([read, *(sizes[index] for index in marks)]) - read
        return Bill(now, sizes[-1], read, written)

    def _response(self, request, reply, bill):
        if request.wire == "anthropic":
            usage = (bill.tokens - bill.written, 5, bill.read)
            field, added = b'"cache_read_input_tokens"', b'"cache_creation_input_tokens"'
        else:
            usage = (bill.tokens, 5, bill.read)
            field, added = b'"cached_tokens"', b'"cache_write_tokens"'
        parts = render(attrs.evolve(reply, usage=usage), request.wire, request.stream, len(self.bills))
        parts = [part.replace(field, b"%b: %d, %b" % (added, bill.written, field)) for part in parts]
        if not request.stream:
            return Raw([self.ends, *parts])
        # The first event comes at once, and says nothing about the cache. The last two end the reply.
        timed = [parts[0], self.begins, *parts[1:-2], self.ends - self.begins, *parts[-2:]]
        return Raw(timed, headers={"content-type": "text/event-stream"})


class RateLimit:
    """Answers 429 to a request that would put more than `limit` in any `seconds`. Each counts `size`."""

    def __init__(self, limit, seconds=60.0, size=1):
        self.limit = limit
        self.seconds = seconds
        self.size = size
        self.accepted = []
        self.refused = 0
        self._lock = threading.Lock()

    def __call__(self, request):
        with self._lock:
            now = time.monotonic()
            recent = sum(then > now - self.seconds for then in self.accepted)
            if (recent + 1) * self.size > self.limit:
                self.refused += 1
                return Raw([b'{"error": {"message": "Rate limit reached."}}'], 429)
            self.accepted.append(now)
        return Reply("ok", usage=(self.size, 0))
