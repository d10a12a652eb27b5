"""What tokens cost: a price that the user gives, or a model's published one."""

from __future__ import annotations

import re
import time
from functools import lru_cache
from typing import Any

import attrs

from espy._values.usage import Pricing, Usage, is_below_price_tiers

_is_rate: Any = attrs.validators.optional(attrs.validators.ge(0))
# Amazon Bedrock sells other providers' models at its own prices, under ids such as us.anthropic.claude-...
_BEDROCK_ID = re.compile(r"\b(anthropic|openai)\.")


@attrs.frozen
class Price(Pricing):
    """Dollars per million tokens, for a model whose price espy doesn't know.

    `cached` (cache reads) and `cache_write` default to `input`.
    """

    input: float = attrs.field(validator=_is_rate)
    output: float = attrs.field(validator=_is_rate)
    cached: float | None = attrs.field(default=None, validator=_is_rate)
    cache_write: float | None = attrs.field(default=None, validator=_is_rate)

    def cost(self, usage: Usage) -> float:
        """What `usage` costs, in dollars."""
        read = usage.cached_tokens
        written = usage.cache_write_tokens
        return (
            (usage.input_tokens - read - written) * self.input
            + read * (self.input if self.cached is None else self.cached)
            + written * (self.input if self.cache_write is None else self.cache_write)
            + usage.output_tokens * self.output
        ) / 1e6


@attrs.frozen
class ListPrice(Pricing):
    """A model's published price, looked up offline in genai-prices when a cost is first read."""

    provider: str | None
    model: str

    def cost(self, usage: Usage) -> float | None:
        """What `usage` costs, in dollars; `None` if the model is not listed."""
        rates = _base_rates(self, half_hour=int(time.time() // 1800))
        if rates is None:
            return None
        if not is_below_price_tiers(usage):
            return _look_up(self, usage)
        return rates.per_token.cost(usage) + rates.per_request * usage.requests


@attrs.frozen
class _Rates:
    per_token: Price
    per_request: float


def with_extras(
    usage: Usage, price: Price | ListPrice, *, hour_writes: int = 0, searches: int = 0, **media: int
) -> Usage:
    """`usage`, whose cost is `price`, with what its counts do not show added to that cost.

    Args:
        hour_writes: How many of its `cache_write_tokens` are kept for an hour.
        searches: How many web searches the provider ran. A `Price` has no rate for them.
        **media: How many of its tokens are sound, pictures or video, by genai-prices' names for those.
    """
    hour_writes = min(hour_writes, usage.cache_write_tokens)
    media = {name: tokens for name, tokens in media.items() if tokens}
    if not (hour_writes or searches or media) or usage.cost is None:
        return usage
    if isinstance(price, ListPrice):
        try:
            basic = _look_up(price, usage, web_searches=searches, **media)
        except ValueError:  # The server's counts contradict each other. That must not lose the reply.
            media = {}
            basic = _look_up(price, usage, web_searches=searches)
        cost = _look_up(price, usage, cache_write_1h_tokens=hour_writes, web_searches=searches, **media)
        premium = cost - basic
    else:
        write_rate = price.input if price.cache_write is None else price.cache_write
        premium = hour_writes * max(2 * price.input - write_rate, 0) / 1e6
        cost = usage.cost + premium
    return attrs.evolve(usage, cost=cost, cache_savings=(usage.cache_savings or 0.0) - premium)


def _look_up(price: ListPrice, usage: Usage, **extras: int) -> float:
    import genai_prices

    counts = genai_prices.Usage(
        # A server that counts the cache outside the input would make the library raise.
        input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        **extras,
    )
    try:
        found = genai_prices.calc_price(counts, price.model, provider_id=price.provider)
    except LookupError:
        if not _BEDROCK_ID.search(price.model):
            raise
        found = genai_prices.calc_price(counts, price.model, provider_id="aws")
    return float(found.total_price)


@lru_cache(maxsize=256)
def _base_rates(price: ListPrice, half_hour: int) -> _Rates | None:
    """The rates for a request that is too short to reach a long-context tier.

    A look-up costs half as much CPU as a whole model call, so the result is cached. `half_hour` makes it
    expire, because some prices follow the time of day.
    """
    try:
        fee = _look_up(price, Usage())
    except LookupError:
        return None

    def per_million(thousand_tokens: Usage) -> float:
        return round((_look_up(price, thousand_tokens) - fee) * 1000, 12)

    per_token = Price(
        input=per_million(Usage(input_tokens=1000)),
        output=per_million(Usage(output_tokens=1000)),
        cached=per_million(Usage(cached_tokens=1000)),
        cache_write=per_million(Usage(cache_write_tokens=1000)),
    )
    return _Rates(per_token, fee)
