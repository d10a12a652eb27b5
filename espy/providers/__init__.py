"""The providers' wires. This is the only code that imports an SDK, and only on first use."""
