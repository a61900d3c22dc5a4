"""Domain randomization settings: effects on hardware that a scene omits."""

from dataclasses import dataclass
from typing import Any

from recaudit.errors import RecauditError, check_count, check_number

type ValueRange = float | tuple[float, float]
"""A fixed value, or the range from which each episode samples one uniformly."""

NOISY_TERMS = ("joint_position", "joint_velocity", "angular_velocity", "gravity", "linear_velocity")
"""The observation terms that `noise_sizes` follows."""

RANGE_FIELDS = {
    "noise": ("noise", "", 0.0, 100.0),
    "latency_s": ("latency", " s", 0.0, 0.5),
    "payload": ("payload", "", 0.0, 2.0),
    "friction": ("friction", "", 0.01, 10.0),
    "motor_strength": ("motor strength", "", 0.01, 10.0),
    "kick_s": ("kick time", " s", 0.0, 2.0),
}
"""Each field that can be a range, with its display name, unit and limits."""


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The defaults are the scene as written. A fixed value is stored as a range with equal ends."""

    noise: ValueRange = 0.0
    """A multiple of `noise_sizes`."""
    noise_sizes: tuple[float, float, float, float, float] = (0.01, 1.5, 0.2, 0.0, 0.0)
    """Half the width of the uniform noise on joint angles (rad), joint speeds (rad/s), the gyro
    (rad/s), the gravity vector and the base's velocity (m/s). It is drawn anew at every step."""
    latency_s: ValueRange = 0.0
    """From an action to the motors."""
    payload: ValueRange = 0.0
    """At the base's centre of mass, as a fraction of the robot's mass."""
    friction: ValueRange = 1.0
    """A factor on the scene's sliding friction."""
    motor_strength: ValueRange = 1.0
    """A factor on every motor's torque and torque limit."""
    kick_s: ValueRange = 0.0
    """Above 0, a force on the base delivers each kick's impulse over this long."""
    pushes: int = 1
    """The number of pushes before the snapshot, each from the range of push sizes."""
    push_gap_s: float = 1.0
    """Between those pushes."""

    def __post_init__(self) -> None:
        for field, (name, unit, lowest, highest) in RANGE_FIELDS.items():
            low, high = self.get_range(field)
            for end in (low, high):
                check_number(name + (" in seconds" if unit else ""), end, lowest, highest)
            if low > high:
                raise RecauditError(
                    f"The {name} range {low:g} to {high:g} is reversed. Put the lower end first."
                )
            object.__setattr__(self, field, (low, high))
        sizes = tuple(self.noise_sizes)
        check_count("The number of noise sizes", len(sizes), len(NOISY_TERMS), len(NOISY_TERMS))
        for size in sizes:
            check_number("Each noise size", size, 0, 100)
        object.__setattr__(self, "noise_sizes", sizes)
        check_count("pushes", self.pushes, 1, 100)
        check_number("The gap between pushes in seconds", self.push_gap_s, 0.001, 60)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Conditions | None:
        """Read the conditions from a run's settings. None means nominal."""
        return cls(**stored) if (stored := settings.get("conditions")) else None

    def get_range(self, field: str) -> tuple[float, float]:
        """Return the bounds of one of `RANGE_FIELDS`."""
        value = getattr(self, field)
        low, high = value if isinstance(value, tuple | list) else (value, value)
        return float(low), float(high)

    @property
    def drawn(self) -> list[str]:
        """The fields that differ between episodes."""
        return [field for field in RANGE_FIELDS if len(set(self.get_range(field))) > 1]

    def describe(self) -> str:
        """Return a phrase that lists the non-default conditions."""
        parts = [
            f"{name} {' to '.join(f'{end:g}' for end in dict.fromkeys(self.get_range(field)))}{unit}"
            for field, (name, unit, _, _) in RANGE_FIELDS.items()
            if self.get_range(field) != Conditions().get_range(field)
        ]
        if self.pushes > 1:
            parts.append(f"{self.pushes} pushes {self.push_gap_s:g} s apart")
        return ", ".join(parts) or "nominal"


RANDOMIZED = Conditions(
    noise=(0.0, 1.0),
    noise_sizes=(0.01, 1.5, 0.2, 0.03, 0.05),
    latency_s=(0.0, 0.02),
    payload=(0.0, 0.12),
    friction=(0.7, 1.3),
    motor_strength=(0.9, 1.1),
)
"""The conditions of fine-tuning. Kicks stay instant, so that forces remain a held-out test."""

STRESSES = {
    "noise": Conditions(noise=1.0),
    "latency": Conditions(latency_s=0.02),
    "payload": Conditions(payload=0.1),
    "those three together": Conditions(noise=1.0, latency_s=0.02, payload=0.1),
    "slippery floor": Conditions(friction=0.5),
    "weak motors": Conditions(motor_strength=0.8),
    "forces": Conditions(kick_s=0.1),
    "three pushes": Conditions(pushes=3),
}
"""The conditions of the robustness sweep."""
