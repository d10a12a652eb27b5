"""`--docs FOLDER`: keeping an index of the folder, and listing the sources of each answer."""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any

from espy import Agent, Note
from espy.cli.terminal import inert, say
from espy.documents import SUFFIXES
from espy.rag import Index, Retrieve
from espy.rag.folder import TEXT_SUFFIXES

_SUFFIXES = (*TEXT_SUFFIXES, *SUFFIXES)
_LOCAL_EXTRA = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")


class Library:
    """A folder's index, as an agent uses it. The agent is to be made with its `listeners`."""

    def __init__(self, index: Index) -> None:
        self.listeners: list[Any] = [Retrieve(index, rewrite=True), (Note, self._remember)]
        self._found: list[dict[str, Any]] = []

    def list_sources(self, agent: Agent) -> None:
        """List the passages that the answer cited. A small model may cite none, so then list all it read."""
        cited = [(each.source, each.page, each.title) for each in agent.messages[-1].citations]
        read = [
            (each["source"], each.get("page"), " > ".join(each.get("heading", ()))) for each in self._found
        ]
        self._found = []
        if not (cited or read):
            say("no passage of the documents matched, so the answer has no source")
            return
        say("sources:" if cited else "sources (the answer cites none, so these are all that it was shown):")
        for source, page, heading in dict.fromkeys(cited or read):
            line = f"{source}{f', page {page}' if page else ''}{f': {heading}' if heading else ''}"
            print(f"  {inert(' '.join(line.split()))}", file=sys.stderr, flush=True)

    def _remember(self, note: Note) -> None:
        if note.name == "retrieved":
            self._found = note.data["passages"]


async def open_library(args: argparse.Namespace, stack: AsyncExitStack) -> Library:
    """Bring the index of `args.docs` up to date. It stays open until `stack` closes."""
    folder = Path(os.path.realpath(os.path.expanduser(args.docs)))
    if not folder.is_dir():
        raise ValueError(f"--docs takes a folder, and {args.docs} is not one.")
    embedder = _embedder_of(args.embedder)
    index = stack.enter_context(Index(_index_file(folder, embedder), embedder))
    before = set(await index.sources())
    with _progress_bar() as progress:
        added = await index.add_folder(folder, suffixes=_SUFFIXES, prune=True, progress=progress)
    after = set(await index.sources())
    if not after:
        raise ValueError(
            f"{args.docs} has no document that can be read. --docs reads {', '.join(_SUFFIXES)}."
        )
    say(
        f"indexed {len(after):,} {'file' if len(after) == 1 else 'files'} ({len(added):,} new or changed, "
        f"{len(before - after):,} removed), to search by words{f' and with {embedder}' if embedder else ''}"
    )
    return Library(index)


def _embedder_of(option: str | None) -> str | None:
    """The default is never a hosted model, which would be sent the whole folder."""
    if option is None:
        return "local" if all(map(importlib.util.find_spec, _LOCAL_EXTRA)) else None
    return None if option == "none" else option


def _index_file(folder: Path, embedder: str | None) -> Path:
    """The index is kept in the user's cache, as the folder may be read-only or shared with others."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "espy" / "indexes"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the documents' text.
    identity = os.fsencode(f"{folder}\n{embedder}")
    return cache / f"{hashlib.sha256(identity).hexdigest()[:16]}.db"


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, str], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("espy: indexing", BarColumn(), MofNCompleteColumn(), "files", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, source: bar.update(task, completed=done, total=total)
