"""What a pause or a failure has cut short, besides the tool loop that `resume` can go on with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs


def _as_triggers(triggers: Any) -> tuple[str | int, ...]:
    if not isinstance(triggers, list | tuple) or not all(isinstance(each, str | int) for each in triggers):
        raise TypeError(f"its triggers cannot be {triggers!r:.40}")
    return tuple(dict.fromkeys(triggers))


@attrs.frozen
class Unfinished:
    """Two of these add up with `+`.

    Attributes:
        flow: The name of an action of the user's, or of a flow, which may have had more to do.
        triggers: Those of the `around` listeners that had yet to see the answer.
    """

    flow: str | None = attrs.field(default=None, validator=attrs.validators.instance_of((str, type(None))))
    triggers: tuple[str | int, ...] = attrs.field(default=(), converter=_as_triggers)

    def __add__(self, other: Unfinished) -> Unfinished:
        return Unfinished(other.flow or self.flow, self.triggers + other.triggers)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set."""
        fields = {"flow": self.flow, "triggers": list(self.triggers)}
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Unfinished:
        """The inverse of `to_dict`. Other fields are ignored."""
        return cls(saved.get("flow"), saved.get("triggers", ()))


NOTHING_UNFINISHED = Unfinished()
