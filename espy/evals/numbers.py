"""Reading the number that an answer ends on, and the one in a cell. No digit is lost to a float."""

from __future__ import annotations

import math
import re
import sys
import unicodedata
from fractions import Fraction
from typing import Any, NamedTuple

from espy.evals.answers import as_text

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORDS = {word: value for value, word in enumerate(_SMALL)}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS, 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)%-])-[$€£¥]?)?             # In "10-12" and "7-2" the dash is no sign.
    (?<![A-Za-z\d^_])(?<!\^-)                    # The digits of "CO2" and "m^2" are no answer.
    (?:
        (?:(?P<whole>\d+)\ )?(?P<top>\d+)\ ?/\ ?(?P<bottom>0*[1-9]\d*)(?![.,]?\d)
      | (?P<digits>
            [1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:\ \d{3})+(?!,\d)|(?:'\d{3})+)(?!\d)(?:\.\d+)?
          | (?<!\d,)(?P<comma>(?:\d{1,3}(?:[.\ ]\d{3})+|\d+),\d+)(?!,?\d)   # The comma of "3,5" is a point.
          | \d+(?:\.\d+)?
          | (?<!\.)\.\d+
        )
        (?:(?:e|\ ?[x*]\ ?10\^)(?P<exponent>[-+]?\d+)|\^(?P<power>-?\d+)(?!\.\d))?
    )
    (?:\ (?P<scale>dozen|hundred|thousand|million|billion|trillion)\b)?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_SIGN_BEFORE = re.compile(r"\+?(?:[A-Z]{0,3} ?[$€£¥₹]?) ?")
_UNIT_AFTER = re.compile(r"(?: ?[%$€£¥₹°][A-Z]?|(?: [A-Za-z][A-Za-z/^]*(?:(?<=\^)\d)?){1,3})?\.?")
# These words would change the number, so they are no unit.
_NO_UNIT = re.compile(r"\b(?:k|M|mn|bn|lakhs?|crores?|and|or|to|half|squared|cubed|times|plus|minus)\b")
_IRRATIONAL = re.compile(r"(?<![\d.])(\d{1,9})? ?(?:(?:\\?sqrt|√)[{(]?(\d{1,9})[})]?|(?<=\d) ?(?:\\?pi\b|π))")
_CONDITION = re.compile(r"(?<=\d)[^=]*?(?:\(|\b(?:when|where|if|for|with|at)\b)")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_MOST_DIGITS = 400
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


class Reading(NamedTuple):
    """A number. `margin` is half of its last decimal place, or 0 if it is whole or a fraction."""

    value: Fraction
    margin: Fraction = Fraction(0)

    def matches(self, answer: Fraction) -> bool:
        """Whether `answer` is this number, to the precision with which this one was written."""
        gap = abs(answer - self.value)
        is_whole = answer.denominator == self.value.denominator == 1
        is_float_noise = not is_whole and gap * 10**14 <= abs(self.value)
        rounds_to_it = gap < self.margin or (gap == self.margin and abs(answer) <= abs(self.value))
        return rounds_to_it or is_float_noise


def final_number(value: Any) -> float | None:
    """The number that an answer gives, if any: the one that it marks as the answer, or else its last."""
    number = read_answer(value)
    if number is None:
        return None
    # A float would make two long numbers equal.
    return int(number) if number.denominator == 1 and abs(number) > 2**53 else float(number)


def read_answer(value: Any) -> Fraction | None:
    if isinstance(value, bool) or value is None:
        return None
    text = _tidied(_text_of(value)[-_LONGEST_TAIL:])
    for mark in reversed(list(_MARK.finditer(text))):
        rest = text[mark.end() :]
        clause = _up_to_brace(rest) if mark[0].endswith("{") else _END_OF_CLAUSE.split(rest, maxsplit=1)[0]
        condition = _CONDITION.search(clause)
        if condition and re.search(r"[A-Za-z] ?=", clause[condition.end() :]):  # As in "20 when x = 4".
            clause = clause[: condition.end()]
        numbers = _numbers_in(clause.rpartition("=")[2])  # In "the answer is 3 + 4 = 7", it is the result.
        if numbers:
            return numbers[0]
    last_line = text.rstrip().rpartition("\n")[2].rpartition("=")[2]
    bold = " ; ".join(part for part in _BOLD.findall(last_line) if re.search(r"\d", part))
    numbers = _numbers_in(bold) or _numbers_in(text)
    return numbers[-1] if numbers else None


def read_target(value: Any) -> Reading | None:
    """The number in a cell that holds one, with at most a currency or a unit, or that ends on `#### 72`."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    text = " ".join(_tidied(_text_of(value).rpartition("####")[2]).split())
    if _SPELLED.fullmatch(text):
        return Reading(Fraction(_value_of_words(text)))
    text = re.sub(r"^([$€£¥])-", r"-\1", text)
    found = _NUMBER.search(text)
    if found is None or found["comma"]:  # In a file with "3,5", the cell "1,250" would be read wrongly.
        return None
    is_alone = _SIGN_BEFORE.fullmatch(text[: found.start()]) and _UNIT_AFTER.fullmatch(text[found.end() :])
    return _reading_of(found) if is_alone and not _NO_UNIT.search(text[found.end() :]) else None


def _text_of(value: Any) -> str:
    is_large_float = isinstance(value, float) and abs(value) >= 2**53  # As an int, it would gain digits.
    return repr(value) if is_large_float else as_text(value)


def _up_to_brace(text: str) -> str:
    """The text before the brace that closes one which is already open."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return text


def _tidied(text: str) -> str:
    """The text with the many spellings of signs, digits, separators, powers and fractions made into one."""
    text = re.sub(r"[¼-¾\u2150-\u215e]", r" \g<0>", text)
    text = re.sub(r"⁻?[⁰¹²³⁴-⁹]+", lambda found: "^" + found[0].translate(_SUPERSCRIPTS), text)
    text = unicodedata.normalize("NFKC", text).translate({0x2212: "-", 0x2013: "-", 0x2044: "/", 0x2019: "'"})
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text)
    text = re.sub(r"(?<![\w)] )- (?=\d+/)|(?i:\bnegative )(?=\d)", "-", text.replace("\\!", ""))
    text = _IRRATIONAL.sub(_as_decimal, text)
    text = re.sub(r"\\times|\\cdot|[\u00d7\u00b7\u22c5]", "*", text)
    text = re.sub(r"\^[{(]([-+]?\d+)[})]|(?<=\d)\*\*(-?\d+)", lambda found: f"^{found[1] or found[2]}", text)
    return text.replace("{,}", ",").replace("\\,", " ").replace("\\$", "$")


def _as_decimal(found: re.Match[str]) -> str:
    factor = math.sqrt(int(found[2])) if found[2] else math.pi
    return f" {int(found[1] or 1) * factor:.12f}"


def _numbers_in(text: str) -> list[Fraction]:
    """Its numbers. Those in brackets, and those in words, count only if there is no other."""
    for part in (_ASIDE.sub(" ", text), text):
        numbers = [reading.value for reading in map(_reading_of, _NUMBER.finditer(part)) if reading]
        if numbers:
            return numbers
    return [Fraction(_value_of_words(found[0])) for found in _SPELLED.finditer(text)]


def _reading_of(found: re.Match[str]) -> Reading | None:
    """`None` for a number that no float could hold."""
    if len(found[0]) > _MOST_DIGITS or abs(int(found["exponent"] or found["power"] or 0)) > _MOST_DIGITS:
        return None
    margin = Fraction(0)
    if found["top"]:
        value = int(found["whole"] or 0) + Fraction(int(found["top"]), int(found["bottom"]))
    else:
        digits = found["digits"].replace(".", "").replace(",", ".") if found["comma"] else found["digits"]
        digits = re.sub("[, ']", "", digits)
        value = Fraction(digits)
        if found["power"] and value:
            value **= int(found["power"])
        elif "." in digits:
            margin = Fraction(1, 2 * 10 ** len(digits.partition(".")[2]))
    words = {**_SCALES, "dozen": 12}
    scale = Fraction(10) ** int(found["exponent"] or 0) * words.get((found["scale"] or "").lower(), 1)
    if value * scale > sys.float_info.max:
        return None
    return Reading((-value if found["minus"] else value) * scale, margin * scale)


def _value_of_words(words: str) -> int:
    total = 0
    group = 0
    for word in re.split(r"[ -]", words.casefold()):
        if word == "hundred":
            group = (group or 1) * 100
        elif word in _SCALES:
            total += (group or 1) * _SCALES[word]
            group = 0
        else:
            group += _WORDS.get(word, 0)
    return total + group
