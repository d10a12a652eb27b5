"""An answer as text, and as the value that its text spells."""

from __future__ import annotations

import json
import re
import unicodedata
from typing import Any

_FENCED = re.compile(r"\s*```\w*\s(.*)```\s*", re.DOTALL)


def as_text(value: Any, *, sort_keys: bool = False) -> str:
    """Text as it is, and any other JSON value as JSON. A whole number has no `.0`."""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=str)


def plain_text(value: Any) -> str:
    """Its text in lower case, with single spaces and no closing full stop."""
    text = " ".join(unicodedata.normalize("NFC", as_text(value, sort_keys=True).casefold()).split())
    return text.removesuffix(".").removesuffix("\u3002").rstrip()


def parsed(value: Any) -> Any:
    """The object or list that a text spells in JSON, perhaps in a code block. Otherwise `value` itself."""
    if not isinstance(value, str):
        return value
    fenced = _FENCED.fullmatch(value)
    text = (fenced[1] if fenced else value).strip()
    try:
        return json.loads(text) if text.startswith(("{", "[")) else value
    except (ValueError, RecursionError):
        return value


def are_same(answer: Any, target: Any) -> bool:
    """Whether they are equal but for case, spaces, closing full stops and the order of an object's fields."""
    if plain_text(answer) == plain_text(target):
        return True
    answer = parsed(answer)
    target = parsed(target)
    if isinstance(answer, dict) and isinstance(target, dict):
        return answer.keys() == target.keys() and all(are_same(answer[name], target[name]) for name in target)
    if isinstance(answer, list) and isinstance(target, list):
        return len(answer) == len(target) and all(map(are_same, answer, target))
    # A number in JSON has no spelling, so 2.5 is the same as a cell that says "2.50".
    if not any(type(value) in (int, float) for value in (answer, target)):
        return False
    try:
        number = float(plain_text(target))
        return float(plain_text(answer)) == number and abs(number) < 2**53  # Above that, floats have gaps.
    except ValueError:
        return False
