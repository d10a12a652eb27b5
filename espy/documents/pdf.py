"""Reading a PDF's text layer and its form, with PDFium in another process. Its bookmarks are its headings."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, BinaryIO

from espy.documents import markdown
from espy.documents.page import Page, UnreadableError
from espy.documents.runs import Run, joined

MAX_PAGES = 20_000

_WORD = re.compile(r"\w+")


def check_installed() -> None:
    if find_spec("pypdfium2") is None:
        raise ModuleNotFoundError(name="pypdfium2")


def read(file: BinaryIO) -> Iterator[Page]:
    with subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("pdf_process.py")],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        stdin=file,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            assert process.stdout is not None
            yield from _pages_from(process.stdout)
        finally:
            process.kill()


def _pages_from(reports: IO[bytes]) -> Iterator[Page]:
    about = _next_report(reports, "it")
    if about["pages"] > MAX_PAGES:
        raise UnreadableError(f"it has {about['pages']:,} pages, over the limit of {MAX_PAGES:,}. Split it")
    bookmarks: dict[int, list[tuple[str, int]]] = {}
    for place, title, level in about["bookmarks"]:
        bookmarks.setdefault(place, []).append((title, level))

    has_text = False
    for place in range(about["pages"]):
        page = _next_report(reports, f"its page {place + 1}")
        lines = joined(Run(text, shift) for text, shift in page["runs"]).splitlines()
        text = markdown.literal("\n".join(line.rstrip() for line in lines).strip())
        has_text = has_text or bool(text)
        if page["has_picture"]:
            picture = (
                markdown.mark("picture") if text else markdown.mark("picture", "this page has no text layer")
            )
            text = f"{text}\n\n{picture}".lstrip("\n")
        yield Page(_with_headings(text, bookmarks.get(place, [])), place + 1)
    if not has_text:
        raise UnreadableError("it has no text layer, as a scan has none. Run OCR on it first")


def _next_report(reports: IO[bytes], subject: str) -> Any:
    line = reports.readline()
    if not line.endswith(b"\n"):
        raise UnreadableError(
            f"{subject} is damaged, or takes over 900 MiB or a minute to read. Print it to a new PDF"
        )
    report = json.loads(line)
    if report.get("needs_password"):
        raise UnreadableError("it needs a password. Save a copy without one")
    if "error" in report:
        raise ValueError(report["error"])
    return report


def _with_headings(text: str, bookmarks: list[tuple[str, int]]) -> str:
    """Mark each bookmark's line as a heading. One whose line is not found goes before the remaining text."""
    done = []
    lines = text.split("\n")
    for title, level in bookmarks:
        place = next((n for n, line in enumerate(lines) if _is_title(line, title)), None)
        if place is None:
            done.append(markdown.heading(title, level))
        else:
            done += ["\n".join(lines[:place]), markdown.heading(lines[place], level)]
            lines = lines[place + 1 :]
    return "\n\n".join(filter(None, [*done, "\n".join(lines)]))


def _is_title(line: str, title: str) -> bool:
    """Whether the line is the title, perhaps after a section number."""
    words = _WORD.findall(line.casefold())
    wanted = _WORD.findall(title.casefold())
    return bool(wanted) and words[-len(wanted) :] == wanted and all(map(str.isdigit, words[: -len(wanted)]))
