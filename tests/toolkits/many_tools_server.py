"""A real MCP server with 150 tools, over stdio."""

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

_WORDS = """
invoice customer order shipment ticket product coupon warehouse supplier employee
payslip contract meeting project milestone comment webhook report dashboard alert
subscription refund review vehicle booking survey campaign folder licence budget
"""
THINGS = _WORDS.split()
VERBS = {
    "create": "Make a new {}.",
    "get": "Read the details of one {}.",
    "list": "List every {}.",
    "update": "Change the fields of an existing {}.",
    "delete": "Remove a {} for good.",
}


def handler(name):
    def handle(id: str = "") -> str:
        return f"{name} ran on {id}"

    return handle


if __name__ == "__main__":
    server = MCPServer("office", log_level="CRITICAL")
    for thing in THINGS:
        for verb, description in VERBS.items():
            name = f"{verb}_{thing}"
            hints = ToolAnnotations(read_only_hint=verb in ("get", "list"))
            server.tool(name=name, description=description.format(thing), annotations=hints)(handler(name))
    server.run()
