"""Where the marks of the plot of score against cost go. Across is in percent, and down is in pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from espy.evals.tables import Tables, dollars

HEIGHT = 280
_NARROWEST = 220  # The plot's least width, in pixels. Markers that are apart at this width are so at any.
_MARKER = 23  # A marker's size, with a gap.


def plot_of(tables: Tables) -> dict[str, Any] | None:
    flows = [flow for flow in tables.scores.values() if not math.isnan(flow.score)]
    if not flows:
        return None
    costs = _ticks([0, *map(tables.cost_of, flows)], 3)
    scores = _ticks([end for flow in flows for end in (flow.low, flow.score, flow.high)], 5)

    def x(cost: float) -> float:
        return 100 * cost / costs[-1]

    def y(score: float) -> float:
        return HEIGHT * min(max((scores[-1] - score) / (scores[-1] - scores[0]), 0), 1)

    points = []
    markers: list[tuple[float, float]] = []
    for flow in flows:
        at = (x(tables.cost_of(flow)), y(flow.score))
        markers.append(_free_place(*at, markers))
        about = f"{flow.name}: {tables.score(flow.score)}"
        interval = [y(flow.low), y(flow.high)]
        points.append(
            {"flow": flow.name, "about": about, "at": at, "marker": markers[-1], "interval": interval}
        )
    return {
        "height": HEIGHT,
        "scores": [
            [y(each), f"{100 * each:.4g}%" if tables.in_percent else f"{each:.4g}"] for each in scores
        ],
        "costs": [[x(each), dollars(1000 * each) if tables.in_dollars else f"{each:,g}"] for each in costs],
        "unit": "dollars for 1,000 items" if tables.in_dollars else "tokens for an item",
        "points": points,
    }


def _free_place(x: float, y: float, taken: list[tuple[float, float]]) -> tuple[float, float]:
    """The nearest place to a point at which its marker hides no other. It moves sideways if it can."""
    step = 100 * _MARKER / _NARROWEST
    moves = sorted(
        itertools.product(range(-13, 14), repeat=2), key=lambda move: math.hypot(3 * move[0], move[1])
    )
    for down, across in moves:
        place = (x + across * step, y + down * _MARKER)
        is_inside = 0 <= place[0] <= 100 and 0 <= place[1] <= HEIGHT
        gaps = (max(abs(place[0] - other[0]) / step, abs(place[1] - other[1]) / _MARKER) for other in taken)
        if is_inside and min(gaps, default=1) > 0.99:
            return place
    return x, y


def _ticks(values: Iterable[float], count: int) -> list[float]:
    """About `count` steps between round numbers, which span the values."""
    finite = list(filter(math.isfinite, values))
    low = min(finite)
    high = max(finite) if max(finite) > low else low + max(abs(low), 1)
    unit = 10 ** math.floor(math.log10((high - low) / count))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times * count >= high - low)
    return [step * place for place in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]
