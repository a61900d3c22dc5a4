"""The rounds of `harden`, and the rules for which is best and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recaudit.evaluate.comparison import Comparison
from recaudit.evaluate.tracking import compare_tracking
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.sampling import get_command_ranges
from recaudit.scenarios.walking import measure_velocity_errors
from recaudit.stats import Rate

_MAX_STALLED_ROUNDS, _STALL_RATIO = 2, 0.9
"""Training stops when this many consecutive candidates keep this fraction of the fall rate."""


@dataclass(frozen=True, kw_only=True)
class Round:
    """The audit of one round's policy, at the original's push sizes. Round 0 is the original."""

    number: int
    training_steps: int
    recoverability: Rate
    tracking_error: float
    walks: bool
    keeps_tracking: bool | None = None
    """The result of `TrackingTest`. None if the directory does not record it."""
    teacher_steps: int = 0
    """The part of `training_steps` that trained the recovery policy."""

    @property
    def fall_rate(self) -> float:
        return 1 - self.recoverability.share


class TrackingResult(NamedTuple):
    planar_error: float
    """The mean on the first seed's commands, in m/s."""
    passed: bool


class TrackingTest:
    """Compares tracking with that of `original`, on `command_count` commands from each of `seeds`.

    A policy passes if, for each seed, the planar error grew by at most `margin` m/s and no axis
    regressed.
    """

    def __init__(
        self, original: HostRunner, seeds: Sequence[int], command_count: int, margin: float
    ) -> None:
        self._count, self._margin = command_count, margin
        self._ranges = get_command_ranges(original.env_spec)
        self._errors = {s: measure_velocity_errors(original, s, None, command_count) for s in seeds}
        self.original_error = _compute_planar_error(self._errors[seeds[0]])

    def evaluate_runner(self, runner: HostRunner) -> TrackingResult:
        planar_errors = []
        for seed, expected in self._errors.items():
            errors = measure_velocity_errors(runner, seed, None, self._count)
            planar_errors.append(_compute_planar_error(errors))
            axes = compare_tracking(expected, errors, self._ranges).values()
            increase = planar_errors[-1] - _compute_planar_error(expected)
            if increase > self._margin or any(axis.regressed for axis in axes):
                return TrackingResult(planar_errors[0], passed=False)
        return TrackingResult(planar_errors[0], passed=True)


def _compute_planar_error(errors: np.ndarray) -> float:
    return float(np.linalg.norm(errors[:, :2], axis=1).mean())


def _get_candidates(rounds: Sequence[Round]) -> list[Round]:
    return [each for each in rounds if each.walks and each.keeps_tracking]


def select_best_round(rounds: Sequence[Round]) -> Round:
    """Return the round with the lowest fall rate that walks and tracks, the earliest if tied."""
    return min(_get_candidates(rounds), key=lambda each: each.fall_rate)


def has_converged(rounds: Sequence[Round]) -> bool:
    """Return whether the fall rate is 0, or the last rounds that track barely reduced it."""
    rates = [each.fall_rate for each in _get_candidates(rounds)]
    earlier_best = min(rates[:-_MAX_STALLED_ROUNDS], default=np.inf)
    return min(rates) == 0 or min(rates) >= _STALL_RATIO * earlier_best


def get_rejection_reason(comparison: Comparison | None, margin: float) -> str | None:
    """Return why the best round (B) must not replace the original (A), or None if it may."""
    if comparison is None:
        return "No round fell less than the original while tracking commands as well."
    if not comparison.b_walks:
        return "The best round does not walk unpushed."
    if comparison.gain_interval[0] <= 0:
        return "On fresh episodes, the best round is not clearly better than the original."
    if (growth := comparison.b.tracking_error - comparison.a.tracking_error) > margin:
        return f"The best round's tracking error grew by {growth:.3f} m/s, past the margin of {margin:g}."
    regressions = [
        f"The best round's {axis} tracking error grew by {each.increase:.3f} {each.unit}, past the "
        f"per-axis margin of {each.margin:g}."
        for axis, each in comparison.tracking.items()
        if each.regressed
    ]
    return " ".join(regressions) or None


def format_verdict(comparison: Comparison | None, rejection: str | None) -> str:
    if comparison is None or rejection:
        return f"{rejection} The directory holds the original policy, unchanged."
    before, after = (
        comparison.episodes - side.survival.count for side in (comparison.a, comparison.b)
    )
    return (
        f"Hardened, {comparison.a.policy} fell in {after:,} of {comparison.episodes:,} fresh episodes. "
        f"The original fell in {before:,}."
    )
