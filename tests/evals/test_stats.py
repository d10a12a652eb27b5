"""The statistics, against scipy and against simulations."""

import math
import random

import pytest

from espy.evals.stats import ALPHA, difference_of, holm, mean_of, paired_p


@pytest.fixture(scope="module")
def scipy():
    return pytest.importorskip("scipy.stats", reason="needs scipy")


def runs(draw, chances, repeats):
    return [sum(draw.random() < chance for _ in range(repeats)) / repeats for chance in chances]


@pytest.mark.parametrize(("right", "count"), [(8, 10), (0, 20), (20, 20), (1, 1), (137, 200)])
def test_right_or_wrong_scores_get_wilsons_interval(scipy, right, count):
    expected = scipy.binomtest(right, count).proportion_ci(method="wilson")
    assert mean_of([1] * right + [0] * (count - right)) == pytest.approx((right / count, *expected))


@pytest.mark.parametrize("count", [2, 3, 5, 7, 8, 12, 30, 500])
def test_other_scores_get_students_interval(scipy, count):
    draw = random.Random(count)
    first = [draw.gauss(5, 2) for _ in range(count)]
    second = [draw.gauss(4, 2) for _ in range(count)]
    alone = scipy.ttest_1samp(first, 0).confidence_interval()
    paired = scipy.ttest_rel(first, second).confidence_interval()
    assert mean_of(first)[1:] == pytest.approx(alone, abs=1e-3)
    assert difference_of(first, second)[1:] == pytest.approx(paired, abs=1e-3)


@pytest.mark.parametrize(("wins", "losses"), [(10, 0), (5, 0), (8, 1), (3, 3), (2, 9), (2600, 2450)])
def test_p_on_right_or_wrong_scores_is_mcnemars(scipy, wins, losses):
    first = [1] * wins + [0] * losses + [1] * 50
    second = [0] * wins + [1] * losses + [1] * 50
    assert paired_p(first, second) == pytest.approx(scipy.binomtest(wins, wins + losses).pvalue)


@pytest.mark.parametrize("seed", range(6))
def test_p_on_other_scores_is_the_exact_permutation_tests(scipy, seed):
    draw = random.Random(seed)
    first = runs(draw, [0.7] * 10, 3) if seed % 2 else [draw.gauss(1, 1) for _ in range(10)]
    second = runs(draw, [0.4] * 10, 3)
    options = {"permutation_type": "samples", "n_resamples": math.inf}
    expected = scipy.permutation_test((first, second), lambda a, b, axis: (a - b).mean(axis), **options)
    assert paired_p(first, second) == pytest.approx(expected.pvalue)


def test_p_on_many_scores_is_near_the_paired_t_tests(scipy):
    draw = random.Random(1)
    first = [draw.gauss(0.15, 1) for _ in range(300)]
    second = [draw.gauss(0, 1) for _ in range(300)]
    assert paired_p(first, second) == pytest.approx(scipy.ttest_rel(first, second).pvalue, abs=0.003)


def test_holm_multiplies_the_smallest_p_most_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize("repeats", [1, 3])
def test_equal_flows_seldom_get_a_verdict(repeats):
    """Each flow has its own luck with each item, which no number of repeats averages out."""
    draw = random.Random(repeats)
    verdicts = 0
    for _ in range(5000):
        first = runs(draw, [draw.random() for _ in range(30)], repeats)
        second = runs(draw, [draw.random() for _ in range(30)], repeats)
        verdicts += paired_p(first, second) < ALPHA
    assert 0 < verdicts <= 0.06 * 5000


@pytest.mark.parametrize("count", [20, 200])
def test_intervals_cover_the_truth(count):
    intervals = [mean_of([1] * right + [0] * (count - right)) for right in range(count + 1)]
    covered = [
        math.comb(count, right) * truth**right * (1 - truth) ** (count - right)
        for truth in (tenths / 10 for tenths in range(1, 10))
        for right, interval in enumerate(intervals)
        if interval.low <= truth <= interval.high
    ]
    assert 0.93 <= sum(covered) / 9 <= 0.98


@pytest.mark.parametrize("count", [20, 200])
def test_intervals_cover_the_truth_with_repeats(count):
    draw = random.Random(count)
    truths = [tenths / 10 for tenths in range(1, 10)] * (6000 // count + 30)
    covered = 0
    for truth in truths:
        chances = [draw.betavariate(truth, 1 - truth) for _ in range(count)]
        interval = mean_of(runs(draw, chances, 3))
        covered += interval.low <= truth <= interval.high
    assert 0.93 <= covered / len(truths) <= 0.98
