"""A client of the AG-UI route and the threads' routes. It holds every event against the protocol."""

import json
import secrets
from contextlib import aclosing

import anyio
from ag_ui.core import Event, Interrupt, MessagesSnapshotEvent
from pydantic import TypeAdapter

from espy import Agent, ToolCall, tool
from espy.testing import ScriptedModel
from tests.serve.driving import http

_EVENT = TypeAdapter(Event)


class Run:
    """The events of one run. Making it checks each of them, and their order."""

    def __init__(self, text):
        lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        self.events = [json.loads(line) for line in lines]
        for line, event in zip(lines, self.events, strict=True):
            valid = _EVENT.validate_json(line, strict=True)
            assert not valid.model_extra
            assert json.loads(valid.model_dump_json(by_alias=True)) == event
        self.end = self.events[-1]
        self.types = [event["type"] for event in self.events]
        assert [kind for kind in self.types if kind.startswith("RUN_")] == ["RUN_STARTED", self.end["type"]]
        assert self.types[0] == "RUN_STARTED"
        self._check_nesting()

    def _check_nesting(self):
        open_ones = set()
        for event in self.events:
            kind, _, part = event["type"].rpartition("_")
            key = (kind, event.get("toolCallId") or event.get("messageId"))
            if part in ("START", "CONTENT", "ARGS", "END"):
                assert (key in open_ones) == (part != "START"), event
                open_ones ^= {key} if part in ("START", "END") else set()
        assert not open_ones

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def text(self):
        return "".join(event["delta"] for event in self.of("TEXT_MESSAGE_CONTENT"))

    @property
    def outcome(self):
        return self.end["outcome"]["type"] if "outcome" in self.end else self.end["code"]

    @property
    def interrupts(self):
        return [each["id"] for each in self.end["outcome"]["interrupts"]]


def user_message(text, id=None):
    return {"id": id or secrets.token_hex(4), "role": "user", "content": text}


def body_of(text=None, *, thread="t", id=None, **fields):
    messages = [] if text is None else [user_message(text, id)]
    return {"threadId": thread, "runId": secrets.token_hex(4), "messages": messages, **fields}


def answer(interrupt, **payload):
    return [{"interruptId": interrupt, "status": "resolved", "payload": payload}]


def from_header(request):
    return request.headers.get("x-user")


def anyone(request, call):
    return True


class Caller:
    def __init__(self, app, user="ann", model="espy"):
        self.http = http(app, headers={"x-user": user})
        self.model = model

    async def post(self, text=None, *, model=None, **fields):
        body = json.dumps(body_of(text, **fields))
        path = f"/agui/{model or self.model}"
        return await self.http.post(path, content=body, headers={"content-type": "application/json"})

    async def run(self, text=None, **fields):
        response = await self.post(text, **fields)
        assert response.status_code == 200, response.text
        return Run(response.text)

    async def thread(self, id="t"):
        response = await self.http.get(f"/threads/{id}")
        assert response.status_code == 200, response.text
        thread = response.json()
        MessagesSnapshotEvent(messages=thread["messages"])
        assert all(Interrupt(**each) for each in thread["pending"])
        return thread

    async def said(self, id="t"):
        return [each["content"] for each in (await self.thread(id))["messages"] if "content" in each]

    async def until_said(self, *texts):
        with anyio.fail_after(20):
            while (await self.http.get("/threads/t")).status_code == 404 or await self.said() != list(texts):
                await anyio.sleep(0.02)


@tool(repeatable=True)
async def add(a: int, b: int) -> int:
    return a + b


class Shop:
    """An agent that echoes, or for "refund N" calls a tool that needs approval.

    A reply to "slow" stops after its first word until `go` is set. While `error` is set, the model raises it.
    """

    def __init__(self, **options):
        self.refunded = []
        self.error = None
        self.go = False
        shop = self

        @tool(approval=True)
        async def refund(order: int) -> str:
            self.refunded.append(order)
            return f"refunded {order}"

        class Model(ScriptedModel):
            async def stream(self, request):
                async with aclosing(super().stream(request)) as pieces:
                    async for piece in pieces:
                        yield piece
                        while "slow" in request.messages[-1].text and not shop.go:
                            await anyio.sleep(0.005)

        self.model = Model(self._reply)
        self.agent = Agent(None, self.model, tools=[refund], **options)

    def _reply(self, messages):
        text = messages[-1].text
        if self.error is not None:
            return self.error
        if messages[-1].role == "user" and text.startswith("refund "):
            orders = text.split()[1:]
            return [ToolCall(f"c{n}", "refund", {"order": int(order)}) for n, order in enumerate(orders)]
        return f"re {text}"
