"""The cache that each `Message` and `Schema` carries."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import attrs


@attrs.frozen
class Memoized:
    """The base of a frozen value that keeps what has been worked out from it."""

    _memo: dict[str, Any] = attrs.field(factory=dict, init=False, eq=False, repr=False)


memo_of: Callable[[Memoized], dict[str, Any]] = attrgetter("_memo")
"""What has been worked out from a message or a schema, such as its size or its bytes on a wire.

The value is frozen, so a result stays true, and every fork and later request can use it.
"""
