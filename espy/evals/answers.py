"""Reading an answer as people write it: its plain text, or the number that it ends on."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from typing import Any

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORDS = {word: value for value, word in enumerate(_SMALL)}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS, 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)%-])-[$€£¥]?)?             # In "10-12" and "7-2" the dash is no sign.
    (?<![A-Za-z\d^_])                            # The digits of "CO2" and "m^2" are no answer.
    (?:
        (?:(?P<whole>\d+)\ )?(?P<top>\d+)\ ?/\ ?(?P<bottom>0*[1-9]\d*)(?![.,]?\d)
      | (?P<digits>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)(?:e[-+]?\d+)?)
    )
    (?:\ (?P<scale>thousand|million|billion)\b)?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_WORD = "|".join([*_WORDS, *_SCALES])
_SPELLED = re.compile(
    rf"\b(?:{_WORD})\b(?:(?:[ -]|(?<=hundred) and |(?<=thousand) and )(?:{_WORD})\b)*", re.I
)
_MARK = re.compile(
    r"""
    \\boxed\{
  | \#{4}(?=\ *\S+\ *$)                          # With more words on its line, it is a heading.
  | (?<!find\ the\ )(?<!get\ the\ )\banswer\b[*"]*(?:\ is\b|\s*[:=])[*:\s]*
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_BOLD = re.compile(r"(?<=\S )\*\*([^*\n]*[^*\n:])\*\*")  # At the start of a line, it would be a heading.
_END_OF_CLAUSE = re.compile(r"\n|[.,;!](?:\s|$)|\b(?:because|since)\b")
_ASIDE = re.compile(r"\([^()]*\)")
_LONGEST_TAIL = 10_000  # A final answer is near the end, so only this many characters are read.


def as_text(value: Any) -> str:
    """Text as it is, and any other JSON value as JSON. A whole number has no `.0`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    )


def plain_text(value: Any) -> str:
    """Its text in lower case, with single spaces and no closing full stop."""
    text = " ".join(unicodedata.normalize("NFC", as_text(value).casefold()).split())
    return text.removesuffix(".").removesuffix("\u3002").rstrip()


def final_number(value: Any) -> float | None:
    """The number that an answer gives, if any: the one that it marks as the answer, or else its last."""
    if isinstance(value, bool) or value is None:
        return None
    text = _tidied(as_text(value)[-_LONGEST_TAIL:])
    for mark in reversed(list(_MARK.finditer(text))):
        rest = text[mark.end() :]
        clause = (
            rest.partition("}")[0] if mark[0].endswith("{") else _END_OF_CLAUSE.split(rest, maxsplit=1)[0]
        )
        numbers = _numbers_in(clause.rpartition("=")[2])  # In "the answer is 3 + 4 = 7", it is the result.
        if numbers:
            return numbers[0]
    last_line = text.rstrip().rpartition("\n")[2].rpartition("=")[2]
    bold = " ; ".join(part for part in _BOLD.findall(last_line) if re.search(r"\d", part))
    numbers = _numbers_in(bold) or _numbers_in(text)
    return numbers[-1] if numbers else None


def _tidied(text: str) -> str:
    """The text with the many spellings of signs, digits, separators and fractions made into one."""
    text = re.sub(r"[¼-¾\u2150-\u215e]", r" \g<0>", text)
    text = re.sub(r"[²³]|(?<=\d)[\u00a0\u2009\u202f](?=\d{3})", "", text)
    text = unicodedata.normalize("NFKC", text).translate({0x2212: "-", 0x2013: "-", 0x2044: "/"})
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return text.replace("{,}", ",").replace("\\$", "$")


def _numbers_in(text: str) -> list[float]:
    """Its numbers. Those in brackets, and those in words, count only if there is no other."""
    for part in (_ASIDE.sub(" ", text), text):
        numbers = [number for number in map(_value_of, _NUMBER.finditer(part)) if math.isfinite(number)]
        if numbers:
            return numbers
    return [_value_of_words(found[0]) for found in _SPELLED.finditer(text)]


def _value_of(found: re.Match[str]) -> float:
    if found["digits"]:
        value = float(found["digits"].replace(",", ""))
    else:
        value = float(found["whole"] or 0) + float(found["top"]) / float(found["bottom"])
    value *= _SCALES.get((found["scale"] or "").lower(), 1)
    return -value if found["minus"] else value


def _value_of_words(words: str) -> float:
    total = 0.0
    group = 0.0
    for word in re.split(r"[ -]", words.casefold()):
        if word == "hundred":
            group = (group or 1) * 100
        elif word in _SCALES:
            total += (group or 1) * _SCALES[word]
            group = 0
        else:
            group += _WORDS.get(word, 0)
    return total + group
