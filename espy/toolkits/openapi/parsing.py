"""A spec's bytes as plain JSON data of bounded size and depth.

YAML is built from the events of PyYAML's C parser. Its own composer recurses in C, so deep nesting
crashes the process, and its YAML 1.1 types turn `no` into `False` and `2030-01-02` into a date.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import yaml

MAX_DEPTH = 128
MAX_EXPANSION = 50
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself"
_WORDS = {"": None, "~": None} | {
    spell(word): value
    for word, value in {"null": None, "true": True, "false": False}.items()
    for spell in (str.lower, str.title, str.upper)
}
_NUMBER = re.compile(
    r"(?a)[-+]?(?:(?P<int>0|[1-9]\d{0,99})|(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d{1,3})?)"
)


def parse(data: bytes) -> Any:
    """The JSON or YAML in `data`; else a `ValueError` that gives the reason and the line."""
    json_error = None
    try:
        return plain(json.loads(data))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (json.JSONDecodeError, UnicodeError) as error:
        json_error = error if data.lstrip()[:1] == b"{" else None
    try:
        return plain(_parse_yaml(data))
    except yaml.reader.ReaderError as error:
        raise ValueError(f"it is not UTF-8 text ({error.reason} at byte {error.position})") from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"it is not valid JSON or YAML ({json_error or f'{error.problem}{line}'})") from None


def plain(data: Any) -> Any:
    """A copy of `data` with only JSON's types, and YAML's `<<` keys merged.

    What aliases share stays shared, but counts each time towards the size that writing it out would take.
    """
    copies: dict[int, tuple[Any, int, int, Any]] = {}
    written = 0

    def copy(node: Any, depth: int) -> tuple[Any, int, int]:
        """The copy, its size when written out, and its height."""
        nonlocal written
        if isinstance(node, str):
            if len(node) < 100 or id(node) not in copies:
                written += len(node) + 1
                if len(node) >= 100:
                    copies[id(node)] = (node, 0, 0, node)
            return node, len(node) + 1, 0
        if not isinstance(node, dict | list | tuple | Mapping):
            written += 1
            legal = node is None or isinstance(node, int) or (isinstance(node, float) and math.isfinite(node))
            return node if legal else node.isoformat() if hasattr(node, "isoformat") else str(node), 1, 0
        if id(node) not in copies:
            if depth > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            is_list = isinstance(node, list | tuple)
            children = [
                copy(child, depth + 1) for child in (node.values() if isinstance(node, Mapping) else node)
            ]
            values, sizes, heights = zip(*children, strict=True) if children else ((), (), (0,))
            keys = [] if is_list else [key if isinstance(key, str) else _key(key) for key in node]
            own = len(values) + sum(map(len, keys)) + 1
            written = written + own
            size = own + sum(sizes)
            if size > 2**20 + MAX_EXPANSION * written:
                raise ValueError(f"its YAML aliases expand it more than {MAX_EXPANSION} times over")
            value = list(values) if is_list else dict(zip(keys, values, strict=True))
            copies[id(node)] = (value, size, max(heights) + 1, node)
        value, size, height, _ = copies[id(node)]
        if depth + height > MAX_DEPTH + 1:
            raise ValueError(_TOO_DEEP)
        return value, size, height

    result = copy(data, 0)[0]
    # Merging comes last, when its cost is known to be bounded. Children come before their parents here.
    for value, *_ in copies.values():
        if isinstance(value, dict) and "<<" in value:
            sources = value.pop("<<")
            for source in sources if isinstance(sources, list) else [sources]:
                for key, item in source.items() if isinstance(source, dict) else ():
                    value.setdefault(key, item)
    return result


def _key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def _parse_yaml(data: bytes) -> Any:
    anchors: dict[str, Any] = {}
    documents: list[Any] = []
    # Each open collection's items so far; a mapping's keys and values alternate.
    items = documents
    is_mapping = False
    stack: list[tuple[list[Any], bool, str | None]] = []
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(data)
    while event := loader.get_event():
        kind = type(event)
        if kind is yaml.ScalarEvent:
            value = event.value
            anchor = event.anchor
            is_key = is_mapping and not len(items) % 2
            if not is_key and (event.implicit[0] or (event.tag and not event.tag.endswith(":str"))):
                value = scalar(value)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if len(stack) > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            stack.append((items, is_mapping, event.anchor))
            items = []
            is_mapping = kind is yaml.MappingStartEvent
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            try:
                value = dict(zip(items[::2], items[1::2], strict=True)) if is_mapping else items
            except TypeError:
                line = event.start_mark.line + 1
                raise ValueError(
                    f"a key near line {line} is not text; put any {{{{value}}}} in quotes"
                ) from None
            items, is_mapping, anchor = stack.pop()
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                line = event.start_mark.line + 1
                raise ValueError(f"the alias on line {line} names no anchor that is complete before it")
            value = anchors[event.anchor]
            anchor = None
        else:
            continue
        if anchor:
            anchors[anchor] = value
        items.append(value)
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} YAML documents, not one")
    return documents[0] if documents else None


def scalar(text: str) -> Any:
    """The number, truth value or null that `text` spells, else `text`."""
    if text in _WORDS:
        return _WORDS[text]
    number = _NUMBER.fullmatch(text)
    if number:
        value = int(text) if number["int"] else float(text)
        return value if math.isfinite(value) else text
    return text
