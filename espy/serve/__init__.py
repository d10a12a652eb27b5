"""Agents behind a port, for a browser and for OpenAI, AG-UI and MCP clients. It needs the `serve` extra."""

from espy._exports import publish as _publish
from espy.errors import needs_extra as _needs_extra

with _needs_extra("serve", "Serving an agent"):
    from espy.serve._app import create_app

__all__ = ["create_app"]

_publish(__name__, [create_app])
