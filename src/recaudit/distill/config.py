"""Settings of `distill`."""

from dataclasses import dataclass

from recaudit.env.protocol import check_seed
from recaudit.errors import check_count

MAX_SNAPSHOTS = 2_000_000
"""Limit on the total of all audits, whose observations are held in memory."""


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    """The size, inputs and seed of a monitor."""

    parameters: int = 16_500
    """Maximum parameter count. The hidden layers are as wide as it allows."""
    history: bool = True
    """Allow past observations as inputs if they reduce the error. A stateless guard has none."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("parameters", self.parameters, 1_000, 1_000_000)
        check_seed(self.seed)
