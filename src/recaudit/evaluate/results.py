"""The results of `switch-eval`. Rates are fractions of 1, and intervals are at 95%."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from recaudit.env.protocol import Sizes
from recaudit.stats import Estimate, Paired, Rate


@dataclass(frozen=True, kw_only=True)
class Survival:
    """One configuration on a set of matched episodes, against the baseline on the same."""

    survival: float
    survived: int
    episodes: int
    interval: tuple[float, float]
    gain: float
    gain_interval: tuple[float, float]
    p_value: float

    @classmethod
    def from_outcomes(cls, survived: np.ndarray, baseline: np.ndarray) -> Survival:
        rate, paired = Rate.from_outcomes(survived), Paired.from_outcomes(baseline, survived)
        return Survival(
            survival=rate.share,
            survived=rate.count,
            episodes=rate.total,
            interval=rate.interval,
            gain=paired.gain,
            gain_interval=paired.interval,
            p_value=paired.p_value,
        )


@dataclass(frozen=True, kw_only=True)
class Configuration(Survival):
    """The survival and costs of one configuration."""

    threshold: float | None
    """Tau, for a guard on the monitor."""
    tracking_error: float
    """m/s, unpushed."""
    tracking_interval: tuple[float, float]
    undisturbed_recovery_share: float
    """The fraction of unperturbed time in recovery, under changing commands."""
    undisturbed_recovery: Rate
    """The same, in steps."""
    false_alarms: int
    undisturbed_minutes: float
    false_alarms_per_minute: float
    recovery_after_push: Rate
    """Steps in recovery, from the push on."""
    torque_saturation: Rate
    """Joints at their limit at the start of a step, from the push on, in surviving episodes."""
    peak_joint_speed: float | None
    """rad/s: the 99th percentile of the surviving episodes' peaks."""
    walks_on: Rate | None
    """Of the episodes that it saves, those that walk at the command again 5 s after the probe."""


@dataclass(frozen=True)
class MonitorVerdicts:
    """Unguarded survival, split by the monitor's verdict just before the probe."""

    tau: float
    green_survived: Rate
    red_survived: Rate


@dataclass(frozen=True)
class SizeSweep:
    """One configuration under multiples of both push sizes."""

    scales: tuple[float, ...]
    survival: tuple[Rate, ...]
    half_scale: float | None
    """The multiple at which survival is 50%. None if that lies outside the sweep."""
    half_scale_interval: tuple[float, float] | None


@dataclass(frozen=True)
class TauCell:
    tau: float
    check_at: int | None
    """Steps after the push. None is every step."""
    result: Survival


@dataclass(frozen=True, kw_only=True)
class MonitorMetrics:
    """The monitor's score just before the probe, against whether the unguarded policy survived."""

    mean: float
    calibration_error: Estimate
    auroc: Estimate


@dataclass(frozen=True, kw_only=True)
class ConditionResult:
    """Two configurations on matched episodes under one set of conditions."""

    conditions: str
    first: Rate
    """Survival of the baseline, or of A. It is also that policy's mean recoverability."""
    second: Survival
    """Of the guard, or of B."""
    monitor: MonitorMetrics | None
    needless: Rate | None
    """The guard's steps in recovery before the push."""


@dataclass(frozen=True, kw_only=True)
class SwitchResult:
    """The summary of `switch-eval`. Experiments that were not requested are empty."""

    path: Path
    policy: str
    episodes: int
    push: Sizes
    probe: Sizes
    unit: str
    pushes: str
    conditions: str = "nominal"
    configurations: dict[str, Configuration]
    against_switch: dict[str, Survival]
    """The other configurations, paired with `switch` instead of the baseline."""
    still_upright: dict[str, Survival]
    """On the episodes whose baseline snapshot is not doomed."""
    verdicts: MonitorVerdicts
    random_gap: dict[str, Survival]
    sizes: dict[str, SizeSweep]
    tau_sweep: tuple[TauCell, ...]
    across_conditions: dict[str, ConditionResult] = field(default_factory=dict)
    diverged_episodes: int
    """Over all configurations. They count as falls."""
    notes: tuple[str, ...]
    engine: str
    seed: int
    seconds: float
