"""Settings of `switch-eval` and `compare`."""

from dataclasses import dataclass

from recaudit.env.conditions import Conditions
from recaudit.env.protocol import (
    PushKind,
    Sizes,
    check_command,
    check_kind,
    check_seed,
    check_sizes,
    validate_command_values,
)
from recaudit.errors import check_choice, check_count, check_number

MAX_EPISODES = 50_000
MARGIN = 0.05
"""The loss of survival that the regression gate tolerates."""

EXPERIMENTS = {
    "controls": "the paper's slow-down and single check, and the controls for other explanations of a gain",
    "gap": "a random 0.1 to 2 s between the pushes",
    "walk-on": "whether saved robots walk at the command again within 5 s",
    "sizes": "a sweep over push size, and the size at which survival is 50%",
    "tau": "a sweep of tau against the delay of a single check",
    "conditions": "survival, the monitor's calibration and the gain under noise, latency and more",
}


@dataclass(frozen=True, kw_only=True)
class _EpisodeConfig:
    episodes: int = 1000
    push: Sizes | None = None
    """Default: the first policy's calibrated sizes, or those of its monitor's audit."""
    probe: Sizes | None = None
    command: tuple[float, float, float] | None = None
    command_values: dict[str, float] | None = None
    """Fixed values of any commands, by name. The others are drawn from the policy's ranges."""
    conditions: Conditions | None = None
    """Default: the scene as written. Sizes are calibrated, and tau is chosen, without them."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("episodes", self.episodes, 1, MAX_EPISODES)
        check_sizes("push", self.push)
        check_sizes("probe", self.probe)
        check_command(self.command)
        command_values = validate_command_values(self.command_values, self.command)
        object.__setattr__(self, "command_values", command_values)
        check_seed(self.seed)


@dataclass(frozen=True, kw_only=True)
class CompareConfig(_EpisodeConfig):
    """The matched episodes of a comparison."""

    kind: PushKind = PushKind()
    across_conditions: bool = False
    """Whether to compare them again under each of a fixed set of conditions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_kind(self.kind, self.conditions)


@dataclass(frozen=True, kw_only=True)
class SwitchConfig(_EpisodeConfig):
    """The episodes, switching rule and experiments of an evaluation."""

    scale: float = 1.0
    """A factor on both push sizes."""
    tau: float | None = None
    """Red above this fragility. Default: the stored one, or else chosen on other episodes."""
    needless_cap: float = 0.01
    """The fraction of unperturbed time that a chosen tau may spend in recovery."""
    check_at: int | None = None
    """Evaluate the monitor only once, this many steps after the push. Default: at every step."""
    stateless: bool = False
    """Switch without hysteresis, as the exported stateless guard does."""
    experiments: tuple[str, ...] = ()
    """Further experiments, from `EXPERIMENTS`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("scale", self.scale, 0, 1000)
        if self.tau is not None:
            check_number("tau", self.tau, 0, 1)
        check_number("The cap on needless switching", self.needless_cap, 0, 1)
        if self.check_at is not None:
            check_count("check-at", self.check_at, 0, 10_000)
        for name in self.experiments:
            check_choice("experiment", name, (*EXPERIMENTS, "all"))
        chosen = tuple(name for name in EXPERIMENTS if {name, "all"} & set(self.experiments))
        object.__setattr__(self, "experiments", chosen)
