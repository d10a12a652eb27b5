"""The tools of a Model Context Protocol server, through the official client."""

from __future__ import annotations

import asyncio
import base64
import contextvars
import json
import logging
import os
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Self

import anyio
import attrs
import sniffio

from espy import EspyError, Image, Tool, ToolError, tool
from espy.errors import needs_extra, ungroup
from espy.toolkits._mcp_entry import read_entry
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
_tasks: set[object] = set()  # asyncio keeps only weak references to its tasks.


@attrs.define
class _Connection:
    """The state of the task that holds a client.

    Attributes:
        ready: Set when the tools are listed, or the task has failed with `error`.
        done: Set to have the task close the client.
        closed: Set when the task has ended.
    """

    scope: anyio.CancelScope = attrs.field(factory=anyio.CancelScope)
    ready: anyio.Event = attrs.field(factory=anyio.Event)
    done: anyio.Event = attrs.field(factory=anyio.Event)
    closed: anyio.Event = attrs.field(factory=anyio.Event)
    error: Exception | None = None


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
        auth: For a URL, a `(user, password)` pair or an `httpx2.Auth`, such as the `mcp` package's
            `OAuthClientProvider`.
        prefix: Put before each tool's name, to keep two servers' tools apart.
        timeout: The seconds that connecting, or one call, may take.
        max_chars: The length at which a result's text is cut.
        **entry: The other keys of such an entry, such as `type` (`"stdio"`, `"http"` or `"sse"`).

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
        auth: Any = None,
        prefix: str = "",
        timeout: float = 120.0,
        max_chars: int = MAX_CHARS,
        **entry: Any,
    ) -> None:
        with needs_extra("mcp", "MCP"):
            import httpx2
            from mcp import StdioServerParameters
        self._entry = read_entry(entry)
        url = url or self._entry.url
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
        transport = self._entry.transport
        if transport is not None and (transport == "stdio") == isinstance(server, Site):
            raise TypeError(f"The type {transport!r} needs a {'command' if transport == 'stdio' else 'url'}.")
        if auth is not None and not (isinstance(server, Site) and isinstance(auth, httpx2.Auth | tuple)):
            raise TypeError("auth= goes with a URL, and is a (user, password) pair or an httpx2.Auth.")
        if isinstance(server, StdioServerParameters):
            self._name = os.path.basename(server.command)
            self._secrets = Secrets(item for item in (server.env or {}).items() if is_secret_name(item[0]))
        self._server = server
        self._auth = auth
        self._prefix = prefix
        self._tools: list[Tool[..., Any]] | None = None
        self._client: mcp.Client | None = None
        self._connection: _Connection | None = None

    @property
    def tools(self) -> list[Tool[..., Any]]:
        """The tools that the server listed on connecting. Outside the block, a `ValueError`."""
        if self._tools is None:
            raise ValueError(_CLOSED)
        return self._tools

    async def __aenter__(self) -> Self:
        return await self.connect()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def connect(self) -> Self:
        """Connect without a block, as in a notebook. Any task of this event loop may call `aclose` later."""
        if self._connection is not None:
            raise ValueError("This MCP toolkit is already open. Share it, or make another.")
        if self._entry.disabled:
            self._tools = []
            return self
        connection = _Connection()
        self._connection = connection
        # In a task of its own, the client's failures never cancel the user's code.
        _start_task(lambda: self._hold(connection))
        try:
            with anyio.fail_after(self._limits.timeout):
                await connection.ready.wait()
            if connection.error is not None:
                raise connection.error
        except BaseException as error:
            connection.scope.cancel()
            with anyio.CancelScope(shield=True):
                await self.aclose()
            if not isinstance(error, Exception):
                raise
            raise EspyError(
                f"Could not connect to the MCP server {self._name}: {self._reason(error)}. Check its address "
                "and headers, or its command and what that printed."
            ) from None
        return self

    async def aclose(self) -> None:
        """Disconnect, and stop the server if it is a command. Closing it twice does no harm."""
        connection = self._connection
        self._client = None
        try:
            if connection is not None:
                connection.done.set()
                await connection.closed.wait()
        finally:
            self._connection = None
            self._tools = None
            if connection is not None and not connection.closed.is_set():
                connection.scope.cancel()
                with anyio.CancelScope(shield=True):
                    await connection.closed.wait()

    async def _hold(self, connection: _Connection) -> None:
        import mcp

        try:
            with connection.scope, self._secrets.kept_out_of_logs():
                async with AsyncExitStack() as stack:
                    client = mcp.Client(await self._transport(stack), middleware=[_mend_listing])
                    await stack.enter_async_context(client)
                    listed = [each for each in await _list_tools(client) if self._entry.offers(each.name)]
                    names = legal_names([self._prefix + each.name for each in listed])
                    self._client = client
                    self._tools = list(map(self._wrap, listed, names))
                    connection.ready.set()
                    await connection.done.wait()
        except Exception as error:
            connection.error = error
        finally:
            if self._connection is connection:
                self._client = None
            connection.ready.set()
            connection.closed.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        if isinstance(server, StdioServerParameters):
            # A notebook's sys.stderr is not a file that a process can write to.
            return stdio_client(server, errlog=sys.__stderr__ or sys.stderr)
        if not isinstance(server, Site):
            return server
        http = self._http_client(server)
        url = f"{server.url}?{server.query}" if server.query else str(server.url)
        if self._entry.transport == "sse":
            return sse_client(
                url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=MAX_MESSAGE_BYTES
            )
        return streamable_http_client(
            url,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )

    def _http_client(self, site: Site) -> httpx2.AsyncClient:
        import httpx2

        class Client(httpx2.AsyncClient):
            async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
                # The MCP client does not say which status refused it. This is checked only after `auth`
                # has had its turn, since a 401 is what starts a sign-in.
                response = await super().send(request, **options)
                if response.status_code in (401, 403, 429) and request.method == "POST":
                    await response.aclose()
                    raise httpx2.RequestError(f"HTTP {response.status_code} {response.reason_phrase}")
                return response

        async def hide_credentials(request: httpx2.Request) -> None:
            self._secrets.add(item for item in request.headers.items() if _is_credential(item[0]))

        return Client(
            auth=self._auth,
            headers={**site.headers, "accept-encoding": "identity"},
            verify=ssl_context(),
            timeout=httpx2.Timeout(self._limits.timeout, read=None),
            event_hooks={"request": [hide_credentials] if self._auth else [], "response": [_bound_body]},
        )

    def _wrap(self, listed: mcp.types.Tool, name: str) -> Tool[..., Any]:
        read_only = bool(listed.annotations and listed.annotations.read_only_hint)

        async def call(**arguments: Any) -> str | list[str | Image]:
            if self._client is None:
                gone = f"The MCP server {self._name} has gone."
                raise ToolError(_CLOSED if self._connection is None else gone)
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
        # A note that stands for audio or a link says no more about the result than a blank text does.
        has_text = any(_text_in(block).strip() for block in result.content)
        if not has_text and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False), *filter(str.strip, texts)]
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


def _is_credential(header: str) -> bool:
    return is_secret_name(header) and not header.lower().startswith("mcp-")


def _start_task(job: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `job` outside any task group, since only the task that opened a group could close it."""
    if sniffio.current_async_library() == "trio":
        import trio

        trio.lowlevel.spawn_system_task(job, context=contextvars.copy_context())
    else:
        task = asyncio.create_task(job())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)


async def _mend_listing(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Mend a list of tools before the client checks it. One fault would otherwise lose all of them."""
    result = await send(message)
    if message.method != "tools/list" or not isinstance(result.get("tools"), list):
        return result
    return {**result, "tools": list(filter(None, map(_mended_tool, result["tools"])))}


def _mended_tool(listed: Any) -> dict[str, Any] | None:
    """The tool with schemas that the client accepts, or `None` if it is beyond mending."""
    from mcp.types import Tool as Listed

    try:
        given = {key: value for key, value in (listed.get("inputSchema") or {}).items() if value is not None}
        schema = {**given, "type": "object"}
        # `true` is a schema that anything fits, but the client takes only objects.
        properties = schema.get("properties") or {}
        schema["properties"] = {name: {} if each is True else each for name, each in properties.items()}
        if not isinstance(schema.get("required", []), list):
            del schema["required"]
        if not all(isinstance(each, dict) for each in schema["properties"].values()):
            raise ValueError("A property's schema is not an object.")
        mended = {**listed, "inputSchema": schema}
        if (listed.get("outputSchema") or {}).get("type") != "object":
            mended.pop("outputSchema", None)  # It is used only to check results.
        Listed.model_validate(mended)
    except (AttributeError, ValueError):
        name = listed.get("name") if isinstance(listed, dict) else None
        logging.getLogger("espy").warning("The MCP tool %.80r is left out: its listing is not valid.", name)
        return None
    return mended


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


def _text_in(block: Any) -> str:
    source = block.resource if block.type == "resource" else block
    return getattr(source, "text", None) or ""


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


async def _bound_body(response: httpx2.Response) -> None:
    """The client bounds a streamed event, but not a JSON body."""
    import httpx2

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
