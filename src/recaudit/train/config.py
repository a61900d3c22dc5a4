"""Settings of the trainer."""

from dataclasses import dataclass

from recaudit.env.conditions import RANDOMIZED, Conditions
from recaudit.env.protocol import check_seed
from recaudit.errors import RecauditError, check_count, check_number


@dataclass(frozen=True, kw_only=True)
class PpoConfig:
    """PPO hyperparameters, named as in rsl_rl. They are not stored in `run.json`."""

    num_steps_per_env: int = 24
    num_learning_epochs: int = 4
    num_mini_batches: int = 8
    gamma: float = 0.985
    lam: float = 0.95
    clip_param: float = 0.2
    entropy_coef: float = 0.002
    max_grad_norm: float = 1.0
    desired_kl: float = 0.04
    """Target KL divergence per iteration. The policy's learning rate adapts to it."""
    learning_rate: float = 1e-3
    """Initial learning rate of the policy."""
    learning_rate_range: tuple[float, float] = (1e-6, 2e-3)
    critic_learning_rate: float = 1e-3
    critic_warmup_iterations: int = 0
    """Initial iterations in which only the critic is updated."""


FINE_TUNING_PPO = PpoConfig(learning_rate=3e-5, critic_warmup_iterations=8)
"""The warm-up keeps the advantages of an untrained critic from degrading a trained policy."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Settings shared by `train walk`, `train recovery` and `train shaped`."""

    steps: int = 6_500_000
    """Control steps to learn from, rounded up to whole iterations."""
    minutes: float | None = None
    """Wall-clock limit. If it is reached, the result depends on the machine's speed."""
    seed: int = 0
    batch_lanes: int = 1024
    """Environments per iteration, a multiple of 64. Each takes 24 steps."""

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1, 10**10)
        if self.minutes is not None:
            check_number("minutes", self.minutes, 0.001, 1e6)
        check_seed(self.seed)
        check_count("batch_lanes", self.batch_lanes, 64, 65_536)
        if self.batch_lanes % 64:
            raise RecauditError(f"batch_lanes must be a multiple of 64, not {self.batch_lanes}.")


@dataclass(frozen=True, kw_only=True)
class FineTuneConfig(TrainConfig):
    """Settings shared by the stages that start from a trained policy."""

    conditions: Conditions | None = RANDOMIZED
    """Sampled per episode, so that the policy does not overfit one set of model parameters."""
    coarse: bool = True
    """Whether to train at a timestep of up to 5 ms, if that preserves the policy's outcomes."""


@dataclass(frozen=True, kw_only=True)
class RecoveryConfig(FineTuneConfig):
    """Settings of `train recovery`."""

    """Settings of `train recovery`."""

    steps: int = 10_000_000
    fragile_below: float = 0.6
    """Episodes start from snapshots that scored below this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("fragile_below", self.fragile_below, 0, 1)


@dataclass(frozen=True, kw_only=True)
class ShapedConfig(FineTuneConfig):
    """Settings of `train shaped`."""

    """Settings of `train shaped`."""

    steps: int = 2_000_000
    weight: float = 1.0
    """Reward per second for a score of 1. At 0 this is the control: plain fine-tuning."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("weight", self.weight, 0, 100)


@dataclass(frozen=True, kw_only=True)
class StudentConfig(FineTuneConfig):
    """The distillation in one round of `harden`."""

    batch_lanes: int = 512
    """Environments per iteration, a multiple of 64. Each takes 64 steps."""
