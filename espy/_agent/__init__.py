"""The `Agent` class, and what it offers beside actions: saving, sub-agents, events and sync calls."""
