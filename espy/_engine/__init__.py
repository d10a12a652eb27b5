"""What runs an action, a model call and a tool call. It names no policy: those are in `_layers`."""
