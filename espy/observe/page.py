"""A trace as one HTML page."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import string
from pathlib import Path

from espy import StorageError
from espy.observe.reading import read_trace
from espy.storage import write_atomically

ASSETS = Path(__file__).parent / "assets"
SCRIPTS = (
    "dom.js",
    "messages.js",
    "trace.js",
    "links.js",
    "files.js",
    "notes.js",
    "search-tree.js",
    "details.js",
    "steps.js",
    "main.js",
)


def write_page(trace_path: str | os.PathLike[str], page_path: str | os.PathLike[str]) -> None:
    """Write a page that shows the trace, and needs no network or server. The trace may still be growing.

    Raises:
        StorageError: The trace is damaged, of another kind or newer; or `page_path` holds JSON or an index.
        OSError: A file cannot be read or written. An older page is then left as it was.
    """
    source = os.path.expanduser(trace_path)
    page_path = os.path.expanduser(page_path)
    if os.path.isfile(page_path):
        with open(page_path, "rb") as old:
            # Every file that espy stores starts with one of these.
            if old.read(16).startswith((b"{", b"SQLite format")):
                what = "the trace" if os.path.samefile(source, page_path) else "the data in"
                raise StorageError(
                    f"The page would replace {what} {page_path}. Name another file for it.", path=page_path
                )
    trace = {"name": os.path.basename(source), **read_trace(source)}
    try:
        data = json.dumps(trace, separators=(",", ":"), allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise StorageError(
            f"{source} is damaged: {error}. It was left unchanged; mend or move it.", path=source
        ) from None
    styles = [ASSETS / "messages.css", ASSETS / "page.css"]
    write_atomically(
        page_path, assemble(ASSETS / "page.html", styles, [ASSETS / name for name in SCRIPTS], data)
    )


def assemble(template: Path, styles: list[Path], scripts: list[Path], data: str) -> bytes:
    """One page with these files and the JSON `data`. Its policy names them by hash, so nothing else runs."""
    style = "\n".join(path.read_text(encoding="utf-8") for path in styles)
    script = "\n".join(path.read_text(encoding="utf-8") for path in scripts)
    page = string.Template(template.read_text(encoding="utf-8")).substitute(
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        data=data.replace("<", "\\u003c"),  # Nothing in it can then close its element.
    )
    return page.encode()


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
