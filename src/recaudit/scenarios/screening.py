"""Test the commands after `yaw` without pushes: where the robot walks, falls or crouches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from recaudit.arrays import select_rows
from recaudit.env.state import EnvState, Status
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.diagnosis import is_base_in_contact
from recaudit.scenarios.steering import MIN_GAIN, MIN_JUDGED_SPEED, NOMINAL_COMMAND
from recaudit.scenarios.tracking import measure_velocities
from recaudit.text import format_names

_SETTLE_S, _WINDOW_S = 2.0, 3.0
_DURATION_S = 10.0
"""Longer than an episode of an audit, since a policy may follow a posture command slowly."""
_CROUCH_TEST_S = 3.0
"""The time for which an episode continues after its fall, to tell a crouch from a collapse."""
_MIN_CROUCH_FRACTION = 0.15
"""Of the start height. A lower base has collapsed, even if it has no collision geom."""
_FALL_MARGIN_FRACTION = 0.1
"""Of the start height. A base this near to the fall height crosses it in an ordinary recovery."""
_ERROR_TOLERANCE = 0.1
"""m/s. Candidates whose tracking error is within this of the smallest keep their order."""


class Screening(NamedTuple):
    """The result of standing and walking at the middle and the ends of each further command."""

    candidates: Float[np.ndarray, "candidates further_commands"]
    """The values that were tested, those with the best velocity tracking first."""
    findings: tuple[str, ...]
    failure: str | None
    """Set if the fall rule ends an upright crouch, which an audit would score 0."""


def plan_candidates(
    ranges: Float[np.ndarray, "further_commands 2"],
) -> Float[np.ndarray, "candidates further_commands"]:
    """Return the middle of `ranges`, then each command's high and low end with the others there."""
    middle = ranges.mean(axis=1)
    is_varied = np.eye(len(ranges), dtype=bool)
    ends = [np.where(mask, ranges[:, end], middle) for mask in is_varied for end in (1, 0)]
    return np.array(list(dict.fromkeys(map(tuple, (middle, *ends)))))


def screen_further_commands(
    runner: HostRunner, ranges: Float[np.ndarray, "commands 2"]
) -> Screening:
    """Run each candidate within `ranges` under the nominal velocity command, and at rest."""
    candidates = plan_candidates(ranges[3:])
    nominal, rest = (np.clip(command, *ranges[:3].T) for command in (NOMINAL_COMMAND, 0.0))
    commands = np.array([[*planar, *each] for planar in (nominal, rest) for each in candidates])
    velocity, end = measure_velocities(runner, commands, _SETTLE_S, _WINDOW_S)
    end = runner.run(end.with_end_step(runner.robot.to_steps(_DURATION_S)))
    heights = np.where(end.is_up, runner.compute_postures(end).height, np.nan)
    if (fell := end.status == Status.FELL).any():
        heights[fell] = _measure_crouch_heights(runner, select_rows(end, fell))

    count, speed = len(candidates), np.linalg.norm(nominal[:2])
    is_up, heights = end.is_up.reshape(2, count), heights.reshape(2, count)
    errors = np.where(is_up[0], np.linalg.norm(velocity[:count] - nominal, axis=1), np.inf)
    order = np.argsort(np.maximum(errors, errors.min() + _ERROR_TOLERANCE), kind="stable")
    is_slow = velocity[:count, :2] @ nominal[:2] < MIN_GAIN * speed**2
    description, start_height = runner.env_spec.description, runner.robot.start_height
    labels = _format_candidates(description.commands.further_names, candidates)

    def format_labels(mask: np.ndarray) -> str:
        return format_names([labels[index] for index in np.flatnonzero(mask)])

    findings, failure = [], None
    if (falls := np.isnan(heights).any(axis=0)).any():
        findings.append(
            f"Unpushed, it fell under {format_labels(falls)}. An audit scores such episodes 0."
        )
    if speed >= MIN_JUDGED_SPEED and (stalls := is_up[0] & is_slow).any():
        findings.append(
            f"Unpushed, it does not walk under {format_labels(stalls)}: its speed is below "
            f"{MIN_GAIN:.0%} of the commanded {speed:g} m/s."
        )
    fall_height = description.fall.height_share * start_height
    is_low = heights < fall_height + _FALL_MARGIN_FRACTION * start_height
    is_ended = ~is_up & ~np.isnan(heights)
    if (crouches := is_low | is_ended).any():
        lowest = heights[crouches].min()
        crouch = f"under {format_labels(crouches.any(axis=0))} it crouches to {lowest:.2f} m"
        advice = (
            f"If that posture is intended, set fall.height_share = {lowest / start_height / 2:.2f} "
            "in policy.toml, for half of its height. Otherwise narrow [commands], or "
            "give --command-value NAME=VALUE."
        )
        if is_ended.any():
            failure = (
                f"{crouch} and stays upright, but the fall rule ends an episode below "
                f"{fall_height:.2f} m. {advice}"
            )
        else:
            findings.append(
                f"Unpushed, {crouch}, near the fall height of {fall_height:.2f} m. A small drop "
                f"then counts as a fall, so those scores are a lower bound. {advice}"
            )
    return Screening(candidates[order], tuple(findings), failure)


def _measure_crouch_heights(runner: HostRunner, fallen: EnvState) -> Float[np.ndarray, " envs"]:
    """Continue `fallen` without the height rule. Return the lowest height, or NaN for a collapse."""
    robot, max_tilt = runner.robot, np.radians(runner.env_spec.description.fall.tilt_deg)
    states, heights = fallen, np.full(len(fallen.step), np.inf)
    for _ in range(robot.to_steps(_CROUCH_TEST_S)):
        postures = runner.compute_postures(states)
        is_upright = (postures.tilt < max_tilt) & (states.status != Status.DIVERGED)
        is_upright &= postures.height > _MIN_CROUCH_FRACTION * robot.start_height
        heights = np.where(is_upright, np.minimum(heights, postures.height), np.nan)
        if (has_collapsed := np.isnan(heights)).all():
            break
        status = np.where(has_collapsed, Status.FELL, Status.UP).astype(states.status.dtype)
        states = runner.run(states._replace(status=status).with_end_step(states.step + 1))
    return np.where([is_base_in_contact(robot, q) for q in states.physics.qpos], np.nan, heights)


def format_values(command_values: Mapping[str, float]) -> str:
    """Return the values as `NAME=VALUE` words."""
    return " ".join(f"{name}={value:zg}" for name, value in command_values.items())


def _format_candidates(names: Sequence[str], candidates: np.ndarray) -> list[str]:
    """Label each candidate by the value in which it differs from the first, the middle."""
    middle, *ends = candidates
    indices = [int(np.argmax(end != middle)) for end in ends]
    labels = [format_values({names[i]: end[i]}) for i, end in zip(indices, ends, strict=True)]
    return [format_values(dict(zip(names, middle, strict=True))), *labels]
