"""Answer a question from a folder of text and Markdown, citing the files.

`python examples/rag_folder.py [FOLDER] [QUESTION]` reads espy's own docs by default. It searches by keyword;
add `--embedder local` or `--embedder openai:text-embedding-3-small` to search by meaning too, and
`--index FILE` to keep the index, so that the next run reads only the files that have changed.
"""

import argparse
from pathlib import Path

import anyio

from espy import Agent, Note, default_model
from espy.rag import Index, Retrieve


def show_sources(note: Note) -> None:
    if note.name == "retrieved":
        for passage in note.data["passages"]:
            print(f"found {passage['source']} ({passage['score']:.2f})")


async def main(args: argparse.Namespace) -> None:
    index = Index(args.index, args.embedder)
    await index.add_folder(
        args.folder, progress=lambda done, total, source: print(f"{done}/{total} {source}")
    )

    agent = Agent("Answer briefly.", default_model(), listeners=[Retrieve(index, k=3), (Note, show_sources)])
    print(await agent.ask(args.question))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=Path(__file__).resolve().parents[1] / "docs")
parser.add_argument("question", nargs="?", default="Which variable sets the threads of a local model?")
parser.add_argument("--embedder")
parser.add_argument("--index", default=":memory:")
anyio.run(main, parser.parse_args())
