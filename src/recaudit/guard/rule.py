"""The rule by which a guard switches between the walker and the recovery policy."""

from typing import NamedTuple

import numpy as np

HOLD_STEPS = 15
"""The walker resumes after this many steps with a clear signal."""
CLEARANCE = 0.05
"""A signal is clear when it is this far below tau."""
EVERY_STEP = -1


class SwitchingRule(NamedTuple):
    """When a guard is red, and its action then. Changing a rule causes no recompilation."""

    tau: float = np.inf
    """Red when the signal exceeds this. The default is never."""
    clearance: float = CLEARANCE
    hold_steps: int = HOLD_STEPS
    check_at: int = EVERY_STEP
    """If set, evaluate only this many steps after the push and hold the verdict, as the paper does."""
    freeze_at_probe: bool = False
    """Hold the verdict from the step of the probe onwards."""
    slow: float = 0.0
    """If above 0, red keeps the walker, and each action retains this fraction of the previous one."""

    @classmethod
    def from_settings(cls, tau: float, check_at: int | None, stateless: bool) -> SwitchingRule:
        """Build the rule from an evaluation's settings."""
        when = EVERY_STEP if check_at is None else check_at
        return cls(tau=tau, check_at=when, hold_steps=0 if stateless else HOLD_STEPS)
