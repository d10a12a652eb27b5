"""The peak memory of indexing a PDF, as its pages grow. Each size is indexed in a process of its own.

`python benchmarks/pdf_memory.py`, with the `docs` and `rag` extras. A page has 60 lines of 12 random words,
and the vectors are random, with 384 dimensions.
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
from index_search import RandomEmbedder, peak_memory

from espy.rag import Index

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.documents.making import write_pdf


async def measure(path):
    began = time.process_time()
    with Index(f"{path}.db", RandomEmbedder()) as index:
        chunks = await index.add_file(path)
    reader = resource.getrusage(resource.RUSAGE_CHILDREN)  # The PDF is read in a process of its own.
    seconds = time.process_time() - began + reader.ru_utime + reader.ru_stime
    memory = peak_memory() + reader.ru_maxrss * 1024
    print(f"{Path(path).stem} pages, {chunks:,} chunks: {memory / 1e6:.0f} MB, {seconds:.1f} s of CPU")


def page(rng):
    return "\n".join(" ".join(f"w{rng.randrange(50_000)}" for _ in range(12)) for _ in range(60))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        anyio.run(measure, sys.argv[1])
    else:
        rng = random.Random(0)
        with tempfile.TemporaryDirectory() as folder:
            for pages in (100, 1000, 4000):
                path = write_pdf(f"{folder}/{pages}.pdf", [page(rng) for _ in range(pages)])
                subprocess.run([sys.executable, __file__, path], check=True)
