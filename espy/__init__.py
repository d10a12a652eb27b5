"""An async agent engine that can branch."""
