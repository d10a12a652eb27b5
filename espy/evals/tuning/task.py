"""What is to be learnt: the items, split so that the final comparison is on items that are new."""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs

from espy.evals.answers import as_text, plain_text
from espy.evals.items import Item
from espy.evals.scorers import Exact, Number, Scorer, cell

MIN_ITEMS = 20  # With fewer, under six would be held out, and six wins are the fewest that give a verdict.
MAX_HELD_OUT = 500
MAX_TRIAL_ITEMS = 160
MAX_EXAMPLES = 1000
MAX_LABELS = 200
_ID = re.compile(r"(?i:(?:^|[_ ])(?:id|uuid|idx|index|row)$)|[a-z]Id$")


class Sample(NamedTuple):
    """An item, and its prompt and right answer as text."""

    item: Item
    prompt: str
    answer: str | None

    @property
    def place(self) -> int:
        return self.item.place


@attrs.frozen
class Task:
    """The items in three parts. No prompt stands in two.

    Attributes:
        prompt: The column of the prompts. With a flow there is none, and all but the target counts as one.
        teaching: The items that examples are taken from.
        trial: The items that candidates are compared on.
        held_out: The items of the final comparison.
        labels: The answers, if they are a closed set.
    """

    prompt: str | None
    scorer: Scorer
    teaching: Sequence[Sample]
    trial: Sequence[Sample]
    held_out: Sequence[Sample]
    labels: tuple[str, ...]


def split(items: Iterable[Item], prompt: str | None, target: str | None, scorer: Scorer, seed: int) -> Task:
    """Split the items at random. Of items with the same prompt, only the first is used.

    Raises:
        ValueError: There are too few.
    """
    distinct: dict[str, Sample] = {}
    for item in items:
        text = as_text(_inputs_of(item.value, target) if prompt is None else cell(item.value, prompt)).strip()
        answer = None if target is None else as_text(cell(item.value, target)).strip()
        distinct.setdefault(plain_text(text).rstrip("?! "), Sample(item, text, answer))
    samples = list(distinct.values())
    if len(samples) < MIN_ITEMS:
        raise ValueError(
            f"There are too few items to split: {len(samples)} have a prompt of their own, and tuning needs "
            f"at least {MIN_ITEMS}, so that some can be held out. A hundred or more is better."
        )
    random.Random(seed).shuffle(samples)
    closed = target is not None and not isinstance(scorer, Number) and _is_closed(samples)
    if closed:
        samples = _spread(samples, same_spelling=isinstance(scorer, Exact))
    held = min(max(len(samples) // 5, min(len(samples) // 3, 40)), MAX_HELD_OUT)
    tried = held + min(max((len(samples) - held) // 3, min((len(samples) - held) // 2, 40)), MAX_TRIAL_ITEMS)
    labels = sorted({str(sample.answer) for sample in samples[held:]}) if closed else []
    teaching = samples[tried:][-MAX_EXAMPLES:]
    return Task(prompt, scorer, teaching, samples[held:tried], samples[:held], tuple(labels))


def _inputs_of(item: Any, target: str | None) -> Any:
    """What tells an item from another, which an id does not."""
    if not isinstance(item, dict):
        return item
    inputs = {name: item[name] for name in item if name != target}
    texts = [plain_text(value).rstrip("?! ") for name, value in inputs.items() if not _ID.search(name)]
    return texts or inputs


def _is_closed(samples: Sequence[Sample]) -> bool:
    """Whether a new item will have one of these answers. The share seen only once says how often not."""
    counts = Counter(plain_text(sample.answer) for sample in samples)
    seen_once = sum(count == 1 for count in counts.values())
    return 2 <= len(counts) <= MAX_LABELS and seen_once <= 0.1 * len(samples)


def _spread(samples: Sequence[Sample], *, same_spelling: bool) -> list[Sample]:
    """Order the samples so that any stretch has the labels in proportion, and the end has each label."""
    counts = Counter(plain_text(sample.answer) for sample in samples)
    spellings: dict[str, str | None] = {}
    for answer, _ in Counter(sample.answer for sample in samples).most_common():
        spellings.setdefault(plain_text(answer), answer)
    taken: Counter[str] = Counter()
    ranked = []
    for sample in samples:
        label = plain_text(sample.answer)
        taken[label] += 1
        spelled = sample._replace(answer=spellings[label]) if same_spelling else sample
        ranked.append((taken[label] / counts[label], spelled))
    return [sample for _, sample in sorted(ranked, key=lambda pair: pair[0])]
