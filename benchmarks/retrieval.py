"""How often a search of XQuAD puts the right paragraph first, and within the first five.

`python benchmarks/retrieval.py [XQUAD.jsonl]`, with the `local` extra. The file is ../shared/data/xquad.jsonl
by default; one in another language has the same fields. XQuAD is by Artetxe et al. 2020 (CC BY-SA 4.0).

LlamaIndex runs in an environment of its own, named by LLAMAINDEX_VENV, which needs `llama-index-core`. Each
text is embedded once, and its vector is kept in the cache for every later use.
"""

import dbm.dumb
import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import numpy as np

from espy import EmbeddingModel
from espy.rag import Index

DATA = Path(__file__).resolve().parents[2] / "shared/data/xquad.jsonl"
CACHE = Path.home() / ".cache/espy-bars"
PEER = Path(os.environ.get("LLAMAINDEX_VENV") or CACHE / "llamaindex") / "bin/python"
# The words stay as distinct as they were, but an English embedder can no longer read them.
CYRILLIC = str.maketrans(dict(zip(range(ord("a"), ord("z") + 1), range(0x430, 0x450), strict=False)))


class Cached:
    """The local embedder, which embeds no text twice."""

    def __init__(self, vectors):
        self.model = EmbeddingModel("local")
        self.vectors = vectors

    async def embed(self, texts):
        keys = [f"{self.model.name} {text}" for text in texts]
        for key, text in zip(keys, texts, strict=True):
            if key not in self.vectors:
                self.vectors[key] = np.array(await self.model.embed([text]), np.float32).tobytes()
        return [np.frombuffer(self.vectors[key], np.float32) for key in keys]


class Noise:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    async def embed(self, texts):
        return self.rng.standard_normal((len(texts), 384))


async def by_espy(paragraphs, questions, embedder, *, words=True):
    """For each question, the numbers of the paragraphs that its first five passages come from."""
    with Index(":memory:", embedder) as index:
        for number, paragraph in enumerate(paragraphs):
            await index.add(paragraph, source=str(number))
        if words:
            return [[int(each.source) for each in await index.search(text, k=5)] for text in questions]
        # An index has no setting for vectors alone, so rank its own chunks by their cosine here.
        chunks = await index.search(questions[0], k=10**6)
    matrix = np.array(await embedder.embed([chunk.text for chunk in chunks]))
    similarities = np.array(await embedder.embed([text.strip() for text in questions])) @ matrix.T
    return [[int(chunks[place].source) for place in np.argsort(-row)[:5]] for row in similarities]


async def by_llamaindex(paragraphs, questions, embedder):
    command = [PEER, Path(__file__).with_name("_llamaindex.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        print(json.dumps([paragraphs, questions]), file=peer.stdin, flush=True)
        while isinstance(said := json.loads(peer.stdout.readline()), str):
            [vector] = await embedder.embed([said.strip()])
            print(json.dumps(vector.tolist()), file=peer.stdin, flush=True)
    return said


def report(name, found, right):
    first = sum(each[:1] == [number] for each, number in zip(found, right, strict=True))
    five = sum(number in each for each, number in zip(found, right, strict=True))
    total = len(right)
    print(
        f"{name:40} {first / total:6.1%} {five / total:7.1%} {total - first:8} {total - five:5}", flush=True
    )


async def main(path, vectors):
    paragraphs, questions, right = [], [], []
    for line in path.read_text(encoding="utf-8").splitlines():
        article = json.loads(line)
        questions += [each["question"] for each in article["questions"]]
        right += [len(paragraphs) + each["paragraph"] for each in article["questions"]]
        paragraphs += article["paragraphs"]
    local = Cached(vectors)
    print(f"{len(questions):,} questions on {len(paragraphs)} paragraphs, with {local.model.name}")
    print(f"{'':40}  first  in five   misses of each")
    report("words", await by_espy(paragraphs, questions, None), right)
    report("vectors", await by_espy(paragraphs, questions, local, words=False), right)
    report("both", await by_espy(paragraphs, questions, local), right)
    if PEER.exists():
        report("LlamaIndex", await by_llamaindex(paragraphs, questions, local), right)
    else:
        print(f"LlamaIndex is skipped, as {PEER} is not there.")
    for seed in range(3):
        report(f"both, with noise (seed {seed})", await by_espy(paragraphs, questions, Noise(seed)), right)
    if path == DATA:
        paragraphs = [text.lower().translate(CYRILLIC) for text in paragraphs]
        questions = [text.lower().translate(CYRILLIC) for text in questions]
        report("in Cyrillic letters: words", await by_espy(paragraphs, questions, None), right)
        report(
            "in Cyrillic letters: vectors", await by_espy(paragraphs, questions, local, words=False), right
        )
        report("in Cyrillic letters: both", await by_espy(paragraphs, questions, local), right)


if __name__ == "__main__":
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else DATA
    if not path.exists():
        print(f"Skipped: this needs {path}.")
        sys.exit()
    CACHE.mkdir(parents=True, exist_ok=True)
    with dbm.dumb.open(CACHE / "vectors") as vectors:
        anyio.run(main, path, vectors)
