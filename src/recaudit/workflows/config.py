"""Settings of `run` and `harden`."""

from dataclasses import dataclass

from recaudit.env.protocol import PushKind, Sizes, check_seed, check_sizes
from recaudit.errors import check_number

MAX_BUDGET_MINUTES = 10_000


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The time budget and the pushes of `run_pipeline`."""

    budget_minutes: float = 30.0
    """The total over all stages and invocations. Training gets the remainder."""
    push: Sizes | None = None
    """Default: calibrated for the policy."""
    probe: Sizes | None = None
    kind: PushKind = PushKind()
    seed: int = 0

    def __post_init__(self) -> None:
        check_number("The budget in minutes", self.budget_minutes, 0.1, MAX_BUDGET_MINUTES)
        check_sizes("push", self.push)
        check_sizes("probe", self.probe)
        check_seed(self.seed)

    def derive_seed(self, offset: int) -> int:
        """Return a seed for a stage whose episodes must differ from those of other `offset`s."""
        return (self.seed + 1_000_003 * offset) % 2**32


@dataclass(frozen=True, kw_only=True)
class HardenConfig(RunConfig):
    """The time budget, the pushes and the tracking margin of `harden_policy`."""

    budget_minutes: float = 45.0
    tracking_margin: float = 0.02
    """The maximum increase of the planar tracking error, in m/s."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("The tracking margin", self.tracking_margin, 0, 10)
