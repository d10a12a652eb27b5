"""JSON as the server reads it, within limits, and as it writes it."""

from __future__ import annotations

import json
import math
from typing import Any, TypeAlias

from starlette.responses import Response

from espy.serve._refusals import Refusal

Json: TypeAlias = dict[str, Any]
MAX_ITEMS = 10_000  # In any one list or object, such as the messages.
MAX_VALUES = 500_000
MAX_DEPTH = 64


def json_response(data: Json) -> Response:
    """Starlette's own JSON response fails on a lone surrogate. This one is all ASCII."""
    return Response(json.dumps(data, separators=(",", ":")), media_type="application/json")


def parse_body(raw: bytes) -> dict[str, Any]:
    try:
        body = load_json(raw)
    except ValueError as error:
        raise Refusal(400, f"The body is not acceptable JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return body


def load_json(source: bytes | str) -> Any:
    """JSON within the limits, or a `ValueError`. Unlike faster parsers, `json` keeps a lone surrogate."""
    try:
        value = json.loads(source, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    level = [value] if type(value) in (dict, list) else []
    count = 0
    for _ in range(MAX_DEPTH):
        if not level:
            break
        sizes = list(map(len, level))
        count += sum(sizes)
        if max(sizes) > MAX_ITEMS or count > MAX_VALUES:
            raise ValueError(f"it has over {MAX_ITEMS} items in one list or object, or {MAX_VALUES} in all")
        members = (each.values() if type(each) is dict else each for each in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return value


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text:.30} is not a finite number")
    return number
