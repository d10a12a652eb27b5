"""A hypothesis strategy for damaged JSON."""

import copy

from hypothesis import strategies as st

_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def _slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


@st.composite
def mutated(draw, original):
    """`original`, with one value somewhere inside it removed or replaced."""
    value = copy.deepcopy(original)
    slots = list(_slots(value))
    owner, key = slots[draw(st.integers(0, len(slots) - 1))]
    if draw(st.integers(0, 3)):
        owner[key] = draw(_VALUES)
    else:
        del owner[key]
    return value
