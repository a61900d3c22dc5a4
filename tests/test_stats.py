"""Statistics against SciPy, published cases and simulation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from recaudit import RecauditError
from recaudit.gate import evaluate_lower_bound
from recaudit.report.tables import format_rate
from recaudit.scenarios.calibration import search_sizes
from recaudit.scenarios.sampling import sample_probe_points, sample_uniform
from recaudit.stats import (
    Estimate,
    Paired,
    Rate,
    compute_auroc,
    compute_calibration_error,
    compute_clustered_mean,
    compute_mean_interval,
    split_calibration_bins,
)

quick = settings(max_examples=50, derandomize=True, deadline=None)
counts = st.integers(0, 300)


def pairs(both, only_first, only_second, neither):
    sizes = [both, only_first, only_second, neither]
    return np.repeat([True, True, False, False], sizes), np.repeat(
        [True, False, True, False], sizes
    )


@quick
@given(counts, st.integers(1, 300))
def test_rates_have_wilsons_interval(yes, no):
    expected = stats.binomtest(yes, yes + no).proportion_ci(method="wilson")
    assert Rate.from_outcomes(np.arange(yes + no) < yes).interval == pytest.approx(
        expected, abs=1e-9
    )


@quick
@given(counts, counts, st.integers(1, 300))
def test_the_paired_test_is_the_exact_binomial_one(both, lost, saved):
    paired = Paired.from_outcomes(*pairs(both, lost, saved, 0))
    assert paired.p_value == pytest.approx(stats.binomtest(saved, saved + lost).pvalue)
    assert -1 <= paired.interval[0] <= paired.gain <= paired.interval[1] <= 1


def test_the_paired_interval_is_where_the_score_statistic_reaches_z():
    """The restricted likelihood is maximized here by brute force, in place of the quadratic."""
    saved, lost, total = 12, 5, 80
    for gain in Paired.from_outcomes(*pairs(40, lost, saved, 23)).interval:
        p_lost = np.linspace(max(0, -gain), (1 - gain) / 2, 200_001)[1:-1]
        likelihood = (
            saved * np.log(p_lost + gain)
            + lost * np.log(p_lost)
            + 63 * np.log(1 - 2 * p_lost - gain)
        )
        variance = total * (2 * p_lost[likelihood.argmax()] + gain - gain**2)
        assert abs(saved - lost - total * gain) / np.sqrt(variance) == pytest.approx(1.96, abs=1e-3)


def test_identical_outcomes_gain_nothing_but_prove_little():
    paired = Paired.from_outcomes(*pairs(5, 0, 0, 5))
    assert (paired.gain, paired.p_value) == (0, 1)
    assert paired.interval == pytest.approx((-0.2775, 0.2775), abs=1e-4)  # z^2 / (n + z^2)


@pytest.mark.parametrize(
    ("a", "b", "count"), [(0.3, 0.3, 100), (0.3, 0.3, 12), (2.0, 0.1, 100), (5, 5, 100)]
)
def test_the_interval_of_a_mean_score_covers_as_often_as_it_claims(a, b, count):
    rng = np.random.default_rng(0)
    intervals = np.array(
        [compute_clustered_mean(rng.beta(a, b, count), np.ones(count))[1] for _ in range(2000)]
    )
    truth = a / (a + b)
    assert 0.935 <= np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) <= 0.985


def test_the_snapshot_is_the_unit_and_not_the_branch():
    all_or_none = np.tile([0, 50], 20)
    low, high = Rate.from_clusters(all_or_none, np.full(40, 50)).interval
    assert high - low == pytest.approx(0.3, abs=0.02)


def test_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(size=9)
    assert compute_mean_interval(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_auroc_is_the_mann_whitney_statistic():
    rng = np.random.default_rng(0)
    values, positive = rng.integers(0, 9, 200), rng.random(200) < 0.4
    u = stats.mannwhitneyu(values[positive], values[~positive]).statistic
    assert compute_auroc(values, positive) == pytest.approx(u / positive.sum() / (~positive).sum())
    assert compute_auroc(values, np.ones(200, bool)) is None


def test_calibration_bins_are_of_equal_size():
    predicted = np.array([0.9, 0.1, 0.2, 0.3])
    assert [rows.tolist() for rows in split_calibration_bins(predicted, bins=2)] == [[1, 2], [3, 0]]
    # With a row to a bin, the gaps are 0.1, 0.1, 0.8 and 0.3.
    assert compute_calibration_error(predicted, np.array([1.0, 0.0, 1.0, 0.0])) == pytest.approx(
        0.325
    )


def test_an_estimate_lies_within_its_interval():
    repeats = Estimate.from_statistic(lambda rows: 50 - len(set(rows)), 50)
    assert repeats.value == repeats.interval[0] == 0 < repeats.interval[1]


@pytest.mark.parametrize(
    ("count", "shown"),
    [(0, "0.0%"), (1, "0.01%"), (5000, "50.0%"), (9996, "99.96%"), (10**4, "100.0%")],
)
def test_only_all_or_none_is_shown_as_such(count, shown):
    assert format_rate(Rate.from_outcomes(np.arange(10**4) < count)).startswith(f"{shown} (")


def test_lattice_scores_are_unbiased_and_steadier_than_random_ones():
    def scores(sampling):
        size, turn = sample_probe_points(0, range(4000), 50, sampling).transpose(2, 0, 1)
        return (size < 0.5 + 0.4 * np.cos(2 * np.pi * turn)).mean(axis=1)  # half the square

    assert scores("lattice").mean() == pytest.approx(0.5, abs=0.002)
    assert scores("random").var() == pytest.approx(0.25 / 50, rel=0.1)
    assert scores("lattice").var() < 0.25 / 150


def test_draws_do_not_depend_on_how_rows_are_batched():
    np.testing.assert_array_equal(
        sample_uniform(3, 1, range(5, 9), 7), sample_uniform(3, 1, range(20), 7)[5:9]
    )


@pytest.mark.parametrize("target", [0.95, 0.5])
@pytest.mark.parametrize("typical", [0.4, 6.0])
def test_calibration_finds_the_range_with_the_wanted_survival(target, typical):
    rng = np.random.default_rng(0)

    def survives(sizes):
        return sizes < typical * rng.uniform(0.6, 1.4, len(sizes))

    low, high = search_sizes(survives, target, np.array([0.05, 20.0]), 3)
    assert low == high / 2
    assert survives(rng.uniform(low, high, 100_000)).mean() == pytest.approx(
        target, abs=0.04 if target == 0.5 else 0.02
    )


@pytest.mark.parametrize("survival", [0.8, 1.0])
def test_calibration_refuses_when_size_does_not_matter(survival):
    rng = np.random.default_rng(0)
    with pytest.raises(RecauditError, match="cannot be calibrated"):
        search_sizes(
            lambda sizes: rng.random(len(sizes)) < survival, 0.95, np.array([0.05, 20.0]), 3
        )


def test_a_gate_fails_on_too_little_evidence_and_says_how_much_would_do():
    def gate(scale):
        paired = Paired.from_outcomes(*pairs(40 * scale, 10 * scale, 10 * scale, 40 * scale))
        return evaluate_lower_bound(
            -0.05, paired.gain, paired.interval, "the gain", 100 * scale, "episodes"
        )

    assert not gate(1).passed
    assert gate(-(-gate(1).needed // 100)).passed
    assert evaluate_lower_bound(0.5, 0.4, (0.3, 0.55), "the mean", 100, "snapshots").needed is None
