"""Listeners that keep a conversation short."""

from espy._exports import publish as _publish
from espy.memory._dropping import Forget, Window
from espy.memory._summarize import Summarize

__all__ = ["Forget", "Summarize", "Window"]

_publish(__name__, [Forget, Summarize, Window])
