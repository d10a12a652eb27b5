"""One module a wire: the only code that imports an SDK, and only on first use."""
