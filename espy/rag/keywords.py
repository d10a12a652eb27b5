"""Documents and queries as FTS5 is given them."""

from __future__ import annotations

import itertools
import re
import unicodedata

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
MOST_TERMS = 64

# Scripts whose words FTS5 cannot find, for want of spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+)"
)
_COMPOUND = re.compile(r"\b[^\W_]++(?:[-_.][^\W_]++)+")
_INVISIBLE = re.compile("[\u00ad\u2060\ufe0e\ufe0f\ufeff]")
# Common words. They match most of the index, which is slow and says nothing about a chunk.
_COMMON = re.compile(
    "a|about|an|and|are|as|at|be|by|can|did|do|does|for|from|has|have|how|i|if|in|is|it|its|me|my|of|on|or|"
    "s|so|t|that|the|there|this|to|was|we|were|what|when|where|which|who|why|will|with|you|your"
)


def searchable(text: str) -> str:
    """The text with one spelling for each word, and each character of an unspaced script as a word."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", text)


def match_expression(query: str) -> str:
    """An FTS5 query for any word of `query`. Only letters, marks and digits get through, and in quotes."""
    words = _words(query)
    terms = [word for word in words if not _COMMON.fullmatch(word)] or words
    # Neighbours count for more together: that is what finds a Chinese word, or `max_tokens`, or `E-42`.
    phrases = [f"{a} {b}" for a, b in itertools.pairwise(words) if _UNSPACED.match(a) and _UNSPACED.match(b)]
    phrases += [" ".join(_words(name)) for name in _COMPOUND.findall(searchable(query))]
    return " OR ".join(f'"{term}"' for term in _ends(terms) + _ends(phrases))


def _words(text: str) -> list[str]:
    return "".join(c if unicodedata.category(c)[0] in "LNM" else " " for c in searchable(text)).split()


def _ends(terms: list[str]) -> list[str]:
    """Keep only the start and the end of a long prompt, because that is where its question is."""
    terms = list(dict.fromkeys(terms))
    return terms if len(terms) <= MOST_TERMS else terms[: MOST_TERMS // 2] + terms[-MOST_TERMS // 2 :]
