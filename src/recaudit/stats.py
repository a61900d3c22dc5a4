"""Intervals and tests. Every interval is two-sided at 95%."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

CONFIDENCE = 0.95
_QUANTILE = (1 + CONFIDENCE) / 2
Z = float(special.ndtri(_QUANTILE))


@dataclass(frozen=True)
class Rate:
    """A proportion with its count and interval."""

    share: float
    count: int
    total: int
    interval: tuple[float, float]

    @classmethod
    def from_outcomes(cls, flags: np.ndarray) -> Rate:
        """Estimate from independent Boolean outcomes, with Wilson's interval."""
        count, total = int(np.sum(flags)), len(flags)
        share = count / max(total, 1)
        return cls(share, count, total, compute_wilson_interval(share, total))

    @classmethod
    def from_clusters(cls, counts: np.ndarray, totals: np.ndarray) -> Rate:
        """Estimate from a count and a total per independent cluster, such as an episode."""
        share, interval = compute_clustered_mean(counts, totals)
        return cls(share, int(counts.sum()), int(totals.sum()), interval)


@dataclass(frozen=True)
class Estimate:
    """A statistic with its bootstrap interval. Either is None if the sample leaves it undefined."""

    value: float | None
    interval: tuple[float, float] | None

    @classmethod
    def from_statistic(
        cls, statistic: Callable[[np.ndarray], float | None], count: int
    ) -> Estimate:
        """Evaluate `statistic`, a function of row indices, on `count` rows and their resamples."""
        if not count:
            return cls(None, None)
        value, interval = statistic(np.arange(count)), compute_bootstrap_interval(statistic, count)
        if value is not None and interval is not None:
            # Resampling adds noise, which biases a small error above the measured value.
            interval = min(interval[0], value), max(interval[1], value)
        return cls(value, interval)


def compute_wilson_interval(share: float, total: float, z: float = Z) -> tuple[float, float]:
    """Return Wilson's score interval for the proportion `share` of `total` independent trials."""
    if total <= 0:
        return 0.0, 1.0
    centre = share + z**2 / (2 * total)
    half = z * np.sqrt(share * (1 - share) / total + z**2 / (4 * total**2))
    low, high = (np.array([centre - half, centre + half]) / (1 + z**2 / total)).tolist()
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def compute_clustered_mean(
    sums: np.ndarray, totals: np.ndarray
) -> tuple[float, tuple[float, float]]:
    """Return the mean of clustered values in [0, 1], and its interval.

    It is Wilson's interval at the effective sample size that the variance between clusters implies,
    with Student's quantile (after Korn and Graubard). Unlike the t interval, it stays within [0, 1]
    and does not shrink to a point when all values are equal.
    """
    sums, totals = np.asarray(sums, float)[totals > 0], np.asarray(totals, float)[totals > 0]
    groups = len(sums)
    mean = float(sums.sum() / totals.sum()) if groups else 0.0
    if groups < 2:
        return mean, (0.0, 1.0)
    # One more cluster of maximal variance accounts for rare values that the sample missed.
    squares = np.sum((sums - mean * totals) ** 2) + mean * (1 - mean) * totals.mean() ** 2
    variance = squares / totals.sum() ** 2
    effective = mean * (1 - mean) / variance if variance > 0 else groups
    return mean, compute_wilson_interval(
        mean, effective, float(special.stdtrit(groups - 1, _QUANTILE))
    )


def compute_mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Return Student's interval for the mean of at least two independent `values`."""
    half = (
        special.stdtrit(len(values) - 1, _QUANTILE) * np.std(values, ddof=1) / np.sqrt(len(values))
    )
    return float(np.mean(values) - half), float(np.mean(values) + half)


@dataclass(frozen=True)
class Paired:
    """The difference between two proportions that were measured on the same episodes."""

    gain: float
    interval: tuple[float, float]
    """Tango's score interval."""
    p_value: float
    """McNemar's exact test."""
    saved: int
    """Episodes that only the second survived."""
    lost: int

    @classmethod
    def from_outcomes(cls, first: np.ndarray, second: np.ndarray) -> Paired:
        """Estimate `second` minus `first` from paired Boolean outcomes."""
        saved, lost, total = int(np.sum(second & ~first)), int(np.sum(first & ~second)), len(first)
        p_value = min(1.0, 2 * float(special.bdtr(min(saved, lost), saved + lost, 0.5)))
        interval = (-_solve_tango_bound(lost, saved, total), _solve_tango_bound(saved, lost, total))
        return cls((saved - lost) / max(total, 1), interval, p_value, saved, lost)


def _solve_tango_bound(saved: int, lost: int, total: int) -> float:
    """Return the largest gain that Tango's score test does not reject."""
    from scipy.optimize import bisect  # 0.2 s to import, and most commands compare nothing

    def test_gain(gain: float) -> int:
        # The maximum-likelihood proportion of lost episodes is the root of a quadratic.
        b = (2 * total - saved + lost) * gain - saved - lost
        lost_rate = (np.sqrt(max(b**2 + 8 * total * lost * gain * (1 - gain), 0)) - b) / (4 * total)
        variance = total * max(2 * lost_rate + gain * (1 - gain), 0)
        is_rejected = total * gain - saved + lost > Z * np.sqrt(variance) + 1e-13
        return 1 if is_rejected else -1

    return 1.0 if saved == total else bisect(test_gain, (saved - lost) / total, 1.0, xtol=1e-15)


def compute_auroc(values: np.ndarray, positive: np.ndarray) -> float | None:
    """Return P(a positive's value > a negative's), with ties at half. None if a class is empty."""
    if positive.all() or not positive.any():
        return None
    others = np.sort(values[~positive])
    below = sum(np.searchsorted(others, values[positive], side) for side in ("left", "right"))
    return float(np.mean(below) / (2 * len(others)))


def split_calibration_bins(predicted: np.ndarray, bins: int = 10) -> list[np.ndarray]:
    """Return the row indices of `bins` bins of equal size, by increasing `predicted`."""
    return np.array_split(np.argsort(predicted, kind="stable"), min(bins, len(predicted)))


def compute_calibration_error(predicted: np.ndarray, actual: np.ndarray) -> float:
    """Return the mean absolute difference of the bin means, over ten bins of equal size."""
    gaps = [
        predicted[rows].mean() - actual[rows].mean() for rows in split_calibration_bins(predicted)
    ]
    return float(np.mean(np.abs(gaps), dtype=float))


def compute_bootstrap_interval(
    statistic: Callable[[np.ndarray], float | None], count: int
) -> tuple[float, float] | None:
    """Return the percentile interval of `statistic` over 1,000 resamples of `count` row indices."""
    rng = np.random.default_rng(0)
    resampled = (statistic(rng.integers(count, size=count)) for _ in range(1000))
    values = [value for value in resampled if value is not None]
    if len(values) < 1000 * CONFIDENCE:
        return None
    low, high = np.quantile(values, [1 - _QUANTILE, _QUANTILE]).tolist()
    return low, high
