"""Tools and typed output: from Python functions and types to JSON Schema, and back."""
