"""Does once, in the process that the workers are forked from, what each would otherwise do as it starts."""

import anyio
import pytest  # noqa: F401  Each worker imports the main module again, which may be pytest's.

from espy import Price, Usage
from tests.conversations import killing

for backend in ("asyncio", "trio"):
    anyio.run(anyio.sleep, 0, backend=backend)
assert killing.tool(killing.record).schema
assert Usage(input_tokens=1, cost=Price(1, 1)).cost
