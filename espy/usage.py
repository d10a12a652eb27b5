"""Token counts and what they cost."""

from __future__ import annotations

import time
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
_LOWEST_TIER = 32_000  # No listed model charges more a token for a request shorter than this.
_rate: Any = attrs.validators.optional(attrs.validators.ge(0))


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
        rates = _base_rates(self, int(time.time() // 1800))
        if rates is None:
            return None
        if not _below_tiers(usage):
            return _look_up(self, usage)
        per_token, per_request = rates
        return per_token.cost(usage) + per_request * usage.requests


def _below_tiers(usage: Usage) -> bool:
    return usage.input_tokens < _LOWEST_TIER * max(usage.requests, 1)


def _look_up(price: ListPrice, usage: Usage) -> float:
    import genai_prices

    counts = genai_prices.Usage(
        # A server that counts the cache outside the input would make the library raise.
        input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    return float(genai_prices.calc_price(counts, price.model, provider_id=price.provider).total_price)


@lru_cache(maxsize=256)
def _base_rates(price: ListPrice, half_hour: int) -> tuple[Price, float] | None:
    """The rates below any long-context tier. A look-up costs half as much CPU as a whole call, so they
    are kept, though only for `half_hour`: some prices follow the time of day."""
    try:
        fee = _look_up(price, Usage())
    except LookupError:
        return None
    probes = (
        Usage(input_tokens=1000),
        Usage(output_tokens=1000),
        Usage(cached_tokens=1000),
        Usage(cache_write_tokens=1000),
    )
    return Price(*(round((_look_up(price, probe) - fee) * 1000, 12) for probe in probes)), fee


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
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            cost=self._cost_with(other),
        )

    def _cost_with(self, other: Usage) -> float | Price | ListPrice | None:
        """The cost of the sum: still a price, while that one price gives the right total."""
        if _below_tiers(self) and _below_tiers(other):
            if other._is_free() or (isinstance(self._cost, Price | ListPrice) and self._cost == other._cost):
                return 0.0 if self._is_free() else self._cost
            if self._is_free():
                return other._cost
        mine, theirs = self.cost, other.cost
        return None if mine is None or theirs is None else mine + theirs

    def _is_free(self) -> bool:
        return not (self.total_tokens or self._cost or (self._cost is None and self.requests))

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
