"""A real MCP server. As a script, it serves over stdio."""

import os

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Audio, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


def make_server():
    server = MCPServer("test", log_level="CRITICAL")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    def add(a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b

    @server.tool(name="text.repeat")
    def repeat(text: str, times: int = 1) -> str:
        return text * times

    @server.tool()
    def fail():
        raise ToolError("out of paper")

    @server.tool()
    def chart():
        return ["Sales", Image(data=PNG, format="png"), Audio(data=b"RIFF", format="wav")]

    @server.tool()
    async def wait():
        await anyio.sleep(30)

    @server.tool()
    def process() -> str:
        return f"{os.getpid()} {os.environ.get('SERVICE_TOKEN')} {os.environ.get('PARENT_ONLY')}"

    return server


if __name__ == "__main__":
    make_server().run()
