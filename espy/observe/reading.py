"""A trace's records, checked and put together as steps."""

from __future__ import annotations

from typing import Any

from espy import StorageError
from espy.observe.trace import KIND, VERSION
from espy.storage import read_records

Json = dict[str, Any]

_TIMES = ("time", "duration", "first_token")
_NEEDED: dict[str, dict[str, Any]] = {
    "value": {"value": object},
    "action": {"time": int, "name": str},
    "model": {"time": int, "name": str, "messages": list},
    "tool": {"time": int, "name": str},
    "edit": {},
    "end": {"time": int, "duration": int},
    "note": {"time": int, "name": str, "data": dict},
}
_OPTIONAL: dict[str, Any] = {"parent": str, "agent": str, "status": str, "usage": dict, "messages": list}
_OPTIONAL |= dict.fromkeys(_TIMES, int)


def read_trace(path: str) -> Json:
    """The trace's `steps` in the order that they began, and the `values` and `lists` that they refer to.

    A step has its start's fields, its edits', its end's (that time as `end`) and its `notes`.
    Times are in seconds.
    """
    steps: dict[str, Json] = {}
    values: Json = {}
    lists: dict[str, list[Any]] = {}
    for number, record in enumerate(read_records(path, KIND, VERSION), 1):
        kind = record.pop("type", None)
        fault = _fault(kind, record, values, lists)
        if fault is not None:
            raise StorageError(
                f"{path} is damaged: record {number} after the header {fault}. "
                "It was left unchanged; mend or move it.",
                path=path,
            )
        name = record["id"]
        record |= {key: record[key] / 1e6 for key in _TIMES if key in record}
        if "messages" in record:
            record["list"] = name + "+" * (kind == "edit")
            lists.setdefault(record["list"], record.pop("messages"))
        if kind == "value":
            values[name] = record["value"]
        elif kind == "note":
            alone = {"id": name, "kind": "note", "name": record["name"], "time": record["time"]}
            steps.setdefault(name, alone).setdefault("notes", []).append(record)
        elif kind not in ("edit", "end"):
            steps.setdefault(name, {**record, "kind": kind})
        elif name in steps:  # Its start is missing if the disk was full for a while.
            extra = {"edited": True} if kind == "edit" else {"end": record.pop("time")}
            steps[name] |= record | extra
    return {"steps": list(steps.values()), "values": values, "lists": lists}


def _fault(kind: object, record: Json, values: Json, lists: Json) -> str | None:
    if not (isinstance(kind, str) and kind in _NEEDED):
        return f"has the unknown type {kind!r:.40}"
    expected = {"id": str, **{key: _OPTIONAL[key] for key in record if key in _OPTIONAL}, **_NEEDED[kind]}
    for key, types in expected.items():
        if key not in record or not isinstance(record[key], types):
            return f"has no valid {key!r}"
    if kind == "value":
        return None
    wanted = [
        field["$ref"] for field in record.values() if isinstance(field, dict) and list(field) == ["$ref"]
    ]
    for part in record.get("messages", ()):
        match part:
            case [str(name), int(), int()] if name in lists:
                pass
            case _:
                wanted.append(part)
    lost = [each for each in wanted if not (isinstance(each, str) and each in values)]
    return f"refers to {lost[0]!r:.60}, which no earlier record holds" if lost else None
