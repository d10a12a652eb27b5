"""Ready-made tools. A toolkit has `.tools`, and can stand in an agent's `tools=` itself."""

from importlib import import_module
from typing import TYPE_CHECKING

from espy._exports import publish as _publish

__all__ = ["MCP", "Files", "OpenAPIToolkit", "SerpAPI", "WebPage", "Wikipedia", "calculator", "load_tools"]

if TYPE_CHECKING:
    from espy.toolkits.arithmetic import calculator
    from espy.toolkits.files import Files
    from espy.toolkits.loading import load_tools
    from espy.toolkits.mcp import MCP
    from espy.toolkits.openapi import OpenAPIToolkit
    from espy.toolkits.serpapi import SerpAPI
    from espy.toolkits.webpage import WebPage
    from espy.toolkits.wikipedia import Wikipedia
else:
    # Every other name is in the module of that name, in lower case.
    _MODULES = {"OpenAPIToolkit": "openapi", "calculator": "arithmetic", "load_tools": "loading"}

    def __getattr__(name: str) -> object:
        """Load each toolkit at first use, so that the calculator does not wait for httpx and YAML."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULES.get(name, name.lower())}")
        value = getattr(module, name)
        _publish(__name__, [value])
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
