"""Settings of an audit."""

from dataclasses import dataclass

from recaudit.audit.tolerance import compute_max_branches
from recaudit.env.conditions import Conditions
from recaudit.env.protocol import (
    DELAY_STEPS,
    HORIZON_S,
    PushKind,
    Sizes,
    check_command,
    check_kind,
    check_seed,
    check_sizes,
    validate_command_values,
)
from recaudit.errors import RecauditError, check_choice, check_count, check_number

SAMPLINGS = ("lattice", "random")
MAX_SNAPSHOTS = 10_000_000
MAX_BRANCHES = 100_000
MAX_TOTAL_BRANCHES = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    """What is scored, and how."""

    snapshots: int = 100
    """Per delay. Each comes from an episode of its own."""
    branches: int = 50
    """Probed rollouts per snapshot."""
    tolerance: float | None = None
    """Target standard error per score. It sets `branches`; scores near 0 or 1 get fewer probes."""
    full_horizon: bool = False
    """Whether every branch runs to the horizon. By default, steady-state ones merge without bias."""
    delays: tuple[int, ...] = (DELAY_STEPS,)
    """Control steps between the push and the snapshot. Each episode gives one snapshot per delay."""
    undisturbed: bool = False
    """Whether each episode also gives a snapshot from before its push."""
    horizon_s: float = HORIZON_S
    push: Sizes | None = None
    """In the unit of `kind`. Default: calibrated for the policy."""
    probe: Sizes | None = None
    kind: PushKind = PushKind()
    conditions: Conditions | None = None
    """Default: the scene as written. Sizes are calibrated without them."""
    command: tuple[float, float, float] | None = None
    """Forward and sideways m/s, and yaw rad/s. Default: drawn from the policy's ranges."""
    command_values: dict[str, float] | None = None
    """Fixed values of any commands, by name. The others are drawn from the policy's ranges."""
    sampling: str = "lattice"
    """`random` draws each probe independently, as the paper does."""
    training_snapshots: int = 0
    """Additional one-branch snapshots, at many delays and push sizes, to train a monitor."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("snapshots", self.snapshots, 1, MAX_SNAPSHOTS)
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, 0.002, 0.5)
            branches = compute_max_branches(self.tolerance, self.has_lattice_gain)
            object.__setattr__(self, "branches", branches)
        check_count("branches", self.branches, 1, MAX_BRANCHES)
        check_count("training snapshots", self.training_snapshots, 0, MAX_SNAPSHOTS)
        check_count("The number of delays", len(self.delays), 1, 1000)
        for delay in self.delays:
            check_count("delay", delay, 0, 10_000)
        object.__setattr__(self, "delays", tuple(sorted(set(self.delays))))
        check_number("horizon", self.horizon_s, 0.001, 600)
        check_sizes("push", self.push)
        check_sizes("probe", self.probe)
        check_command(self.command)
        command_values = validate_command_values(self.command_values, self.command)
        object.__setattr__(self, "command_values", command_values)
        check_kind(self.kind, self.conditions)
        check_choice("sampling", self.sampling, SAMPLINGS)
        check_seed(self.seed)
        per_episode = len(self.delays) + self.undisturbed
        check_count("snapshots times delays", self.snapshots * per_episode, 1, MAX_SNAPSHOTS)
        check_count("branches times delays", self.branches * per_episode, 1, MAX_BRANCHES)
        if (total := self.snapshots * per_episode * self.branches) > MAX_TOTAL_BRANCHES:
            raise RecauditError(
                f"The audit has {total:,} branches, and the limit is {MAX_TOTAL_BRANCHES:,}. "
                "Reduce snapshots or branches."
            )

    @property
    def has_lattice_gain(self) -> bool:
        """Whether lattice sampling reduces the variance. Sensor noise removes that gain."""
        noisy = self.conditions is not None and self.conditions.get_range("noise")[1] > 0
        return self.sampling == "lattice" and not noisy


TRAINING_SET = AuditConfig(snapshots=500, training_snapshots=120_000)
"""A good set for `distill`: 500 held-out snapshots of 50 branches, and many more to learn from."""

RECOVERY_SET = AuditConfig(snapshots=20, training_snapshots=5000)
"""Enough fragile states for `train recovery` to start from."""
