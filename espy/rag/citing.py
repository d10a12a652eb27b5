"""Finding which of the passages that a model was shown its reply cites."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from espy import Citation
from espy.rag.passage import Passage

# A name ends where no more of a path or a word follows. Scripts without spaces may touch it.
_NAME = r"(?<![A-Za-z0-9_./-])(?:{})(?![A-Za-z0-9_/-]|\.[A-Za-z0-9])"
# A source that is an ordinary word, such as "refunds", counts only where it is marked as a source.
_MARK = re.compile(r"""(?:[\[("'`*\u201c\u3010]|\bsources?\W*|\baccording to )\Z""", re.IGNORECASE)
_PAGES = re.compile(r"\b(?:pp?\.?|pages?|slides?)\W{0,3}(\d{1,6}(?:(?: ?[,&\u2013-] ?| and )\d{1,6})*)", re.I)
_RANGE = re.compile(r"(\d+)(?: ?[\u2013-] ?(\d+))?")
_NEAR = 40  # How many characters may lie between a source's name and its page.


def citations_in(reply: str, passages: Sequence[Passage]) -> list[Citation]:
    """A citation for each passage whose source the reply names, in the reply's order.

    If the reply gives pages beside the name, only the passages on those pages count.
    """
    sources = _names_of({passage.source for passage in passages if passage.source})
    if not sources:
        return []
    pattern = _NAME.format("|".join(map(re.escape, sorted(sources, key=len, reverse=True))))
    mentions = list(re.finditer(pattern, reply))
    cited: list[Passage] = []
    for number, mention in enumerate(mentions):
        earliest = mentions[number - 1].end() if number else 0
        latest = mentions[number + 1].start() if number + 1 < len(mentions) else len(reply)
        before = reply[max(earliest, mention.start() - _NEAR) : mention.start()]
        after = reply[mention.end() : min(latest, mention.end() + _NEAR)]
        if mention[0].isalnum() and not _MARK.search(before):
            continue
        shown = [passage for passage in passages if passage.source == sources[mention[0]]]
        cited += _on_pages(shown, after) or _on_pages(shown, before) or shown
    return list(dict.fromkeys(map(_citation_of, cited)))


def _names_of(sources: set[str]) -> dict[str, str]:
    """The sources, by what a reply may call them: the whole source, or a file name that only one has."""
    names = {source: source.rpartition("/")[2] for source in sources}
    counts = collections.Counter(names.values())
    short = {name: source for source, name in names.items() if "." in name and counts[name] == 1}
    return short | {source: source for source in sources}


def _on_pages(passages: list[Passage], text: str) -> list[Passage]:
    spans = [span for listed in _PAGES.findall(text) for span in _RANGE.findall(listed)]
    return [
        passage
        for passage in passages
        if passage.page and any(int(first) <= passage.page <= int(last or first) for first, last in spans)
    ]


def _citation_of(passage: Passage) -> Citation:
    return Citation(passage.source, " > ".join(passage.heading) or None, passage.text, passage.page)
