"""Finding the operations that fit a question, by each one's path, name and prose."""

from __future__ import annotations

import re
from collections.abc import Sequence

from espy.toolkits.openapi.operations import PLACEHOLDER, Operation
from espy.toolkits.ranking import Entry, Ranking

_ENQUIRY = re.compile(r"(?i)\s*(what|which|who|when|where|is|are|how (many|much))\b")


class OperationRanking:
    """An index of operations."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        self._ranking = Ranking([_entry_of(operation) for operation in operations])

    def best(self, question: str, count: int) -> list[Operation]:
        """Up to `count` operations that share a word with `question`, the best first."""
        wants_to_read = bool(_ENQUIRY.match(question))
        scores = self._ranking.scores(question)
        for at in scores:
            operation = self._operations[at]
            scores[at] *= 0.8 if operation.deprecated else 1
            scores[at] *= 0.6 if wants_to_read and operation.method != "GET" else 1
        return [self._operations[at] for at in sorted(scores, key=lambda at: (-scores[at], at))[:count]]


def _entry_of(operation: Operation) -> Entry:
    choices = [value for each in operation.parameters for value in each.schema.get("enum", ())[:20]]
    details = [operation.method, *operation.tags, *(each.name for each in operation.parameters), *choices]
    return Entry(
        name=PLACEHOLDER.sub(" ", operation.path),
        alias=operation.name,
        summary=operation.summary,
        description=operation.description,
        details=" ".join(map(str, details)),
    )
