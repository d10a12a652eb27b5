"""Ordering a search's candidates by the user's own scores."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, SupportsFloat, TypeAlias

from anyio.to_thread import run_sync

from espy.rag.chunking import in_context
from espy.rag.passage import Passage

CANDIDATES = 50

Reranker: TypeAlias = Callable[[str, list[str]], Iterable[SupportsFloat] | Awaitable[Iterable[SupportsFloat]]]


async def reranked(reranker: Reranker, query: str, passages: list[Passage]) -> list[Passage]:
    """The passages by falling score. Those with equal scores keep their order."""
    texts = [in_context(passage.text, passage.heading) for passage in passages]

    def call() -> Any:
        answer = reranker(query, texts)
        return list(answer) if inspect.isgenerator(answer) else answer  # A generator works as it is read.

    # A sync reranker usually runs a model, which must not hold up the event loop.
    answer = call() if inspect.iscoroutinefunction(reranker) else await run_sync(call, abandon_on_cancel=True)
    if inspect.isawaitable(answer):
        answer = await answer
    try:
        scores = [float(score) for score in answer]
    except (TypeError, ValueError):
        scores = []
    if len(scores) != len(passages) or any(map(math.isnan, scores)):
        raise ValueError(
            f"The reranker must give one number for each text. "
            f"For {len(passages)} texts it gave {answer!r:.80}."
        )
    return [passages[place] for place in sorted(range(len(scores)), key=lambda place: -scores[place])]
