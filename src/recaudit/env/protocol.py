"""The constants of the method, and the kinds of push."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from recaudit.env.conditions import Conditions
from recaudit.errors import RecauditError, check_count, check_number

DELAY_STEPS = 15
"""Control steps between the push and the snapshot."""
HORIZON_S = 3.0
"""The time for which a robot must stay up after the probe."""
WALK_S = (2.0, 6.0)
"""The range of the walking time before the push."""
FRAGILE_BELOW = 0.75
"""Below this score, a snapshot falls five times as often as the undisturbed walker."""

MAX_SIZE = 1e15
"""Above any physical value, and within float32."""

type Sizes = tuple[float, float]
"""The range from which the size of a push is sampled uniformly."""


@dataclass(frozen=True, kw_only=True)
class PushKind:
    """A kick that is added to the base's velocity or, given a duration, a force on a body."""

    duration_s: float | None = None
    body: str | None = None
    """The body that a force acts on, at its centre of mass. Default: the base."""

    def __post_init__(self) -> None:
        if self.duration_s is not None:
            check_number("A force's duration in seconds", self.duration_s, 0.001, 10)
        elif self.body is not None:
            raise RecauditError("A kick always acts on the base. For a force, give a duration too.")

    @property
    def unit(self) -> str:
        return "m/s" if self.duration_s is None else "N"

    def describe(self, base: str) -> str:
        """Return the kind, unit, body and frame as one phrase."""
        if self.duration_s is None:
            return f"kicks in m/s added to the velocity of '{base}', horizontal in the world frame"
        return (
            f"forces in N for {self.duration_s:g} s on the centre of mass of "
            f"'{self.body or base}', horizontal in the world frame"
        )


def check_kind(kind: PushKind, conditions: Conditions | None) -> None:
    """Raise if `conditions` sets `kick_s` for pushes that are already forces."""
    if kind.duration_s is not None and conditions is not None and conditions.get_range("kick_s")[1]:
        raise RecauditError(
            "These pushes are forces, so there is no kick to spread. Leave out --kick-time."
        )


def check_sizes(name: str, sizes: Sizes | None) -> None:
    """Raise if `sizes` is negative, not finite or reversed."""
    if sizes is None:
        return
    for size in sizes:
        check_number(f"Each end of {name}", size, 0, MAX_SIZE)
    if sizes[0] > sizes[1]:
        raise RecauditError(
            f"The {name} range {sizes[0]:g} to {sizes[1]:g} is reversed. Put the lower end first."
        )


def check_command(command: tuple[float, float, float] | None) -> None:
    """Raise if a component of `command` is outside [-100, 100]."""
    for value in command or ():
        check_number("Each part of command", value, -100, 100)


def validate_command_values(
    command_values: Mapping[str, float] | None, command: tuple[float, float, float] | None = None
) -> dict[str, float] | None:
    """Return `command_values` as floats, or None if empty. Raise if `command` sets one of them."""
    for name, value in (command_values or {}).items():
        check_number(f"The value of the command {name!r}", value, -MAX_SIZE, MAX_SIZE)
        if name in ("forward", "sideways", "yaw"):
            check_command((value, 0, 0))
            if command is not None:
                raise RecauditError(f"--command and --command-value both set {name}. Give one.")
    return {name: float(value) for name, value in sorted((command_values or {}).items())} or None


def make_settings(config: Any) -> dict[str, Any]:
    """Return the fields of `config` to store. An unset `command_values` does not enter the hash."""
    return {k: v for k, v in asdict(config).items() if k != "command_values" or v is not None}


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0, 2**32 - 1)
