"""Token counts and what they cost."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import attrs

_COUNTS = (
    "requests",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "cache_write_tokens",
)
_rate = attrs.validators.optional(attrs.validators.ge(0))


@attrs.frozen
class Price:
    """Dollars per million tokens, for a model whose price espy doesn't know.

    `cached` (cache reads) and `cache_write` default to `input`.
    """

    input: float = attrs.field(validator=_rate)
    output: float = attrs.field(validator=_rate)
    cached: float | None = attrs.field(default=None, validator=_rate)
    cache_write: float | None = attrs.field(default=None, validator=_rate)

    def cost(self, usage: Usage) -> float:
        """What `usage` costs, in dollars."""
        read, written = usage.cached_tokens, usage.cache_write_tokens
        return (
            (usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


@attrs.frozen
class ListPrice:
    """A model's published price, looked up offline in genai-prices when a cost is first read."""

    provider: str | None
    model: str

    def cost(self, usage: Usage) -> float | None:
        """What `usage` costs, in dollars; `None` if the model is not listed."""
        if not _is_listed(self):
            return None
        import genai_prices

        # A server that counts the cache outside the input would make the library raise.
        whole = max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens)
        counts = genai_prices.Usage(
            input_tokens=whole,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(genai_prices.calc_price(counts, self.model, provider_id=self.provider).total_price)


@lru_cache(maxsize=256)
def _is_listed(price: ListPrice) -> bool:
    import genai_prices

    try:
        genai_prices.calc_price(genai_prices.Usage(input_tokens=1), price.model, provider_id=price.provider)
    except LookupError:
        return False
    return True


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Usage:
    """What calls have used. Usages add up with `+`.

    `input_tokens` includes `cached_tokens` and `cache_write_tokens`; `output_tokens` includes
    `reasoning_tokens`. `cost=` takes dollars, or the `Price` to work them out from.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0
    # A price stands in for the cost until it is read: loading the price list would double a cold start.
    _cost: float | Price | ListPrice | None = attrs.field(default=None, alias="cost")

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float | None:
        """Dollars, or `None` if any of the calls had no known price."""
        cost = self._cost
        if isinstance(cost, Price | ListPrice):
            cost = cost.cost(self)
            object.__setattr__(self, "_cost", cost)
        return 0.0 if cost is None and not (self.requests or self.total_tokens) else cost

    def __add__(self, other: Usage) -> Usage:
        mine, theirs = self.cost, other.cost
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            cost=None if mine is None or theirs is None else mine + theirs,
        )

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == other.to_dict() if isinstance(other, Usage) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.requests, self.input_tokens, self.output_tokens))

    def __repr__(self) -> str:
        return f"Usage({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """The counts and the cost, as JSON values."""
        return {**{name: getattr(self, name) for name in _COUNTS}, "cost": self.cost}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Usage:
        """The inverse of `to_dict`."""
        cost = data.get("cost")
        counts = {name: int(data.get(name, 0)) for name in _COUNTS}
        return cls(**counts, cost=None if cost is None else float(cost))


REFUSED = Usage(requests=1, cost=0.0)
"""The usage of a request that was turned away before the model ran."""
