"""What `Index.search` costs over a bare NumPy product plus the bare FTS5 query, with and without a filter.

`python benchmarks/index_search.py [CHUNKS]`. The words follow Zipf's law, and the vectors are random. The
search runs in a process of its own, so that building the index doesn't count toward its memory.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Idle BLAS threads spin, which counts as CPU time.

import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import anyio
import numpy as np

from espy.rag import Index

DIMENSIONS, VOCABULARY, WORDS_IN_A_CHUNK = 384, 50_000, 80
CHUNKS_IN_A_DOCUMENT = 20
TENANTS = 100  # They take turns, so each one's documents lie all over the file.
rng = np.random.default_rng(0)


class RandomEmbedder:
    async def embed(self, texts):
        return rng.standard_normal((len(texts), DIMENSIONS), np.float32)


async def build(path, chunks):
    odds = 1 / np.arange(1, VOCABULARY + 1)
    words = np.array([f"w{n:05}" for n in range(VOCABULARY)])
    with Index(path, RandomEmbedder(), chunk_size=WORDS_IN_A_CHUNK * 7, overlap=0) as index:
        began, count = time.process_time(), 0
        while count < chunks:
            length = min(CHUNKS_IN_A_DOCUMENT, chunks - count) * WORDS_IN_A_CHUNK
            text = " ".join(rng.choice(words, length, p=odds / odds.sum()))
            tenant = count // CHUNKS_IN_A_DOCUMENT % TENANTS
            count += await index.add(text, source=f"document {count}", metadata={"tenant": tenant})
    size = os.path.getsize(path) / 1e6
    print(f"{count:,} chunks added in {time.process_time() - began:.1f} s of CPU; the file is {size:.0f} MB")


def peak_memory():
    """In bytes. Linux only: `ru_maxrss` would carry over the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


async def timed(awaitable):
    began = time.process_time()
    await awaitable
    return (time.process_time() - began) * 1000


async def measure(path, chunks):
    gaps = []

    async def tick():
        while True:
            began = time.perf_counter()
            await anyio.sleep(0.001)
            gaps.append(time.perf_counter() - began)

    before, index = peak_memory(), Index(path, RandomEmbedder())
    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        print(f"first search, which reads the vectors: {await timed(index.search('w00500')):.0f} ms of CPU")
        await index.add("one more", source="document 0")
        print(f"first search after a change: {await timed(index.search('w00500')):.0f} ms of CPU")
        for _ in range(10):
            await index.search("w00001 w00002")
        group.cancel_scope.cancel()
    print(f"longest wait of a 1 ms timer meanwhile: {max(gaps) * 1000:.1f} ms")
    grown, size = peak_memory() - before, chunks * DIMENSIONS * 4
    print(f"peak memory: {grown / 1e6:.0f} MB for {size / 1e6:.0f} MB of vectors, {grown / size:.2f} times")

    with closing(sqlite3.connect(path)) as db:
        stored = b"".join(vector for (vector,) in db.execute("SELECT vector FROM vectors"))
        matrix = np.frombuffer(stored, np.float32).reshape(-1, DIMENSIONS)

        async def bare(words):
            matrix @ matrix[0]
            sql = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY bm25(words) LIMIT 4"
            db.execute(sql, (" OR ".join(words),)).fetchall()

        for kind, low, high in (("rare", 10_000, 50_000), ("usual", 100, 2000), ("common", 0, 20)):
            ours, theirs = [], []
            for _ in range(20):
                words = [f"w{n:05}" for n in rng.choice(np.arange(low, high), 4, replace=False)]
                ours.append(await timed(index.search(" ".join(words))))
                theirs.append(await timed(bare(words)))
            a, b = statistics.median(ours), statistics.median(theirs)
            print(f"four {kind} words: {a:.1f} ms of CPU, bare {b:.1f} ms, {a / b:.2f} times")
            await compare_filters(index, low, high)


async def compare_filters(index, low, high):
    """An index remembers its latest filters, so each is timed at its first use and at its second."""
    for share in (1, 10, 50, 90):
        plain, first, second = [], [], []
        for tenant in range(9):
            query = " ".join(f"w{n:05}" for n in rng.choice(np.arange(low, high), 4, replace=False))
            # The last value is no tenant's. It makes this a filter that has not been used before.
            where = {"tenant": [*((tenant + n) % TENANTS for n in range(share)), query]}
            first.append(await timed(index.search(query, where=where)))
            plain.append(await timed(index.search(query)))
            second.append(await timed(index.search(query, where=where)))
        a, b = (statistics.median(each) / statistics.median(plain) for each in (first, second))
        print(f"  filtered to {share}%: {a:.2f} times the unfiltered search at first, then {b:.2f} times")


if __name__ == "__main__":
    chunks = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    if len(sys.argv) > 2:
        anyio.run(measure, sys.argv[2], chunks)
    else:
        with tempfile.TemporaryDirectory() as folder:
            anyio.run(build, f"{folder}/index.db", chunks)
            sys.stdout.flush()
            subprocess.run([sys.executable, __file__, str(chunks), f"{folder}/index.db"], check=True)
