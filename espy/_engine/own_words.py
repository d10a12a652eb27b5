"""What a user may see of their own prompt, once a listener has rewritten it.

What a listener writes into a prompt is for the model, and what it takes out must not be stored.
"""

from __future__ import annotations

import itertools
import re
import string
from collections import Counter
from typing import Any

from espy._engine.buffer import is_context
from espy._engine.labels import is_aside, labels_of
from espy._values.messages import Message

BLANK = "…"
_SINGLE = rf"\u3040-\u9fff{re.escape(string.punctuation)}"  # Chinese and Japanese go by characters.
_TOKEN = re.compile(rf"[{_SINGLE}]|[^\s{_SINGLE}]+")
_BLANKS = re.compile(rf"{BLANK}(?:\s*{BLANK})+")


def is_the_users(message: Message) -> bool:
    """Whether the user said this, or what it is a rewrite of."""
    labels = labels_of(message)
    is_added = is_context(message) or is_aside(message)
    return message.role == "user" and ("id" in labels or "said" in labels or not is_added)


def words_of(prompt: Message) -> str:
    return str(labels_of(prompt).get("said", prompt.text))


def attachments_of(prompt: Message) -> list[str]:
    return list(labels_of(prompt).get("attached", _names(prompt)))


def labels_for(rewrite: Message, said: str, attached: list[str]) -> dict[str, Any]:
    """The labels that say what a rewrite still has of the user's words and attachments."""
    names = _names(rewrite)
    kept = list((Counter(attached) & Counter(names)).elements())
    return {"said": remaining_words(said, rewrite.text), "attached": None if kept == names else kept}


def remaining_words(said: str, rewritten: str) -> str:
    """`said`, with a blank for each stretch that `rewritten` no longer has.

    If a token was masked in one place and left in another, its neighbours tell which place is which.
    """
    if said in rewritten:
        return said
    tokens = _tokens(said)
    left = _tokens(rewritten)
    lost = Counter(tokens) - Counter(left)
    lost_pairs = Counter(itertools.pairwise(tokens)) - Counter(itertools.pairwise(left))
    places = itertools.count(1)

    def keep_or_blank(match: re.Match[str]) -> str:
        place = next(places)
        before, token, after = tokens[place - 1 : place + 2]
        is_lost = token in lost and (before, token) in lost_pairs and (token, after) in lost_pairs
        return BLANK if is_lost else match[0]

    return _BLANKS.sub(BLANK, _TOKEN.sub(keep_or_blank, said))


def _tokens(text: str) -> list[str]:
    """The words and the punctuation, with an empty token at each end."""
    return ["", *map(str.casefold, _TOKEN.findall(text)), ""]


def _names(message: Message) -> list[str]:
    return [*("image" for _ in message.images), *(file.name for file in message.files)]
