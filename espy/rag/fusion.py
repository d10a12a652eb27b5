"""One ranking from the words' scores and the vectors'. It needs NumPy.

Ranks would give a ranking that knows nothing an equal say, so the scores themselves are added, each on a
scale that doesn't depend on the language, the embedder or the size of the index:

- For words, 1 is what BM25 gives for a word that only one chunk has.
- For vectors, 1 is how far above the mean the luckiest chunk would be if they were noise.

Vectors count half. Luck alone then doesn't outweigh a word that matches, while an embedder that does know
something puts its best chunks far beyond luck.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from espy.rag.vectors import Scores

_VECTOR_WEIGHT = 0.5
_LEAST_IDF = 1e-6  # What FTS5 gives a word that half of the chunks have.


def fused(words: Sequence[tuple[int, float]], similarities: Scores, total: int, count: int) -> list[int]:
    """The ids of the best `count` chunks, best first.

    Args:
        words: The ids and BM25 scores of the chunks that match by their words.
        total: The number of chunks in the whole index, which BM25's scores grow with.
    """
    ids = similarities.ids
    if len(ids) < 2:
        return [int(id) for id in ids]
    spread = float(similarities.values.std())
    luck = spread * math.sqrt(2 * math.log(len(ids)))
    scores = similarities.values.astype(float) * (_VECTOR_WEIGHT / luck if luck > 1e-6 else 0)
    if words:
        matched, bm25 = zip(*words, strict=True)
        rare_word = max(math.log((total - 0.5) / 1.5), _LEAST_IDF)
        scores[np.searchsorted(ids, matched)] += np.array(bm25) / rare_word
    place = max(len(ids) - count, 0)
    best = np.flatnonzero(scores >= np.partition(scores, place)[place])
    ranked: list[int] = ids[best[np.argsort(-scores[best], kind="stable")[:count]]].tolist()
    return ranked
