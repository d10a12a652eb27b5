"""Replies that are read as they arrive, and the actions that last as long as that takes."""
