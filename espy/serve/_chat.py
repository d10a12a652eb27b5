"""The routes that speak OpenAI's wire: chat completions, whole or streamed, and the list of models."""

from __future__ import annotations

import json
import secrets
import time

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from espy import Agent, Message, ToolCall, Usage
from espy._engine.events import Trigger
from espy.serve._chat_request import ChatRequest, read_request
from espy.serve._json import Json, json_response
from espy.serve._refusals import refusal_for
from espy.serve._service import Service
from espy.serve._sse import KEEP_ALIVE_SECONDS, STREAM_HEADERS
from espy.serve._turn import Turn


class ModelList:
    """`/v1/models`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())

    async def all(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._describe, self._service.models()))})

    async def one(self, request: Request) -> Response:
        model = request.path_params["model"]
        name, *words = model.split("+")
        try:
            self._service.resolve(name, words)
        except Exception as error:
            return refusal_for(error).for_openai()
        return json_response(self._describe(model))

    def _describe(self, model: str) -> Json:
        return {"id": model, "object": "model", "created": self._created, "owned_by": "espy"}


class ChatCompletions:
    """`/v1/chat/completions`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            chat = read_request(await request.body())
            name, *words = chat.model.split("+")
            triggers = self._service.resolve(name, words)
            fork = await self._service.fork(name, request)
            if chat.stream:
                await _Chunks(chat, send).stream(fork, triggers)
                return
            reply = await Turn(fork, triggers, chat.question).run()
            response = json_response(_completion(chat, reply, fork.usage))
        except (Exception, SystemExit) as error:  # A tool that calls sys.exit must not end the server.
            response = refusal_for(error).for_openai()
        await response(scope, receive, send)


class _Chunks:
    """A streamed response. Its head waits for the first text, so that an early failure has its own status."""

    def __init__(self, chat: ChatRequest, send: Send) -> None:
        self._chat = chat
        self._send = send
        self._head = _head(chat, "chat.completion.chunk")
        if chat.include_usage:
            self._head["usage"] = None
        # Every piece of text goes between the same bytes, so they are encoded once.
        self._before, _, self._after = self._chunk({"content": "TEXT"}).rpartition('"TEXT"')
        self._started = False
        self._lock = anyio.Lock(fast_acquire=True)

    async def stream(self, fork: Agent, triggers: list[Trigger]) -> None:
        """Run the turn and send it. It raises an error only if nothing has been sent yet."""
        failure = None
        async with anyio.create_task_group() as group:
            group.start_soon(self._keep_alive)
            try:
                reply = await Turn(fork, triggers, self._chat.question, self._say).run()
                ending = self._ending(reply, fork.usage)
            except (Exception, SystemExit) as error:
                failure = refusal_for(error)
                ending = _event(failure.openai_body())
            group.cancel_scope.cancel()
        if failure is not None and not self._started:
            raise failure
        await self._write(ending, last=True)

    async def _say(self, text: str) -> None:
        await self._write(f"{self._before}{json.dumps(text)}{self._after}")

    async def _keep_alive(self) -> None:
        """A vote or a slow tool sends nothing for a long time, and proxies close a silent connection."""
        while True:
            await anyio.sleep(KEEP_ALIVE_SECONDS)
            await self._write(": working\n\n")

    async def _write(self, text: str, *, last: bool = False) -> None:
        if not self._started:
            text = await self._start() + text
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    async def _start(self) -> str:
        """Send the head, and return the chunk that opens the reply, unless that has been done."""
        async with self._lock:  # The first text and the first keep-alive may come together.
            if self._started:
                return ""
            with anyio.CancelScope(shield=True):
                await self._send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            self._started = True
            return self._chunk({"role": "assistant", "content": ""})

    def _ending(self, reply: Message, usage: Usage) -> str:
        events = []
        for index, call in enumerate(reply.tool_calls):
            events.append(self._chunk({"tool_calls": [{"index": index, **_tool_call(call)}]}))
        events.append(self._chunk({}, _finish_reason(reply)))
        if self._chat.include_usage:
            events.append(_event({**self._head, "choices": [], "usage": _usage(usage)}))
        return "".join([*events, "data: [DONE]\n\n"])

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return _event({**self._head, "choices": [choice]})


def _completion(chat: ChatRequest, reply: Message, usage: Usage) -> Json:
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = list(map(_tool_call, reply.tool_calls))
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(reply)}
    return {**_head(chat, "chat.completion"), "choices": [choice], "usage": _usage(usage)}


def _head(chat: ChatRequest, kind: str) -> Json:
    reply_id = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": chat.model}


def _tool_call(call: ToolCall) -> Json:
    arguments = json.dumps(call.args, ensure_ascii=False) if call.malformed is None else call.malformed
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _finish_reason(reply: Message) -> str:
    if reply.tool_calls:
        return "tool_calls"
    return "length" if reply.finish_reason == "length" else "stop"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
