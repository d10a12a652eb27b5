"""The listener that shows each step on the terminal."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import attrs

from espy import (
    ActionEnd,
    ActionStart,
    Event,
    Message,
    ModelEnd,
    ModelStart,
    Note,
    ToolEnd,
    ToolStart,
    Usage,
)
from espy.observe.describing import as_text, error_text, given, shorten
from espy.observe.observer import Observer, OpenSteps, reply_of, status_of

Piece = tuple[str, str]  # Text and its style.
Field = tuple[str, str]  # A label and its text.

MAX_CRUMBS = 6
MAX_INPUTS = 6
COLOURS = ("cyan", "magenta", "blue", "yellow", "bright_cyan", "bright_magenta", "bright_blue")
ENDINGS = {
    "ok": ("done", "green"),
    "error": ("failed", "bold red"),
    "paused": ("paused", "yellow"),
    "cancelled": ("stopped", "yellow"),
}
# Controls, line separators, lone surrogates and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@attrs.frozen
class _Step:
    start: Any
    crumbs: tuple[Piece, ...]


class Console(Observer):
    """Shows each step on stderr, with its breadcrumb, input, output, duration and usage.

    `verbose=True` and `ESPY_VERBOSE=1` add one. Each step has a number and is printed in one piece,
    so forks can interleave. Text is never taken as markup, and control characters are shown escaped.

    Args:
        file: Where to write instead of stderr.
        limit: The most characters shown of one text; `None` shows all.
    """

    def __init__(self, file: IO[str] | None = None, *, limit: int | None = 600) -> None:
        import rich.console

        if not (file is None or hasattr(file, "write")):
            raise TypeError(f"Console takes an open text file, not {file!r:.80}. For a path, use Trace.")
        if not (limit is None or (isinstance(limit, int) and limit > 0)):
            raise ValueError(f"limit is a number of characters above 0, or None; not {limit!r}.")
        super().__init__()
        self._rich = rich.console.Console(file=file, stderr=True, force_jupyter=False)
        vars(self._rich)["on_broken_pipe"] = lambda: None  # rich's own handler would end the process.
        self._limit = limit
        self._numbers = itertools.count(1)
        self._open: OpenSteps[_Step] = OpenSteps()

    def _hear(self, event: Event) -> None:
        if isinstance(event, ActionStart | ModelStart | ToolStart):
            step = _Step(event, self._crumbs(event))
            self._open.add(event.run_id, step)
            self._show(("start", "dim"), step.crumbs, *_starting(event))
        elif isinstance(event, Note):
            crumbs = self._open[event.run_id].crumbs if event.run_id in self._open else ()
            self._show(("note", "blue"), crumbs, [str(event.name)], _noted(event))
        elif isinstance(event, ActionEnd | ModelEnd | ToolEnd) and event.run_id in self._open:
            step = self._open.pop(event.run_id)
            ending = ENDINGS[status_of(event.error)]
            self._show(ending, step.crumbs, _measures(step.start, event), _ending(step.start, event))

    def _crumbs(self, event: ActionStart | ModelStart | ToolStart) -> tuple[Piece, ...]:
        parent = self._open.get(event.parent_id)
        number = next(self._numbers)
        if isinstance(event, ActionStart):
            name = event.name
            style = COLOURS[number % len(COLOURS)]
        else:
            name = event.model if isinstance(event, ModelStart) else event.call.name
            style = "bold"
        if event.agent.name and (parent is None or parent.start.agent.name != event.agent.name):
            name = f"{event.agent.name}: {name}"
        crumbs = (*(parent.crumbs if parent else ()), (f"{_visible(shorten(name, 80))} #{number}", style))
        return crumbs if len(crumbs) <= MAX_CRUMBS else (crumbs[0], ("...", "dim"), *crumbs[2 - MAX_CRUMBS :])

    def _show(
        self, verb: Piece, crumbs: tuple[Piece, ...], facts: list[str], fields: Iterable[Field]
    ) -> None:
        from rich.text import Text

        text = Text().append(f"{verb[0]:8}", verb[1])
        for place, crumb in enumerate(crumbs):
            text.append(" > " if place else "", "dim").append(*crumb)
        if facts:
            text.append(f"  ({_visible(', '.join(facts))})", "dim")
        for label, value in fields:
            # Every line gets the gutter, so that no text can pass for a step.
            for place, line in enumerate(re.split(r"\r?\n", shorten(value, self._limit))):
                text.append(f"\n{'' if place else _visible(label):>14} | ", "dim")
                text.append(_visible(line), "red" if label == "error" else None)
        with self._rich.capture() as captured:
            self._rich.print(text, soft_wrap=True)
        file = self._rich.file
        encoding = self._rich.encoding
        file.write(captured.get().encode(encoding, "backslashreplace").decode(encoding))
        file.flush()


def _visible(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _starting(event: ActionStart | ModelStart | ToolStart) -> tuple[list[str], list[Field]]:
    if isinstance(event, ModelStart):
        return [], []
    if isinstance(event, ToolStart):
        return ["approved"] * event.approved, [("args", event.call.malformed or as_text(event.args))]
    fields = [("prompt", _said(event.prompt))] if event.prompt else []
    fields += [("args", as_text(event.args))] if given(event.args) else []
    return [] if event.trigger is None else [f"trigger {as_text(event.trigger)}"], fields


def _measures(start: Any, end: ActionEnd | ModelEnd | ToolEnd) -> list[str]:
    facts = [f"{end.duration:.2f} s" if end.duration >= 1 else f"{end.duration * 1000:.0f} ms"]
    if isinstance(end, ModelEnd):
        facts += [f"answered by {end.model}"] if end.model != start.model else []
        facts += ["cut off by max_tokens"] if end.message and end.message.finish_reason == "length" else []
    facts += ["replayed"] if getattr(end, "replayed", False) else []
    return [*facts, *_used(end.usage)]


def _used(usage: Usage) -> Iterator[str]:
    if usage.requests > 1:
        yield _count(usage.requests, "request")
    if usage.total_tokens:
        cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
        yield f"{_count(usage.input_tokens, 'token')} in{cached}, {usage.output_tokens:,} out"
    cost = usage.cost
    if cost:
        yield f"${cost:.2f}" if cost >= 1 else f"${cost:.6f}"


def _ending(start: Any, end: ActionEnd | ModelEnd | ToolEnd) -> Iterator[Field]:
    """The fields to show when a step ends.

    A call's input is shown here, with its output, because only now is it final. Other forks may also have
    printed since the call began.
    """
    if isinstance(end, ModelEnd):
        yield from _inputs(start)
        reply = reply_of(end)
        if reply is not None:
            yield from [("reasoning", reply.reasoning)] if reply.reasoning else []
            yield from [("reply", _said(reply))] if reply.content or not reply.tool_calls else []
            yield from (("calls", f"{c.name} {c.malformed or as_text(c.args)}") for c in reply.tool_calls)
    elif isinstance(end, ToolEnd):
        yield "args", as_text(end.args)
    if end.error is not None:
        yield "error", f"{type(end.error).__name__}: {error_text(end.error)}".rstrip(": ")
    elif not isinstance(end, ModelEnd):
        yield "result", as_text(end.result)


def _inputs(start: ModelStart) -> Iterator[Field]:
    """The messages since the model last spoke; the earlier ones have been shown."""
    latest = itertools.islice(reversed(start.messages), MAX_INPUTS)
    new = list(itertools.takewhile(lambda message: message.role != "assistant", latest))
    earlier = len(start.messages) - len(new)
    if earlier:
        yield "history", _count(earlier, "earlier message")
    elif start.system:
        yield "system", start.system
    for message in reversed(new):
        yield message.role, _said(message)


def _said(message: Message) -> str:
    return "\n".join(filter(None, [*map(repr, message.images + message.files), message.text]))


def _noted(note: Note) -> Iterator[Field]:
    for key, value in note.data.items():
        yield shorten(key, 40), as_text(value)
