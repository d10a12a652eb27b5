"""`EmbeddingModel`, which turns texts into vectors within the running agent's budget."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from espy._engine.attempts import metered
from espy._values.prices import ListPrice, Price
from espy._values.tokens import estimate_tokens
from espy._values.usage import Usage
from espy.errors import ProviderError
from espy.providers.catalog import check_retries, parse_spec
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
        api_key: str | None = None,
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
        self._endpoint = Endpoint(provider, base_url, api_key, client, timeout)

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
        for batch, bound in _batches(texts, self._endpoint.provider.quirks.most_embedding_texts):
            estimate = sum(map(estimate_tokens, batch))
            send = partial(self._send, batch)
            request = [self.dimensions, batch]
            server = self._endpoint.server
            vectors += await metered(
                self, send, tokens=bound, estimate=estimate, request=request, server=server
            )
        return vectors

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


def _batches(texts: list[str], most_texts: int) -> Iterator[tuple[list[str], int]]:
    """Split the texts into batches that each fit one request. Each comes with the most tokens it can have."""
    batch: list[str] = []
    total = 0
    for text in texts:
        # A text has at most one token for each byte, plus a start token and an end token.
        bound = len(text.encode(errors="replace")) + 2
        if batch and (len(batch) == most_texts or total + bound > _BATCH_TOKENS):
            yield batch, total
            batch = []
            total = 0
        batch.append(text)
        total += bound
    if batch:
        yield batch, total
