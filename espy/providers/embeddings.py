"""Gets embeddings from Gemini's API, Ollama's, OpenAI's, or a server that imitates OpenAI's."""

from __future__ import annotations

import base64
import math
import re
import struct
from typing import Any

import attrs

from espy._values.usage import REFUSED
from espy.errors import ContextOverflowError, ProviderError
from espy.providers.endpoint import Endpoint
from espy.providers.exchange import Exchange
from espy.providers.failures import SHORTEN_THE_CONVERSATION, garbled, reported
from espy.providers.wires.gemini import resource
from espy.providers.wires.quirks import Quirks
from espy.providers.wires.wire import count, dump

_SPLIT_THE_TEXT = "Split the text into shorter ones, as an Index does with a lower chunk_size."
_TOO_MANY = re.compile(
    r"batch|too many (inputs|texts|items)|number of (inputs|texts)|(tokens|inputs|texts).per.request"
    r"|(at most|more than|up to|maximum of) \d+ (inputs|texts|items|elements|entries)"
    r"|array (length|too long)",
    re.IGNORECASE,
)


async def embed(
    endpoint: Endpoint, model: str, texts: list[str], dimensions: int | None
) -> tuple[list[list[float]], int]:
    """Make one attempt. Return the vectors, and the number of tokens that the server counted."""
    quirks = endpoint.provider.quirks
    wires: dict[str, _Wire] = {"gemini": _Gemini(), "ollama": _Ollama(), "openai": _OpenAI(quirks)}
    wire = wires[quirks.embedding_wire]
    exchange = Exchange(endpoint, f"{endpoint.provider.name}:{model}")
    try:
        await exchange.reserve()
        await exchange.send(wire.path(model), dump(wire.fields(model, texts, dimensions)))
        return _decode(wire, await exchange.json(), len(texts))
    except Exception as error:
        failure = exchange.explain(error)
    finally:
        await exchange.close()
    if isinstance(failure, ContextOverflowError):
        failure.args = (str(failure).replace(SHORTEN_THE_CONVERSATION, _SPLIT_THE_TEXT),)
    raise failure


def smaller_batch(error: ProviderError, size: int, *, is_first_refusal: bool) -> int | None:
    """How many texts to send at once after `error` for `size` of them, or `None` if fewer would not help."""
    complaint = str(error).partition(f"HTTP {error.status}:")[2]
    is_too_many = error.status == 413 or (error.status in (400, 422) and _TOO_MANY.search(complaint))
    if size == 1 or not is_too_many:
        return None
    # The server's limit is usually the largest number in its words that is below the size.
    numbers = map(int, re.findall(r"(?<![\w.,-])\d{1,4}(?![\w-]|[.,]\d)", complaint))
    stated = max((number for number in numbers if 1 < number < size), default=0)
    return stated if stated and is_first_refusal else size // 2


@attrs.frozen
class _OpenAI:
    quirks: Quirks

    def path(self, model: str) -> str:
        return "/embeddings"

    def fields(self, model: str, texts: list[str], dimensions: int | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": model, "input": texts}
        if dimensions:
            fields[self.quirks.dimensions_field] = dimensions
        if self.quirks.base64_embeddings:
            fields["encoding_format"] = "base64"
        return fields

    def vectors(self, body: Any) -> list[Any]:
        return [row["embedding"] for row in sorted(body["data"], key=lambda row: row.get("index") or 0)]

    def tokens(self, body: Any) -> int:
        return count(body, "usage", "prompt_tokens") or count(body, "usage", "total_tokens")


class _Gemini:
    def path(self, model: str) -> str:
        return f"/{resource(model)}:batchEmbedContents"

    def fields(self, model: str, texts: list[str], dimensions: int | None) -> dict[str, Any]:
        shared: dict[str, Any] = {"model": resource(model)}
        if dimensions:
            shared["outputDimensionality"] = dimensions
        return {"requests": [{**shared, "content": {"parts": [{"text": text}]}} for text in texts]}

    def vectors(self, body: Any) -> list[Any]:
        return [row["values"] for row in body["embeddings"]]

    def tokens(self, body: Any) -> int:
        return count(body, "usageMetadata", "promptTokenCount")


class _Ollama:
    def path(self, model: str) -> str:
        return "/api/embed"

    def fields(self, model: str, texts: list[str], dimensions: int | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": model, "input": texts, "truncate": False}
        if dimensions:
            fields["dimensions"] = dimensions
        return fields

    def vectors(self, body: Any) -> list[Any]:
        return list(body["embeddings"])

    def tokens(self, body: Any) -> int:
        return count(body, "prompt_eval_count")


_Wire = _OpenAI | _Gemini | _Ollama


def _decode(wire: _Wire, body: Any, wanted: int) -> tuple[list[list[float]], int]:
    if body.get("error"):
        error = reported(body)
        error.usage = REFUSED
        raise error
    vectors = list(map(_vector, wire.vectors(body)))
    if len(vectors) != wanted:
        raise garbled(f"{len(vectors)} vectors came for {wanted} texts")
    for vector in vectors:
        if not vector or len(vector) != len(vectors[0]) or not math.isfinite(sum(vector)):
            raise garbled("its vectors are empty, of different lengths or not finite")
    return vectors, wire.tokens(body)


def _vector(sent: Any) -> list[float]:
    """A vector from a list of numbers, or from the base64 of little-endian 32-bit floats."""
    if not isinstance(sent, str):
        return list(map(float, sent))
    packed = base64.b64decode(sent)
    return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))
