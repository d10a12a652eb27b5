"""The layers of every model call, from the outside in. A policy that must act at two points has two."""

from __future__ import annotations

from espy._engine.chain import Layer, ResponseStream, RoutedRequest, Send, chain
from espy._engine.model_call import ModelCall
from espy._layers import citations, deltas, finish, overflow, prefix, retry, seed
from espy._layers.budget.layer import within_budgets


def through_wrappers(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """The layers of the wrappers that are attached here: the journal's, and inside it the cache's."""
    return chain(call, [wrapper.model_call for wrapper in call.wrappers], send)(request)


LAYERS: tuple[Layer, ...] = (
    citations.keep_citations,  # Outside the journal and the cache, which keep a reply as the model gave it.
    overflow.shorten_and_resend,  # A journal sees both requests, so a replay shortens at the same point.
    deltas.fire_events,
    through_wrappers,
    finish.finish_reply,
    retry.with_retries,
    # From here on, each layer sees one request to one model.
    prefix.register,  # A call that queues for a budget must already count as sharing its prefix.
    overflow.use_short_results,
    deltas.ask_for_deltas,
    within_budgets,
    seed.seed_for_fork,
    prefix.wait_and_mark,  # This follows the budget, so that a leader never queues behind its followers.
    retry.stop_if_paused,  # A 429 may have come during those two waits.
)
