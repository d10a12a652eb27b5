"""Ready-made tools. A toolkit has `.tools`, and can stand in an agent's `tools=` itself."""

from espy.toolkits.arithmetic import calculator
from espy.toolkits.files import Files
from espy.toolkits.loading import load_tools
from espy.toolkits.mcp import MCP
from espy.toolkits.openapi import OpenAPIToolkit
from espy.toolkits.serpapi import SerpAPI
from espy.toolkits.webpage import WebPage
from espy.toolkits.wikipedia import Wikipedia

__all__ = ["MCP", "Files", "OpenAPIToolkit", "SerpAPI", "WebPage", "Wikipedia", "calculator", "load_tools"]
