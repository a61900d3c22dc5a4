"""Sweep each command axis in both directions, and classify how the velocity responds."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

AXIS_UNITS = {"forward": "m/s", "sideways": "m/s", "yaw": "rad/s"}
AXES = tuple(AXIS_UNITS)
NOMINAL_COMMAND = (0.5, 0.0, 0.0)

MIN_GAIN = 0.25
"""An axis whose velocity changes by less than this fraction of its command is unresponsive."""
WEAK_GAIN = 0.5
MIN_JUDGED_SPEED = 0.25
"""m/s. Many policies stand still under a slower command, so a low speed there is no failure."""
_REVERSED_GAIN = -0.1
_MODERATE_AMPLITUDE = 0.5
_NOISE_FLOOR = np.array([0.08, 0.08, 0.15])
"""Per axis, the smallest difference between two mean velocities that counts as a response."""


class Sweep(NamedTuple):
    """Commands that differ only in `axis`, as row indices into the array of test commands."""

    axis: int
    rows: list[int]


@dataclass(frozen=True, kw_only=True)
class AxisResponse:
    """The response to one command axis, in the sweep where it was strongest."""

    axis: str
    unit: str
    status: Literal["tracks", "weak", "unresponsive", "reversed", "swapped", "falls"]
    commanded: tuple[float, float]
    """The lowest and highest command of the sweep under which the robot stayed up."""
    measured: tuple[float, float] | None = None
    """The mean velocity under each, along `driven_axis`. None if the status is `falls`."""
    gain: float | None = None
    """The change in `measured` over the change in `commanded`. Exact tracking gives 1."""
    driven_axis: str | None = None
    """The axis that responded. It differs from `axis` only if the status is `swapped`."""

    @property
    def is_miswired(self) -> bool:
        return self.status in ("reversed", "swapped")

    def describe(self) -> str:
        """Return the status with the commands and velocities that show it, as one clause."""
        commands = f"commands of {self.commanded[0]:zg} and {self.commanded[1]:zg} {self.unit}"
        if self.measured is None or self.driven_axis is None:
            return f"it falls under {self.axis} {commands}"
        verdict = {
            "tracks": "is tracked",
            "weak": "is tracked weakly",
            "unresponsive": "has little or no effect",
            "reversed": "is reversed",
            "swapped": f"is swapped with the {self.driven_axis} axis",
        }[self.status]
        low, high = self.measured
        unit = AXIS_UNITS[self.driven_axis]
        return (
            f"the {self.axis} command {verdict}: {commands} gave {self.driven_axis} velocities "
            f"of {low:z.2f} and {high:z.2f} {unit}"
        )


def plan_sweeps(
    ranges: Float[np.ndarray, "commands 2"],
) -> tuple[Float[np.ndarray, "envs commands"], list[Sweep]]:
    """Return the distinct test commands within `ranges`, nominal first, and their sweeps.

    Each axis is swept over its full range with the others at zero, which crosses any dead zone,
    and at a moderate amplitude around the nominal command, since some robots turn only in motion.
    Commands after `yaw` are held at the middle of their ranges.
    """
    (low, high), held = ranges[:3].T, ranges[3:].mean(axis=1)
    nominal, rest = (np.append(np.clip(each, low, high), held) for each in (NOMINAL_COMMAND, 0.0))
    rows, sweeps = {tuple(nominal): 0}, []
    for axis, full_range in enumerate(ranges[:3]):
        moderate = np.clip([-_MODERATE_AMPLITUDE, _MODERATE_AMPLITUDE], *full_range)
        for base, (start, stop) in ((rest, full_range), (nominal, moderate)):
            if start < stop:
                commands = np.tile(base, (3, 1))
                commands[:, axis] = start, rest[axis], stop
                sweeps.append(Sweep(axis, [rows.setdefault(tuple(c), len(rows)) for c in commands]))
    return np.array(list(rows)), sweeps


def classify_axes(
    commands: Float[np.ndarray, "envs commands"],
    velocity: Float[np.ndarray, "envs 3"],
    up: Bool[np.ndarray, " envs"],
    sweeps: list[Sweep],
) -> list[AxisResponse]:
    """Return the response of each swept axis, from the episodes that stayed `up`."""
    responses = []
    for axis in sorted({sweep.axis for sweep in sweeps}):
        axis_rows = [sweep.rows for sweep in sweeps if sweep.axis == axis]
        upright = [[row for row in rows if up[row]] for rows in axis_rows]
        if pairs := [(rows[0], rows[-1]) for rows in upright if len(set(rows)) > 1]:
            responses.append(_classify_axis(axis, commands[pairs, axis], velocity[pairs, :]))
        else:
            low, _, high = commands[axis_rows[-1], axis].tolist()
            name, unit = AXES[axis], AXIS_UNITS[AXES[axis]]
            responses.append(
                AxisResponse(axis=name, unit=unit, status="falls", commanded=(low, high))
            )
    return responses


def _classify_axis(
    axis: int, commanded: Float[np.ndarray, "sweeps 2"], measured: Float[np.ndarray, "sweeps 2 3"]
) -> AxisResponse:
    change = measured[:, 1] - measured[:, 0]
    gains = change / np.diff(commanded)
    significant = np.where(np.abs(change) > _NOISE_FLOOR, gains, 0.0)
    strongest = int(np.abs(gains[:, axis]).argmax())
    gain = gains[strongest, axis]
    cross_gains = np.abs(significant) * (np.arange(3) != axis)

    def build_response(status: Any, sweep: int = strongest, driven: int = axis) -> AxisResponse:
        return AxisResponse(
            axis=AXES[axis],
            unit=AXIS_UNITS[AXES[axis]],
            status=status,
            commanded=tuple(commanded[sweep].tolist()),
            measured=tuple(measured[sweep, :, driven].tolist()),
            gain=float(gains[sweep, driven]),
            driven_axis=AXES[driven],
        )

    if gain < MIN_GAIN and cross_gains.max() > max(MIN_GAIN, 2 * abs(gain)):
        return build_response("swapped", *divmod(int(cross_gains.argmax()), 3))
    if significant[strongest, axis] < _REVERSED_GAIN:
        return build_response("reversed")
    status = "tracks" if gain >= WEAK_GAIN else "weak" if gain >= MIN_GAIN else "unresponsive"
    return build_response(status)
