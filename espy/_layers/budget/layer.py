"""The budget's layer: it sizes a request, reserves that much, limits the output, and counts the usage."""

from __future__ import annotations

from contextlib import aclosing

import attrs

from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall
from espy._layers.budget.attempt import Attempt, usage_of
from espy._layers.budget.ledger import Ledger, RequestSize
from espy._layers.budget.limits import ledgers_of
from espy._layers.output_limit import (
    ASK_FOR_LONGEST,
    DEFAULT_MAX_TOKENS,
    IMPOSED_LIMIT,
    ImposedLimit,
    given_limit,
    longest_reply,
)
from espy._values.tokens import size_of

# A call that is cancelled loses its whole reservation, and other calls wait for it. So a call reserves
# the model's longest reply at once only if each budget has room for this many such calls.
_ROOMY = 20


async def within_budgets(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    ledgers = ledgers_of(call)
    counts_tokens = any(each.budget.tokens is not None or each.budget.usd is not None for each in ledgers)
    size = RequestSize(request.model.name, getattr(request.model, "price", None))
    if counts_tokens:
        size = _measured(size, request, ledgers)
    attempt = Attempt(call, size, request.meters)
    await attempt.reserve(call.drain)
    has_text = False
    try:
        sent = _limited(request, attempt.output) if counts_tokens else request
        if ledgers:
            sent = attrs.evolve(sent, held=sent.held + attempt.reservations)
        async with aclosing(send(sent)) as items:
            async for item in items:
                if isinstance(item, Response):
                    response = item
                else:
                    has_text = has_text or bool(item)
                    yield item
    except BaseException as error:
        attempt.settle(getattr(error, "usage", None) if has_text else usage_of(error))
        raise
    attempt.settle(response.message.usage)
    if counts_tokens and response.message.finish_reason == "length":
        limit = ImposedLimit(attempt.output, attempt.lowered_by, _can_be_raised(request, attempt, ledgers))
        response = Response(response.message, response.request.extended(IMPOSED_LIMIT, limit))
    yield response


def _measured(size: RequestSize, request: RoutedRequest, ledgers: list[Ledger]) -> RequestSize:
    """`size`, with the request's input and the output to reserve.

    If the user set no limit, that is the model's longest reply, as without a budget, where there is room
    to spare or less was not enough.
    """
    tokens = size_of(request)
    size = attrs.evolve(size, bound=tokens.bound, estimate=tokens.estimate)
    given = given_limit(request, request.model)
    if given:
        return attrs.evolve(size, output=given)
    longest = longest_reply(request.model)
    if longest is not None:
        whole = attrs.evolve(size, output=longest)
        if ASK_FOR_LONGEST in request.extensions or longest <= DEFAULT_MAX_TOKENS:
            return whole
        if all(ledger.has_room_for(whole, _ROOMY) for ledger in ledgers):
            return whole
    return attrs.evolve(size, output=DEFAULT_MAX_TOKENS)


def _limited(request: RoutedRequest, output: int) -> RoutedRequest:
    """The request, asking for no more output than has been reserved."""
    if output == longest_reply(request.model) and given_limit(request, request.model) is None:
        return request  # It is the model's own limit, so the request is as it would be with no budget.
    return attrs.evolve(request, params={**request.params, "max_tokens": output})


def _can_be_raised(request: RoutedRequest, attempt: Attempt, ledgers: list[Ledger]) -> bool:
    longest = longest_reply(request.model) or 0
    if attempt.lowered_by is not None or attempt.output >= longest or given_limit(request, request.model):
        return False
    longer = attrs.evolve(attempt.size, output=min(longest, 2 * DEFAULT_MAX_TOKENS))
    return all(ledger.has_room_for(longer, 1, after_waiting=True) for ledger in ledgers)
