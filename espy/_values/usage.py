"""What model calls have used."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Protocol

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


class Pricing:
    """The base of `Price` and `ListPrice`: something that works out what a usage costs."""

    __slots__ = ()

    def cost(self, usage: Usage) -> float | None:
        """What `usage` costs, in dollars, if that is known."""
        raise NotImplementedError


def is_below_price_tiers(usage: Usage) -> bool:
    """Whether its requests are too short, on average, to pay any model's long-context rates."""
    return usage.input_tokens < _LOWEST_TIER * max(usage.requests, 1)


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
    # This holds a price until the cost is read, because loading the price list would double a cold start.
    _cost: float | Pricing | None = attrs.field(default=None, alias="cost")
    _savings: float | None = attrs.field(default=None, alias="cache_savings")

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> float | None:
        """Dollars, or `None` if any of the calls had no known price."""
        cost = self._cost
        if isinstance(cost, Pricing):
            object.__setattr__(self, "_savings", _savings_at(cost, self))
            cost = cost.cost(self)
            object.__setattr__(self, "_cost", cost)
        is_empty = not (self.requests or self.total_tokens)
        return 0.0 if cost is None and is_empty else cost

    @property
    def cache_savings(self) -> float | None:
        """The dollars that providers' prompt caches took off `cost`, or `None` if that is not known.

        It is negative while more has been paid for writes to a cache than reads have saved.
        """
        if not (self.cached_tokens or self.cache_write_tokens) or self.cost == 0:
            return 0.0
        return None if self.cost is None else self._savings

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        cost = self._cost_with(other)
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            cost=cost,
            cache_savings=self._savings_with(other) if isinstance(cost, int | float) else None,
        )

    def _savings_with(self, other: Usage) -> float | None:
        if self.cache_savings is None or other.cache_savings is None:
            return None
        return self.cache_savings + other.cache_savings

    def _cost_with(self, other: Usage) -> float | Pricing | None:
        """The cost of the sum. It stays a price for as long as that one price gives the right total."""
        if is_below_price_tiers(self) and is_below_price_tiers(other):
            if self._cost is other._cost and isinstance(self._cost, Pricing):
                return self._cost
            if self._is_free():
                return 0.0 if other._is_free() else other._cost
            same_price = isinstance(self._cost, Pricing) and self._cost == other._cost
            if same_price or other._is_free():
                return self._cost
        if self.cost is None or other.cost is None:
            return None
        return self.cost + other.cost

    def _is_free(self) -> bool:
        has_unknown_cost = self._cost is None and self.requests
        return not (self.total_tokens or self._cost or has_unknown_cost)

    def __eq__(self, other: object) -> bool:
        return self._as_billed() == other._as_billed() if isinstance(other, Usage) else NotImplemented

    def _as_billed(self) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in _COUNTS}, "cost": self.cost}

    def __hash__(self) -> int:
        return hash((self.requests, self.input_tokens, self.output_tokens))

    def __repr__(self) -> str:
        return f"Usage({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """The counts, the cost and any `cache_savings`, as JSON values."""
        data = self._as_billed()
        if self.cost and (self.cached_tokens or self.cache_write_tokens) and self.cache_savings is not None:
            data["cache_savings"] = self.cache_savings
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Usage:
        """The inverse of `to_dict`."""
        cost = data.get("cost")
        counts = {name: int(data.get(name, 0)) for name in _COUNTS}
        savings = data.get("cache_savings")
        return cls(
            **counts,
            cost=None if cost is None else float(cost),
            cache_savings=None if savings is None else float(savings),
        )


def _savings_at(price: Pricing, usage: Usage) -> float | None:
    if not (usage.cached_tokens or usage.cache_write_tokens):
        return 0.0
    cost = price.cost(usage)
    uncached = price.cost(attrs.evolve(usage, cached_tokens=0, cache_write_tokens=0))
    return None if cost is None or uncached is None else uncached - cost


@attrs.frozen
class Tally:
    """What calls have used, and what budgets were charged for them.

    The two differ where a cache answered, which is free, and where a server reported no usage.
    """

    usage: Usage = attrs.field(factory=Usage)
    charged: Usage = attrs.field(default=attrs.Factory(attrgetter("usage"), takes_self=True))

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.usage + other.usage, self.charged + other.charged)

    def to_dict(self) -> dict[str, Any]:
        """The fields `usage` and, where it differs, `charged`."""
        fields = {"usage": self.usage.to_dict()}
        return fields if self.charged == self.usage else {**fields, "charged": self.charged.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Tally:
        """The inverse of `to_dict`. Other fields are ignored."""
        usage = Usage.from_dict(data.get("usage", {}))
        return cls(usage, Usage.from_dict(data["charged"]) if "charged" in data else usage)


REFUSED = Usage(requests=1, cost=0.0)
"""The usage of a request that was turned away before the model ran."""


def completed(usage: Usage, price: Pricing | None) -> Usage:
    """`usage` with a request and a cost in it. A user's own model may report only the tokens."""
    cost = usage._cost
    if usage.requests and (cost is not None or price is None):
        return usage
    return attrs.evolve(usage, requests=usage.requests or 1, cost=price if cost is None else cost)


class Allowance(Protocol):
    """A `Budget`, as the layers below it know one: its limits, and what it has spent."""

    requests: int | None
    tokens: int | None
    usd: float | None
    concurrency: int | None

    @property
    def spent(self) -> Usage: ...
