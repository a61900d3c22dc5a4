"""Release gates. One passes on evidence that a policy is good enough, never on a lack of it."""

import math
from dataclasses import dataclass

_POWER = 1 + 0.8416 / 1.96
"""The factor by which an interval must be narrower than the minimum to give 80% power."""


@dataclass(frozen=True)
class Gate:
    passed: bool
    reason: str
    needed: int | None = None
    """If the sample was too small: the size that would pass at the same estimate."""


def evaluate_lower_bound(
    bound: float, estimate: float, interval: tuple[float, float], what: str, count: int, unit: str
) -> Gate:
    """Pass only if `interval`, from `count` samples, lies at or above `bound`."""
    low, high = interval
    found = f"{what} is {estimate:.3f} (95% interval {low:.3f} to {high:.3f})"
    if low >= bound:
        return Gate(True, f"{found}, which rules out anything below {bound:g}.")
    if estimate <= bound:
        return Gate(False, f"{found}, and it has to be above {bound:g}.")
    needed = math.ceil(count * (_POWER * (estimate - low) / (estimate - bound)) ** 2)
    return Gate(
        False,
        f"{found}. {count:,} {unit} are too few to rule out a value below {bound:g}; "
        f"about {needed:,} would do.",
        needed,
    )
