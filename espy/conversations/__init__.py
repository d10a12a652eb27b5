"""Many users' conversations and budgets, kept in SQLite or PostgreSQL and shared between processes."""

from espy._exports import publish as _publish
from espy.conversations._store import Conversations

__all__ = ["Conversations"]

_publish(__name__, [Conversations])
