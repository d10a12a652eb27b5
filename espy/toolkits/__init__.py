"""Ready-made tools. A toolkit has `.tools`, and can stand in an agent's `tools=` itself."""

from typing import TYPE_CHECKING

from espy._exports import publish as _publish

__all__ = [
    "MCP",
    "Files",
    "OpenAPIToolkit",
    "SerpAPI",
    "ToolSearch",
    "WebPage",
    "Wikipedia",
    "calculator",
    "load_tools",
]

if TYPE_CHECKING:
    from espy.toolkits.arithmetic import calculator
    from espy.toolkits.files import Files
    from espy.toolkits.loading import load_tools
    from espy.toolkits.mcp import MCP
    from espy.toolkits.openapi import OpenAPIToolkit
    from espy.toolkits.serpapi import SerpAPI
    from espy.toolkits.tool_search import ToolSearch
    from espy.toolkits.webpage import WebPage
    from espy.toolkits.wikipedia import Wikipedia
else:

    def __getattr__(name: str) -> object:
        """Import each toolkit at first use, so that the calculator does not wait for httpx and YAML."""
        match name:
            case "calculator":
                from espy.toolkits.arithmetic import calculator as value
            case "Files":
                from espy.toolkits.files import Files as value
            case "load_tools":
                from espy.toolkits.loading import load_tools as value
            case "MCP":
                from espy.toolkits.mcp import MCP as value
            case "OpenAPIToolkit":
                from espy.toolkits.openapi import OpenAPIToolkit as value
            case "SerpAPI":
                from espy.toolkits.serpapi import SerpAPI as value
            case "ToolSearch":
                from espy.toolkits.tool_search import ToolSearch as value
            case "WebPage":
                from espy.toolkits.webpage import WebPage as value
            case "Wikipedia":
                from espy.toolkits.wikipedia import Wikipedia as value
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _publish(__name__, [value])
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
