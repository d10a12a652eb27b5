"""espy on httpcore, which it uses on trio and through a proxy. This shows what its own connections save."""

from espy.providers.http import direct
from espy.providers.http.portable import PortableConnection

from .espy import connect, make_agent, make_history, run, stream, vote

__all__ = ["connect", "make_agent", "make_history", "run", "stream", "vote"]

direct.DirectConnection = lambda url, context, on_unreadable: PortableConnection(url, context, None)
