"""A seed of its own for each fork, so that a seeded vote's samples differ, in the same way on each run."""

from __future__ import annotations

import attrs

from espy._engine.chain import ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall


def seed_for_fork(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Add the fork's number to the request's seed, if it has a seed at all."""
    if not call.core.sample:
        return send(request)
    model_params = getattr(request.model, "params", None) or {}
    seed = request.params.get("seed", model_params.get("seed"))
    # Some servers take a negative seed to mean a random one.
    if isinstance(seed, int) and seed >= 0:
        request = attrs.evolve(request, params={**request.params, "seed": (seed + call.core.sample) % 2**31})
    return send(request)
