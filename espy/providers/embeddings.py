"""Gets embeddings from OpenAI's API, or from a server that imitates it."""

from __future__ import annotations

import base64
import math
import struct
from typing import Any

from espy._values.usage import REFUSED
from espy.providers.endpoint import Endpoint
from espy.providers.exchange import Exchange
from espy.providers.failures import garbled, reported
from espy.providers.wires.wire import count, dump


async def embed(
    endpoint: Endpoint, model: str, texts: list[str], dimensions: int | None
) -> tuple[list[list[float]], int]:
    """Make one attempt. Return the vectors, and the number of tokens that the server counted."""
    fields: dict[str, Any] = {"model": model, "input": texts}
    if dimensions:
        fields["dimensions"] = dimensions
    if endpoint.provider.quirks.base64_embeddings:
        fields["encoding_format"] = "base64"
    exchange = Exchange(endpoint, f"{endpoint.provider.name}:{model}")
    try:
        await exchange.reserve()
        await exchange.send("/embeddings", dump(fields))
        return _decode(await exchange.json(), len(texts))
    except Exception as error:
        failure = exchange.explain(error)
    finally:
        await exchange.close()
    raise failure


def _decode(body: Any, wanted: int) -> tuple[list[list[float]], int]:
    if body.get("error"):
        error = reported(body)
        error.usage = REFUSED
        raise error
    rows = sorted(body["data"], key=lambda row: row.get("index") or 0)
    vectors = [_vector(row["embedding"]) for row in rows]
    if len(vectors) != wanted:
        raise garbled(f"{len(vectors)} vectors came for {wanted} texts")
    for vector in vectors:
        if not vector or len(vector) != len(vectors[0]) or not math.isfinite(sum(vector)):
            raise garbled("its vectors are empty, of different lengths or not finite")
    tokens = count(body, "usage", "prompt_tokens") or count(body, "usage", "total_tokens")
    return vectors, tokens


def _vector(sent: Any) -> list[float]:
    """A vector from a list of numbers, or from the base64 of little-endian 32-bit floats."""
    if not isinstance(sent, str):
        return list(map(float, sent))
    packed = base64.b64decode(sent)
    return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))
