"""`--docs FOLDER`: keeping an index of the folder up to date, and searching it for each prompt."""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from espy.cli.terminal import say
from espy.rag import Index, Retrieve
from espy.rag.folder import ALL_SUFFIXES
from espy.storage import cache_folder

_LOCAL_EXTRA = ("huggingface_hub", "numpy", "onnxruntime", "tokenizers")


async def retriever_for(args: argparse.Namespace, stack: AsyncExitStack) -> Retrieve:
    """Bring the index of `args.docs` up to date. It stays open until `stack` closes."""
    folder = Path(os.path.realpath(os.path.expanduser(args.docs)))
    if not folder.is_dir():
        raise ValueError(f"--docs takes a folder, and {args.docs} is not one.")
    embedder = _embedder_of(args.embedder)
    index = stack.enter_context(Index(_index_file(folder, embedder), embedder))
    before = set(await index.sources())
    with warnings.catch_warnings(), _progress_bar() as progress:
        warnings.filterwarnings("ignore", ".*see suffixes=")  # An empty folder gets the error below instead.
        added = await index.add_folder(folder, prune=True, progress=progress)
    after = set(await index.sources())
    if not after:
        raise ValueError(
            f"{args.docs} has no document that can be read. --docs reads {', '.join(ALL_SUFFIXES)}."
        )
    say(
        f"indexed {len(after):,} {'file' if len(after) == 1 else 'files'} ({len(added):,} new or changed, "
        f"{len(before - after):,} removed), to search by words{f' and with {embedder}' if embedder else ''}"
    )
    return Retrieve(index, rewrite=True)


def _embedder_of(option: str | None) -> str | None:
    """The default is never a hosted model, which would be sent the whole folder."""
    if option is None:
        return "local" if all(map(importlib.util.find_spec, _LOCAL_EXTRA)) else None
    return None if option == "none" else option


def _index_file(folder: Path, embedder: str | None) -> Path:
    """The index is kept in the user's cache, as the folder may be read-only or shared with others."""
    cache = cache_folder() / "indexes"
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
