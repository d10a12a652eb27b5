"""`EmbeddingModel`, which turns texts into vectors within the running agent's budget."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from espy._concurrency.interrupts import protected
from espy._engine.events import Embedded
from espy._engine.listeners import emit, listeners_for, reporting
from espy._engine.run import Meter, Run, current, current_context
from espy._engine.wrappers import OtherStep, StepResult, other_step
from espy._layers.budget.attempt import UNSENT, Attempt, usage_of
from espy._layers.budget.ledger import RequestSize
from espy._layers.retry import Retries
from espy._values.prices import ListPrice, Price
from espy._values.tokens import estimate_tokens
from espy._values.usage import REFUSED, Tally, Usage
from espy.errors import ProviderError
from espy.providers import identity
from espy.providers.catalog import check_retries, parse_spec
from espy.providers.credentials import ApiKey
from espy.providers.endpoint import Endpoint

__all__ = ["EmbeddingModel"]

_BATCH_TOKENS = 300_000


class EmbeddingModel:
    """A provider's embedding model, such as `EmbeddingModel("openai:text-embedding-3-small")`.

    Inside an action, its calls count toward that agent's usage and budget.

    Args:
        spec: `"PROVIDER:NAME"`, for a provider that has embeddings, such as `openai`, `gemini` or `local`.
        dimensions: The length of each vector, for a model that can shorten them.

    The other arguments are as for `CompletionModel`.
    """

    def __init__(
        self,
        spec: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        client: Any = None,
        timeout: float | None = None,
        max_retries: int = 2,
        price: Price | None = None,
        dimensions: int | None = None,
    ) -> None:
        provider, model = parse_spec(spec)
        if not provider.has_embeddings:
            raise ValueError(
                f'{provider.name} has no embedding models. Use "openai:text-embedding-3-small" or "local".'
            )
        if dimensions is not None and (not isinstance(dimensions, int) or dimensions < 1):
            raise ValueError(f"dimensions must be a whole number above 0, not {dimensions!r}.")
        if dimensions and provider.run_by_espy:
            raise ValueError("A local model's vectors have a fixed length. Leave dimensions out.")
        model = model or provider.default_embedding_model
        self.name = f"{provider.name}:{model}"
        self.dimensions = dimensions
        self.max_retries = check_retries(max_retries)
        self.price: Price | ListPrice = provider.price(model, price)
        self._model = model
        # If the server has refused a batch: its bytes, and how many texts it then took at once.
        self._refused_bytes = math.inf
        self._most_texts = 0
        self._endpoint = Endpoint(provider, base_url, api_key, client, timeout, headers)

    async def embed(self, texts: Iterable[str]) -> list[list[float]]:
        """One vector for each text, in order. Many texts go in as few requests as the API allows.

        Raises:
            ValueError: A text is empty. Nothing has been sent.
            ContextOverflowError: A text is longer than the model takes.
        """
        if isinstance(texts, str | bytes):
            raise TypeError("embed takes a list of texts. For one text, write embed([text]).")
        texts = list(texts)
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise TypeError(f"texts[{index}] is {type(text).__name__}, not text.")
            if not text:
                raise ValueError(f"texts[{index}] is empty, and an empty text has no embedding.")
        vectors: list[list[float]] = []
        for batch in _batches(texts, self._endpoint.provider.quirks.most_embedding_texts):
            step = OtherStep("embedding", [self.name, [self.dimensions, batch]], self._endpoint.destination())
            result = await other_step(step, partial(self._embed_and_announce, batch))
            vectors += result.value
        return vectors

    async def _embed_and_announce(self, texts: list[str]) -> StepResult:
        began = time.perf_counter()
        try:
            result = await self._embed_batch(texts)
        except BaseException as error:
            with reporting(error):
                await self._announce(len(texts), began, getattr(error, "usage", None) or Usage(), error)
            raise
        await self._announce(len(texts), began, result.spent.usage, None)
        return result

    async def _announce(self, texts: int, began: float, usage: Usage, error: BaseException | None) -> None:
        """Fire `Embedded`. Outside an action there is no agent, and so no listener."""
        around = current()
        listeners = listeners_for(around, Embedded) if around else []
        if around is None or not listeners:
            return
        run = Run(around.agent, around)
        event = Embedded(
            **run.ids(),
            model=self.name,
            texts=texts,
            duration=time.perf_counter() - began,
            usage=usage,
            error=error,
            provider=identity.provider_name(self._endpoint),
            server=self._endpoint.origin or None,
        )
        await emit(run, listeners, event)

    async def _embed_batch(self, texts: list[str]) -> StepResult:
        """Embed one batch, in several requests if the server takes fewer texts. A journal sees one step."""
        vectors: list[list[float]] = []
        total = Tally()
        # Its limit may be on the size, so one caller's long texts must not split another's short ones.
        batch_bytes = sum(map(_most_tokens, texts))
        first_size = self._most_texts if batch_bytes >= self._refused_bytes else len(texts)
        size = first_size
        while len(vectors) < len(texts):
            part = texts[len(vectors) : len(vectors) + size]
            try:
                result = await self._send_with_retries(part)
            except ProviderError as error:
                from espy.providers.embeddings import smaller_batch

                smaller = smaller_batch(error, len(part), is_first_refusal=size == first_size)
                if smaller is None:
                    raise
                size = smaller
                total += Tally(REFUSED)
            else:
                vectors += result.value
                total += result.spent
        if size < first_size:  # Only now is it known that the cause was not one text that is too long.
            self._refused_bytes = batch_bytes
            self._most_texts = size
        return StepResult(vectors, total)

    @protected
    async def _send_with_retries(self, texts: list[str]) -> StepResult:
        """Retry and pay as a model call does, out of the budgets of the action that this is made in."""
        bound = sum(map(_most_tokens, texts))
        size = RequestSize(self.name, self.price, bound, sum(map(estimate_tokens, texts)))
        retries = Retries([self])
        meter = Meter()
        while True:
            await retries.wait_out_pause()
            attempt = Attempt(current(), size, (*current_context().meters, meter))
            await attempt.reserve()
            if retries.must_wait():  # A 429 came while it waited for a budget.
                attempt.settle(UNSENT)
                continue
            try:
                vectors, usage = await self._send(texts)
            except BaseException as error:
                attempt.settle(usage_of(error))
                if not (isinstance(error, ProviderError) and await retries.recover(error)):
                    raise
            else:
                attempt.settle(usage)
                return StepResult(vectors, meter.tally())

    async def _send(self, texts: list[str]) -> tuple[list[list[float]], Usage | None]:
        """Make one attempt. The usage is `None` if the server counted no tokens."""
        if self._endpoint.provider.run_by_espy:
            vectors, tokens = await self._embed_locally(texts)
        else:
            from espy.providers.embeddings import embed

            vectors, tokens = await embed(self._endpoint, self._model, texts, self.dimensions)
        usage = Usage(requests=1, input_tokens=tokens, cost=self.price) if tokens else None
        return vectors, usage

    async def _embed_locally(self, texts: list[str]) -> tuple[list[list[float]], int]:
        from espy.providers import local

        try:
            return await local.embed(self._model, texts)
        except ProviderError as error:
            error.model = self.name
            raise

    async def aclose(self) -> None:
        """Close its idle connections now. This is optional, and the model stays usable."""
        await self._endpoint.aclose()

    def __repr__(self) -> str:
        if self.dimensions:
            return f"EmbeddingModel({self.name!r}, dimensions={self.dimensions})"
        return f"EmbeddingModel({self.name!r})"


def _most_tokens(text: str) -> int:
    """A text has at most one token for each byte, plus a start token and an end token."""
    return len(text.encode(errors="replace")) + 2


def _batches(texts: list[str], most_texts: int) -> Iterator[list[str]]:
    """Split the texts into batches that each fit one request of the provider's."""
    batch: list[str] = []
    total = 0
    for text in texts:
        bound = _most_tokens(text)
        if batch and (len(batch) == most_texts or total + bound > _BATCH_TOKENS):
            yield batch
            batch = []
            total = 0
        batch.append(text)
        total += bound
    if batch:
        yield batch
