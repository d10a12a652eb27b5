"""Offers each agent as an MCP tool, over HTTP or stdio."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message as ASGIMessage
from starlette.types import Receive, Scope, Send

from espy import Message
from espy._tools.tool import legal_name
from espy.serve._guard import MAX_BODY_BYTES, replay
from espy.serve._refusals import Refusal, refusal_for
from espy.serve._service import Service
from espy.serve._turn import Question, Turn

Context = ServerRequestContext[Any, Any]
_SESSION_HEADER = "mcp-session-id"


class MCPRoute:
    """`/mcp`. The guard has already checked the host, the origin, the key and the size.

    A client cancels a call by hanging up or, before protocol 2026-07-28, in a request of its own. To tell
    those clients apart, each is given a random session id. Nothing else is kept under it.
    """

    def __init__(self, service: Service) -> None:
        self._server = _Tools(service).server
        self._running: dict[tuple[str, str], anyio.CancelScope] = {}  # By session id and request id.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.body()
        session = request.headers.get(_SESSION_HEADER)
        match _peek(body):
            case {"method": "initialize"}:
                send = _with_new_session(send)
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}} if session:
                running = self._running.get((session, repr(request_id)))
                if running is not None:
                    running.cancel()
            case {"method": "tools/call", "id": request_id} if session:
                await self._answer_unless_cancelled((session, repr(request_id)), scope, body, send)
                return
        await self._answer(scope, body, send)

    async def _answer_unless_cancelled(
        self, key: tuple[str, str], scope: Scope, body: bytes, send: Send
    ) -> None:
        held: list[ASGIMessage] = []  # A late cancellation must not find half of a response sent.

        async def hold(message: ASGIMessage) -> None:
            held.append(message)

        try:
            with anyio.CancelScope() as running:
                self._running[key] = running
                await self._answer(scope, body, hold)
        finally:
            self._running.pop(key, None)
        if running.cancel_called:
            await Response(status_code=202)(scope, replay(body), send)
            return
        for message in held:
            await send(message)

    async def _answer(self, scope: Scope, body: bytes, send: Send) -> None:
        # Each request has a manager of its own. A shared one must run in a lifespan, which a mounted app
        # never gets, and its tasks would outlive a hang-up. The reply is JSON, because the SDK cuts its
        # event streams short at SIGTERM.
        manager = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=MAX_BODY_BYTES
        )
        async with manager.run():
            await manager.handle_request(scope, replay(body), send)


def _peek(body: bytes) -> object:
    """The body's JSON, or `None` if it has none. The SDK then tells the client what is wrong."""
    try:
        return from_json(body)
    except ValueError:
        return None


def _with_new_session(send: Send) -> Send:
    async def send_with_header(message: ASGIMessage) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)[_SESSION_HEADER] = secrets.token_hex(16)
        await send(message)

    return send_with_header


async def serve_stdio(service: Service) -> None:
    """Answer one client on stdin and stdout, until it closes stdin."""
    server = _Tools(service).server
    async with stdio_server() as (reader, writer):
        with redirect_stdout(sys.stderr):  # A tool's print would otherwise reach the client at exit.
            await server.run(reader, writer, server.create_initialization_options())


class _Tools:
    """An MCP server with one tool for each agent."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._agents: dict[str, str] = {}  # Each agent's name, by the name of its tool.
        for name in service.agents:
            other = self._agents.setdefault(legal_name(name), name)
            if other != name:
                raise ValueError(f"{other!r} and {name!r} would be the same MCP tool. Rename one of them.")
        self.server: Server[Any] = Server(
            "espy", version=version("espy-agents"), on_list_tools=self._list, on_call_tool=self._call
        )

    async def _list(self, context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[self._describe(tool, name) for tool, name in self._agents.items()]
        )

    def _describe(self, tool: str, name: str) -> types.Tool:
        prompt = {"type": "string", "description": "The whole task. The agent remembers no earlier call."}
        properties: dict[str, Any] = {"prompt": prompt}
        triggers = self._service.triggers_of(name)
        if triggers:
            properties["triggers"] = {
                "type": "array",
                "items": {"type": "string", "enum": triggers},
                "description": "Features to switch on for this call.",
            }
        schema = {"type": "object", "properties": properties, "required": ["prompt"]}
        return types.Tool(name=tool, description=f"Ask {name} to do a task.", input_schema=schema)

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        name = self._agents.get(params.name)
        if name is None:
            known = ", ".join(self._agents)
            raise MCPError(
                types.INVALID_PARAMS, f"There is no tool {params.name!r:.80}. The tools are: {known}."
            )
        try:
            text = await self._answer(context, name, params.arguments or {})
        except (Exception, SystemExit) as error:
            return _result(refusal_for(error).message, is_error=True)
        return _result(text, is_error=False)

    async def _answer(self, context: Context, name: str, arguments: Mapping[str, Any]) -> str:
        prompt = arguments.get("prompt")
        words = arguments.get("triggers") or []
        if not isinstance(prompt, str):
            raise Refusal(400, "prompt must be a string.")
        if not isinstance(words, list):
            raise Refusal(400, "triggers must be a list of strings.")
        triggers = self._service.resolve(name, words)
        fork = await self._service.fork(name, context.request)
        reply = await Turn(fork, triggers, Question(messages=[Message("user", prompt)])).run()
        return reply.text


def _result(text: str, *, is_error: bool) -> types.CallToolResult:
    # The SDK cannot write a lone surrogate, so that is sent spelled out.
    content = types.TextContent(type="text", text=text.encode(errors="backslashreplace").decode())
    return types.CallToolResult(content=[content], is_error=is_error)
