"""Compare the velocity tracking of two policies per command axis, on the same commands."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from recaudit.env.protocol import Sizes
from recaudit.scenarios.steering import AXIS_UNITS
from recaudit.stats import compute_mean_interval

_MAX_MARGINS = {"m/s": 0.05, "rad/s": 0.1}
_MARGIN_FRACTION = 1 / 8
"""Of an axis's largest command magnitude. Ignoring the axis gives a mean error of about 1/2 of
that magnitude, so the margin stays well below it for slow robots too."""


@dataclass(frozen=True, kw_only=True)
class AxisTracking:
    """The mean absolute velocity error on one command axis, without pushes, in `unit`."""

    unit: str
    command_count: int
    error_a: float
    error_b: float
    increase: float
    """`error_b - error_a`."""
    increase_interval: tuple[float, float]
    """Student's 95% interval of the paired differences."""
    margin: float
    regressed: bool
    """Whether `increase` exceeds `margin` and `increase_interval` lies above 0."""


def compare_tracking(
    errors_a: Float[np.ndarray, "commands 3"],
    errors_b: Float[np.ndarray, "commands 3"],
    ranges: tuple[Sizes, ...],
) -> dict[str, AxisTracking]:
    """Return the paired comparison of each axis, from errors on the same commands from `ranges`."""
    results = {}
    for index, (axis, unit) in enumerate(AXIS_UNITS.items()):
        a, b = np.abs(errors_a[:, index]), np.abs(errors_b[:, index])
        # An axis that is always commanded to 0 measures drift, and has the maximum margin.
        largest_command = max(map(abs, ranges[index])) or np.inf
        margin = min(_MAX_MARGINS[unit], _MARGIN_FRACTION * largest_command)
        increase, interval = float(np.mean(b - a)), compute_mean_interval(b - a)
        results[axis] = AxisTracking(
            unit=unit,
            command_count=len(a),
            error_a=float(a.mean()),
            error_b=float(b.mean()),
            increase=increase,
            increase_interval=interval,
            margin=margin,
            regressed=increase > margin and interval[0] > 0,
        )
    return results
