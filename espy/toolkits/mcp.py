"""The tools of a Model Context Protocol server, through the official client."""

from __future__ import annotations

import base64
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

import anyio
from anyio.abc import TaskStatus

from espy import EspyError, Image, Tool, ToolError, tool
from espy.errors import needs_extra, ungroup
from espy.toolkits.http import Site, origin, parse_url, ssl_context
from espy.toolkits.limits import MAX_CHARS, Limits, shorten
from espy.toolkits.names import legal_names
from espy.toolkits.secrets import Secrets, is_secret_name

if TYPE_CHECKING:
    import httpx2
    import mcp

MAX_TOOLS = 10_000
MAX_IMAGES = 10
MAX_MESSAGE_BYTES = 48 * 2**20  # Room for the largest Image, in base64.
_CLOSED = "This MCP toolkit is not connected. Use it and its tools inside `async with MCP(...) as kit:`."


class MCP:
    """An MCP server's tools, for the length of an `async with` block. Needs the `mcp` extra.

    A tool that the server marks as read-only is `repeatable`. If the server fails after it has
    connected, calls give error results and the block goes on.

    Args:
        server: A streamable HTTP URL; a command, as a string or a list, which no shell sees; the path of a
            Python script; or anything that `mcp.Client` takes, such as an in-process server.
        url: Instead of `server`, so that an entry of an `mcpServers` file can be passed with `**`.
        command: Likewise.
        args: The command's arguments.
        env: Variables for the command. Of yours it inherits only a few, such as `PATH` and `HOME`.
        cwd: The command's folder.
        headers: Sent to the URL, and blanked in results.
        prefix: Put before each tool's name, to keep two servers' tools apart.
        timeout: The seconds that connecting, or one call, may take.
        max_chars: The length at which a result's text is cut.

    Raises:
        EspyError: On entering, if the server cannot be started or reached.
    """

    def __init__(
        self,
        server: Any = None,
        args: Sequence[str | os.PathLike[str]] | None = None,
        *,
        url: str | None = None,
        command: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
        timeout: float = 120.0,
        max_chars: int = MAX_CHARS,
    ) -> None:
        with needs_extra("mcp", "MCP"):
            from mcp import StdioServerParameters
        given = [each for each in (server, url, command) if each is not None]
        if len(given) != 1:
            raise TypeError("Give MCP one server: a URL, a command or a server object.")
        server = given[0]
        self._limits = Limits(timeout, max_chars)
        self._name = type(server).__name__
        self._secrets = Secrets()
        if url is not None or (isinstance(server, str) and "://" in server.strip().partition(" ")[0]):
            address = parse_url(server, "An MCP server's URL")
            server = Site(address, self._limits, headers=headers)
            self._name = origin(address)
            self._secrets = server.secrets
            headers = None
        elif isinstance(server, str | os.PathLike | list | tuple):
            program, *rest = _command_line(server, args)
            variables = dict(env or {})
            folder = None if cwd is None else os.path.expanduser(cwd)
            server = StdioServerParameters(command=program, args=rest, env=variables, cwd=folder)
            args = env = cwd = None
        if headers or args or env or cwd:
            raise TypeError("headers= goes with a URL, and args=, env= and cwd= go with a command.")
        if isinstance(server, StdioServerParameters):
            self._name = os.path.basename(server.command)
            self._secrets = Secrets(item for item in (server.env or {}).items() if is_secret_name(item[0]))
        self._server = server
        self._prefix = prefix
        self._tools: list[Tool[..., Any]] | None = None
        self._client: mcp.Client | None = None
        self._block: AsyncExitStack | None = None

    @property
    def tools(self) -> list[Tool[..., Any]]:
        """The tools that the server listed on connecting. Outside the block, a `ValueError`."""
        if self._tools is None:
            raise ValueError(_CLOSED)
        return self._tools

    async def __aenter__(self) -> Self:
        if self._block is not None:
            raise ValueError("This MCP toolkit is already open. Share it, or make another.")
        self._block = AsyncExitStack()
        try:
            # The client lives in a task of its own, so that its failures never cancel the user's block.
            group = await self._block.enter_async_context(anyio.create_task_group())
            done = anyio.Event()
            self._block.callback(done.set)
            with anyio.fail_after(self._limits.timeout):
                await group.start(self._hold_connection, done)
        except BaseException as error:
            await self.__aexit__()
            if not isinstance(error, Exception):
                raise
            raise EspyError(
                f"Could not connect to the MCP server {self._name}: {self._reason(error)}. Check its address "
                "and headers, or its command and what that printed."
            ) from None
        return self

    async def __aexit__(self, *_: object) -> None:
        block = self._block
        self._block = None
        self._tools = None
        self._client = None
        if block is not None:
            await block.aclose()  # The task group never sees the block's error, so it cannot wrap it.

    async def _hold_connection(self, done: anyio.Event, *, task_status: TaskStatus[None]) -> None:
        import mcp

        started = False
        try:
            with self._secrets.kept_out_of_logs():
                async with AsyncExitStack() as stack:
                    client = await stack.enter_async_context(mcp.Client(await self._transport(stack)))
                    listed = await _list_tools(client)
                    names = legal_names([self._prefix + each.name for each in listed])
                    self._client = client
                    self._tools = list(map(self._wrap, listed, names))
                    started = True
                    task_status.started()
                    await done.wait()
        except Exception:
            if not started:
                raise
        finally:
            self._client = None

    async def _transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        if isinstance(server, StdioServerParameters):
            # A notebook's sys.stderr is not a file that a process can write to.
            return stdio_client(server, errlog=sys.__stderr__ or sys.stderr)
        if not isinstance(server, Site):
            return server
        http = httpx2.AsyncClient(
            headers={**server.headers, "accept-encoding": "identity"},
            verify=ssl_context(),
            timeout=httpx2.Timeout(self._limits.timeout, read=None),
            event_hooks={"response": [_check_response]},
        )
        return streamable_http_client(
            f"{server.url}?{server.query}" if server.query else str(server.url),
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )

    def _wrap(self, listed: mcp.types.Tool, name: str) -> Tool[..., Any]:
        read_only = bool(listed.annotations and listed.annotations.read_only_hint)

        async def call(**arguments: Any) -> str | list[str | Image]:
            if self._client is None:
                raise ToolError(_CLOSED if self._block is None else f"The MCP server {self._name} has gone.")
            try:
                with self._secrets.kept_out_of_logs(), anyio.fail_after(self._limits.timeout):
                    result = await self._client.call_tool(listed.name, arguments)
            except Exception as error:
                caution = "" if read_only else " It may have taken effect: check before calling it again."
                raise ToolError(f"The call to {name} failed: {self._reason(error)}.{caution}") from None
            return self._content(result)

        return tool(
            call,
            name=name,
            description=listed.description or listed.title or listed.name,
            parameters={"type": "object", "properties": {}, **listed.input_schema},
            repeatable=read_only,
        )

    def _content(self, result: mcp.types.CallToolResult) -> str | list[str | Image]:
        parts = [_part(block) for block in result.content]
        texts = [part for part in parts if isinstance(part, str)]
        images = [part for part in parts if isinstance(part, Image)]
        if not texts and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False)]
        text = self._limits.cut(self._secrets.blank("\n".join(texts)))
        if result.is_error:
            raise ToolError(text or "The tool failed and gave no reason.")
        if len(images) > MAX_IMAGES:
            text += f"\n[Cut after {MAX_IMAGES} of {len(images)} images.]"
        return [*filter(None, [text]), *images[:MAX_IMAGES]] if images else text

    def _reason(self, error: BaseException) -> str:
        error = ungroup(error)
        if isinstance(error, TimeoutError):
            return f"timed out after {self._limits.timeout:g} s"
        text = str(error) or type(error).__name__
        cause = error.__cause__
        if cause and str(cause) not in text:  # The client names only a network error's type.
            text += f" ({cause})"
        return shorten(self._secrets.blank(text), 1000).rstrip(".")


def _command_line(command: Any, args: Sequence[str | os.PathLike[str]] | None) -> list[str]:
    if isinstance(args, str):
        raise TypeError("args= is a list of arguments, not one string.")
    if isinstance(command, str) and not args and not os.path.isfile(command):
        command = [word.strip('"') for word in shlex.split(command, posix=os.name != "nt")]
    words = [*(command if isinstance(command, list | tuple) else [command]), *(args or ())]
    if not words:
        raise ValueError("The MCP server's command is empty.")
    return [*[sys.executable] * str(words[0]).endswith(".py"), *map(str, words)]


async def _list_tools(client: mcp.Client) -> list[mcp.types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, mcp.types.Tool] = {}
    cursors: list[str | None] = [None]
    while True:
        page = await client.list_tools(cursor=cursors[-1])
        tools.update((each.name, each) for each in page.tools)
        if not page.next_cursor:
            return list(tools.values())
        if page.next_cursor in cursors or max(len(tools), len(cursors)) > MAX_TOOLS:
            raise ValueError("its list of tools does not end")
        cursors.append(page.next_cursor)


def _part(block: Any) -> str | Image:
    """One block of a result, or a note of what it was if a model cannot take it."""
    source = block.resource if block.type == "resource" else block
    text = getattr(source, "text", None)
    if isinstance(text, str):
        return text
    if block.type == "resource_link":
        return f"[Resource {block.name}: {block.uri}]"
    try:
        return Image(base64.b64decode(getattr(source, "data", None) or getattr(source, "blob", "")))
    except ValueError:
        return f"[{getattr(source, 'mime_type', None) or block.type} content, which cannot be shown]"


async def _check_response(response: httpx2.Response) -> None:
    """The client does not say which status refused it, and bounds a streamed event but not a JSON body."""
    import httpx2

    if response.status_code in (401, 403, 429) and response.request.method == "POST":
        raise httpx2.RequestError(f"HTTP {response.status_code} {response.reason_phrase}")
    if response.headers.get("content-encoding", "identity") != "identity":
        raise httpx2.DecodingError("the server compressed its answer though asked not to")
    if response.headers.get("content-type", "").startswith("text/event-stream"):
        return
    source: Any = response.stream

    class Bounded(httpx2.AsyncByteStream):
        async def __aiter__(self) -> AsyncIterator[bytes]:
            body = bytearray()
            with anyio.CancelScope() as reading:
                async for chunk in source:
                    body += chunk
                    if len(body) > MAX_MESSAGE_BYTES:
                        reading.cancel()
            if reading.cancel_called:
                raise httpx2.ReadError(f"the answer is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
            yield bytes(body)

        async def aclose(self) -> None:
            await source.aclose()

    response.stream = Bounded()
