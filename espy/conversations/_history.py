"""Conversations as rows, laid out so that a turn writes only what is new and a branch copies no message.

Each conversation appends its new messages to a log of its own. Its buffer is a list of spans, and each span
is a run of messages in some log. A message is deleted when no conversation has a span over it.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from espy import Message, Usage
from espy.conversations._autosave import Contents, count_same, dump_message, restore_message
from espy.conversations._database import Connection, new_number, pack, unpack


class Span(NamedTuple):
    log: int
    start: int
    stop: int


@attrs.frozen
class Stored:
    """A conversation as the database has it.

    Attributes:
        revision: A number that changes at every write.
        decoded: The messages that were read or written for it, by their stored bytes.
        size: The sum of those bytes, which bounds a cache of it.
    """

    revision: int
    spans: list[Span]
    contents: Contents
    decoded: dict[bytes, Message]
    size: int


def exists(sql: Connection, key: bytes) -> bool:
    return bool(sql.run("SELECT 1 FROM espy_conversations WHERE id = ?", key))


def read(sql: Connection, key: bytes, known: Stored | None) -> Stored | None:
    """The conversation, if there is one. Its messages are not read again if `known` is still up to date."""
    rows = sql.run("SELECT log, revision, state FROM espy_conversations WHERE id = ?", key)
    if not rows:
        return None
    [(log, revision, packed)] = rows
    header = unpack(packed)
    if known is not None and known.revision == revision:
        return known
    spans = _spans_of(sql, log)
    bodies = sql.run(
        """SELECT m.body FROM espy_spans s
        JOIN espy_messages m ON m.log = s.log AND m.place >= s.start AND m.place < s.stop
        WHERE s.reader = ? ORDER BY s.place, m.place""",
        log,
    )
    if len(bodies) != sum(span.stop - span.start for span in spans):
        raise ValueError("some of its messages are missing")
    seen = known.decoded if known else {}  # Decoding takes far longer than reading.
    decoded = {body: seen.get(body) or restore_message(unpack(body)) for (body,) in bodies}
    messages = [decoded[body] for (body,) in bodies]
    contents = Contents.of(messages, header)
    return Stored(revision, spans, contents, decoded, sum(map(len, decoded)))


def read_beside_writer(sql: Connection, key: bytes, known: Stored | None) -> Stored | None:
    """`read`, for one who does not hold the conversation. It starts again if a write came in between."""
    query = "SELECT revision FROM espy_conversations WHERE id = ?"
    while True:
        before = sql.run(query, key)
        try:
            stored = read(sql, key, known)
        except ValueError:
            if sql.run(query, key) == before:
                raise
        else:
            if sql.run(query, key) == before:
                return stored


def write(sql: Connection, key: bytes, contents: Contents, known: Stored | None) -> Stored:
    """Store `contents`. The messages that `known` already has are not written again."""
    rows = sql.run("SELECT log, revision FROM espy_conversations WHERE id = ?", key)
    log, revision = rows[0] if rows else (new_number(), None)
    if known is None or known.revision != revision:
        # It is new, or else a write went through although its connection broke before saying so.
        _drop_spans(sql, log)
        known = Stored(0, [], Contents([], [], Usage()), {}, 0)

    same = count_same(known.contents.messages, contents.messages)
    head, old_tail = _split(known.spans, same)
    places = dict(zip(map(id, known.contents.messages[same:]), old_tail, strict=True))
    reused = [places.pop(id(message), None) for message in contents.messages[same:]]
    _collect(sql, log, _joined(sorted(set(old_tail).difference(reused))))

    [(end,)] = sql.run("SELECT coalesce(max(place), -1) + 1 FROM espy_messages WHERE log = ?", log)
    tail = []
    added: list[tuple[int, int, bytes]] = []
    for message, span in zip(contents.messages[same:], reused, strict=True):
        if span is None:
            span = Span(log, end + len(added), end + len(added) + 1)
            body = pack(dump_message(message))
            added.append((log, span.start, body))
            known.decoded[body] = message
        tail.append(span)
    sql.run_many("INSERT INTO espy_messages VALUES (?, ?, ?)", added)

    spans = _joined([*head, *tail])
    _write_spans(sql, log, known.spans, spans)
    size = known.size + sum(len(body) for _, _, body in added)
    return Stored(_write_state(sql, key, log, contents), spans, contents, known.decoded, size)


def branch(sql: Connection, key: bytes, new_key: bytes) -> None:
    [(source, packed)] = sql.run("SELECT log, state FROM espy_conversations WHERE id = ?", key)
    log = new_number()
    _write_spans(sql, log, [], _spans_of(sql, source))
    _write_state(
        sql, new_key, log, attrs.evolve(Contents.of([], unpack(packed)), usage=Usage()).without_approvals()
    )


def delete(sql: Connection, key: bytes) -> None:
    for (log,) in sql.run("SELECT log FROM espy_conversations WHERE id = ?", key):
        _drop_spans(sql, log)
    sql.run("DELETE FROM espy_conversations WHERE id = ?", key)


def _write_state(sql: Connection, key: bytes, log: int, contents: Contents) -> int:
    """Write all but the messages, and return the new revision."""
    revision = new_number()
    pending = [call.to_dict() for call in contents.pending()]
    sql.run(
        """INSERT INTO espy_conversations VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
        SET revision = excluded.revision, state = excluded.state, pending = excluded.pending""",
        key,
        log,
        revision,
        pack({**contents.header(), "updated": round(time.time(), 3)}),
        pack(pending) if pending else None,
    )
    return revision


def _spans_of(sql: Connection, reader: int) -> list[Span]:
    rows = sql.run("SELECT log, start, stop FROM espy_spans WHERE reader = ? ORDER BY place", reader)
    return [Span(*row) for row in rows]


def _write_spans(sql: Connection, reader: int, old: list[Span], new: list[Span]) -> None:
    changed = [(reader, place, *span) for place, span in enumerate(new) if old[place : place + 1] != [span]]
    sql.run_many(
        """INSERT INTO espy_spans VALUES (?, ?, ?, ?, ?) ON CONFLICT (reader, place) DO UPDATE
        SET log = excluded.log, start = excluded.start, stop = excluded.stop""",
        changed,
    )
    if len(new) < len(old):
        sql.run("DELETE FROM espy_spans WHERE reader = ? AND place >= ?", reader, len(new))


def _drop_spans(sql: Connection, reader: int) -> None:
    spans = _spans_of(sql, reader)
    _collect(sql, reader, spans)
    _write_spans(sql, reader, spans, [])


def _collect(sql: Connection, reader: int, dropped: list[Span]) -> None:
    """Delete the messages that `reader` has dropped, apart from those that another conversation has."""
    if not dropped:
        return
    # Without this lock, two branches that drop a message at once would each leave it for the other.
    sql.lock([b"log %d" % span.log for span in dropped])
    sql.run_many(
        """DELETE FROM espy_messages WHERE log = ? AND place >= ? AND place < ? AND NOT EXISTS (
            SELECT 1 FROM espy_spans s WHERE s.log = espy_messages.log AND s.reader <> ?
            AND s.start <= espy_messages.place AND espy_messages.place < s.stop)""",
        [(*span, reader) for span in dropped],
    )


def _split(spans: list[Span], count: int) -> tuple[list[Span], list[Span]]:
    """The spans of the first `count` messages, and a span for each single message after those."""
    head = []
    tail = []
    for span in spans:
        cut = min(span.start + count, span.stop)
        count -= cut - span.start
        if cut > span.start:
            head.append(Span(span.log, span.start, cut))
        tail += [Span(span.log, place, place + 1) for place in range(cut, span.stop)]
    return head, tail


def _joined(spans: Iterable[Span]) -> list[Span]:
    """The same messages, with neighbouring spans made into one."""
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].log == span.log and joined[-1].stop == span.start:
            joined[-1] = Span(span.log, joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined
