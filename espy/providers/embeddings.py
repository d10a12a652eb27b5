"""OpenAI's embeddings API, and the servers that imitate it."""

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
    """The vectors and the tokens counted, from one attempt."""
    fields: dict[str, Any] = {"model": model, "input": texts}
    if dimensions:
        fields["dimensions"] = dimensions
    if endpoint.provider.name == "openai":  # A quarter of the bytes, but not every imitation has it.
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
    vectors = [
        _vector(row["embedding"]) for row in sorted(body["data"], key=lambda row: row.get("index") or 0)
    ]
    if len(vectors) != wanted:
        raise garbled(f"{len(vectors)} vectors came for {wanted} texts")
    if not all(
        vector and len(vector) == len(vectors[0]) and math.isfinite(sum(vector)) for vector in vectors
    ):
        raise garbled("its vectors are empty, uneven or not finite")
    return vectors, count(body, "usage", "prompt_tokens") or count(body, "usage", "total_tokens")


def _vector(sent: Any) -> list[float]:
    if not isinstance(sent, str):
        return list(map(float, sent))
    packed = base64.b64decode(sent)
    return list(struct.unpack_from(f"<{len(packed) // 4}f", packed))
