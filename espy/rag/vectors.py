"""Vectors: as they are stored, and in memory for exact search. It needs NumPy."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

from espy.errors import needs_extra
from espy.rag.scope import Scope

with needs_extra("rag", "An Index with an embedder"):
    import numpy as np
    from numpy.typing import NDArray

_BLOCK = 4096
# What it costs to copy a row, and to call NumPy once more, as so many rows compared in place.
_COST_OF_A_COPY = 4
_COST_OF_A_CALL = 16
_FLOAT = np.dtype("<f4")


def packed(vectors: Sequence[Sequence[float]], count: int) -> list[bytes]:
    """An embedder's answer for `count` texts, each vector scaled to length 1."""
    try:
        rows = np.array(vectors, dtype=float)
    except (TypeError, ValueError):
        rows = np.empty(0)
    if rows.ndim != 2 or len(rows) != count or not rows.size or not np.isfinite(rows).all():
        raise ValueError(
            f"The embedder must give one vector of finite numbers for each text, all of one length. For "
            f"{count} texts it gave {vectors!r:.80}."
        )
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return [row.tobytes() for row in (rows / np.where(lengths, lengths, 1)).astype(_FLOAT)]


class Scores(NamedTuple):
    """Chunks' ids, in rising order, and a number for each."""

    ids: NDArray[np.int64]
    values: NDArray[Any]


class _Block(NamedTuple):
    ids: NDArray[np.int64]
    rows: NDArray[Any]


class Matrix:
    """A file's vectors, in blocks by chunk id, so that a change rereads a block and never copies the rest."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._ids = np.empty(0, np.int64)
        self._version: object = None

    def __len__(self) -> int:
        return len(self._ids)

    def compare(self, db: sqlite3.Connection, version: object, vector: bytes, scope: Scope | None) -> Scores:
        """How like `vector` each chunk in the scope is. `version` differs whenever the file has changed."""
        if version != self._version:
            self._refresh(db, len(vector))
            self._version = version
        query = np.frombuffer(vector, _FLOAT)
        ids = [self._ids[:0]]
        values = [query[:0]]
        for block in self._blocks.values():
            if scope is None:
                ids.append(block.ids)
                values.append(block.rows @ query)
                continue
            if block.ids[-1] < scope.first or block.ids[0] > scope.last:
                continue
            # The mask has a zero at each end, and "clip" gives that to the ids outside it.
            wanted = np.frombuffer(scope.mask, np.bool_).take(block.ids - (scope.first - 1), mode="clip")
            ids.append(block.ids[wanted])
            values += _products(block.rows, wanted, query)
        return Scores(np.concatenate(ids), np.concatenate(values))

    def _refresh(self, db: sqlite3.Connection, size: int) -> None:
        # Ids are never used twice, so a block with the same count and last id has the same rows.
        present = db.execute(f"SELECT id / {_BLOCK}, count(*), max(id) FROM chunks GROUP BY 1 ORDER BY 1")
        marks = {number: (count, last) for number, count, last in present}
        kept = {n: b for n, b in self._blocks.items() if marks.get(n) == (len(b.ids), b.ids[-1])}
        self._blocks = kept  # Stale blocks are freed before their successors are read.
        self._blocks = {number: kept.get(number) or _read(db, number, size) for number in marks}
        self._ids = np.concatenate([self._ids[:0], *(block.ids for block in self._blocks.values())])


def _products(rows: NDArray[Any], wanted: NDArray[np.bool_], query: NDArray[Any]) -> list[NDArray[Any]]:
    """Compare the wanted rows with the query, in whichever way is cheapest."""
    runs = np.flatnonzero(np.diff(np.pad(wanted, 1))).reshape(-1, 2)
    count = int(np.count_nonzero(wanted))
    in_runs = count + len(runs) * _COST_OF_A_CALL
    copied = count * _COST_OF_A_COPY
    if in_runs <= min(copied, len(rows)):
        return [rows[start:end] @ query for start, end in runs.tolist()]
    return [rows[wanted] @ query if copied < len(rows) else (rows @ query)[wanted]]


def _read(db: sqlite3.Connection, number: int, size: int) -> _Block:
    found = db.execute(
        "SELECT id, vector FROM vectors WHERE id >= ? AND id < ? ORDER BY id",
        (number * _BLOCK, (number + 1) * _BLOCK),
    ).fetchall()
    if not found or any(not isinstance(vector, bytes) or len(vector) != size for _, vector in found):
        raise sqlite3.DatabaseError("a vector is missing or has the wrong length")
    ids, vectors = zip(*found, strict=True)
    return _Block(np.array(ids, np.int64), np.frombuffer(b"".join(vectors), _FLOAT).reshape(len(ids), -1))
