"""Listeners that show a run: on the terminal, as OpenTelemetry spans, or in a trace file."""

from espy._exports import publish as _publish
from espy.observe.console import Console
from espy.observe.defaults import default_observers as default_observers
from espy.observe.otel import OpenTelemetry
from espy.observe.page import write_page
from espy.observe.trace import Trace

__all__ = ["Console", "OpenTelemetry", "Trace", "write_page"]

_publish(__name__, [globals()[name] for name in __all__])
