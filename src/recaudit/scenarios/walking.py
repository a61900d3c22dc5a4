"""Unpushed walking: whether a policy walks at all, and how well it tracks commands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Bool, Float

from recaudit.env.conditions import Conditions
from recaudit.env.protocol import Sizes
from recaudit.env.state import EnvState, Status
from recaudit.errors import RecauditError
from recaudit.policy.directory import EnvSpec
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.diagnosis import explain_fall, find_touched_obstacles
from recaudit.scenarios.sampling import Stream, get_command_ranges, sample_episodes
from recaudit.scenarios.screening import format_values, screen_further_commands
from recaudit.scenarios.steering import (
    MIN_GAIN,
    MIN_JUDGED_SPEED,
    AxisResponse,
    Sweep,
    classify_axes,
    plan_sweeps,
)
from recaudit.scenarios.tracking import VelocityMeasurement, measure_velocities
from recaudit.text import format_names

WALK_TEST_S = 10.0
SWEEP_SETTLE_S, SWEEP_WINDOW_S = 2.0, 3.0
TRACKING_WINDOW_S = 2.0
TRACKING_COMMANDS = 64

_MAX_CANDIDATES = 3
"""The number of values of the further commands at which the walk test is tried."""
_MAX_YAW_ERROR = 0.4
"""rad/s. A robot that veers faster ends a 10 s walk less than half its path from the start."""

LIKELY_CAUSES = (
    "Likely causes: joints in another order than in training, a wrong default pose, action scale "
    "or gains, observation terms in another order or scale, or a wrong control period. "
    "`recaudit check POLICY --trace FILE` finds which."
)


@dataclass(frozen=True, kw_only=True)
class WalkTest:
    """Ten seconds under the nominal command and a sweep of each command axis, with no push."""

    speed: float
    """The nominal planar speed: 0.5 m/s forward, or the nearest command in the policy's ranges."""
    distance_m: float
    """Progress in the commanded direction, in the robot's heading frame."""
    seconds: float
    status: Status
    axes: tuple[AxisResponse, ...] = ()
    """One for each command axis whose range is more than a point."""
    obstacles: tuple[str, ...] = ()
    """The names of those that any episode touched."""
    failure: str | None = None
    """What was observed, and its explanation. None if the test passed."""
    findings: tuple[str, ...] = ()
    """Observations that do not fail the test."""
    held_commands: dict[str, float] = field(default_factory=dict)
    """The value of each command after `yaw` during the test."""

    @property
    def walks(self) -> bool:
        return self.failure is None

    def describe(self) -> str:
        """Return the outcome, with the explanation of a failure and without a final period."""
        if self.failure is not None:
            return self.failure.removesuffix(".")
        held = f" with {format_values(self.held_commands)}" if self.held_commands else ""
        if not self.speed:
            return f"it stayed up for {self.seconds:g} s{held}"
        expected_m = self.speed * WALK_TEST_S
        return (
            f"it covered {self.distance_m:z.2f} of {expected_m:.3g} m in {self.seconds:g} s{held}"
        )


def run_walk_test(
    runner: HostRunner,
    command: Sequence[float] | None = None,
    command_values: Mapping[str, float] | None = None,
) -> WalkTest:
    """Run the policy unpushed across its command ranges, or with those fixed that are given.

    Commands after `yaw` are held at values under which it walks, since a policy may walk in only
    a part of their ranges. The other values give findings.
    """
    env_spec = runner.env_spec
    ranges = np.array(get_command_ranges(env_spec, command, command_values))
    if not (names := env_spec.description.commands.further_names):
        return _run_sweeps(runner, ranges)
    screening = screen_further_commands(runner, ranges)
    candidates = list(screening.candidates[:_MAX_CANDIDATES])
    if (own_ranges := env_spec.command_ranges[3:]).tolist() != ranges[3:].tolist():
        unfixed = screen_further_commands(runner, np.vstack([ranges[:3], own_ranges]))
        candidates += list(unfixed.candidates[:_MAX_CANDIDATES])
    tests = []
    for values in candidates:
        test = _run_sweeps(runner, np.vstack([ranges[:3], np.column_stack([values, values])]))
        tests.append(replace(test, held_commands=dict(zip(names, values.tolist(), strict=True))))
        if tests[-1].walks or any(axis.is_miswired for axis in tests[0].axes):
            break
    test = tests[-1] if tests[-1].walks else tests[0]
    findings = (*test.findings, *screening.findings) if test.walks else ()
    return replace(test, failure=screening.failure or test.failure, findings=findings)


def _run_sweeps(runner: HostRunner, ranges: Float[np.ndarray, "commands 2"]) -> WalkTest:
    commands, sweeps = plan_sweeps(ranges)
    is_nominal = np.arange(len(commands)) == 0
    velocity, end = run_walk_episodes(runner, commands, is_nominal)
    return evaluate_walk_episodes(runner, commands, sweeps, velocity, end)


def run_walk_episodes(
    runner: HostRunner,
    commands: Float[np.ndarray, "envs commands"],
    is_nominal: Bool[np.ndarray, " envs"],
) -> VelocityMeasurement:
    """Measure the velocity under each command, and run the nominal ones on to `WALK_TEST_S`."""
    velocity, end = measure_velocities(runner, commands, SWEEP_SETTLE_S, SWEEP_WINDOW_S)
    end_step = is_nominal * runner.robot.to_steps(WALK_TEST_S)
    return VelocityMeasurement(velocity, runner.run(end.with_end_step(end_step)))


def evaluate_walk_episodes(
    runner: HostRunner,
    commands: Float[np.ndarray, "envs commands"],
    sweeps: list[Sweep],
    velocity: Float[np.ndarray, "envs 3"],
    end: EnvState,
) -> WalkTest:
    """Judge the episodes that `plan_sweeps` planned, from their mean `velocity` and `end` state."""
    env_spec, status = runner.env_spec, Status(end.status[0])
    seconds = int(end.step[0]) * env_spec.robot.control_s
    speed = float(np.linalg.norm(commands[0, :2]))
    distance_m = float(end.odometer_b[0] @ commands[0, :2]) / (speed or 1)
    touched = find_touched_obstacles(runner, end)
    obstacles = tuple(dict.fromkeys(name for names in touched for name in names))
    axes = classify_axes(commands, velocity, end.is_up, sweeps)
    term_kinds = {term.kind for term in env_spec.description.observation.terms}
    # A controller class has no terms, and receives the command itself.
    observes_command = not term_kinds or bool(term_kinds & {"command", "custom"})
    nominal = f"under the command {_format_command(commands[0])}"

    def format_failure(observation: str, cause: str | None = None) -> str:
        if names := touched[0]:
            cause = (
                f"It touched {'an obstacle' if len(names) == 1 else 'obstacles'}: "
                f"{format_names(names)}. Import the policy again with --set mjcf.obstacles=remove."
            )
        return f"{observation}. {cause or LIKELY_CAUSES}"

    failure = None
    if status != Status.UP:
        event = "fell" if status == Status.FELL else "diverged"
        cause = explain_fall(env_spec, seconds)
        failure = format_failure(f"it {event} after {seconds:.2f} s {nominal}", cause)
    elif touched[0] and distance_m < speed * WALK_TEST_S / 2 and speed >= MIN_JUDGED_SPEED:
        covered = f"{distance_m:z.2f} of {speed * WALK_TEST_S:.3g} m"
        failure = format_failure(f"it covered only {covered} {nominal}")
    elif miswired := [axis.describe() for axis in axes if axis.is_miswired]:
        cause = "Correct the command term's scale or select, or narrow [commands] in policy.toml."
        failure = f"{'; '.join(miswired)}. {cause}"
    elif not obstacles and (fallen := [axis.describe() for axis in axes if axis.status == "falls"]):
        cause = f"Narrow [commands] in policy.toml to the ranges of training. {LIKELY_CAUSES}"
        failure = f"{'; '.join(fallen)}. {cause}"
    elif observes_command and (low_speed := _describe_low_speed(commands, velocity, end)):
        cause = (
            "It stays up, but its speed is too low. Set [commands] in policy.toml to the ranges "
            "of training, and check the command term's scale."
        )
        failure = format_failure(low_speed, cause)
    elif speed >= MIN_JUDGED_SPEED and abs(velocity[0, 2]) > abs(commands[0, 2]) + _MAX_YAW_ERROR:
        failure = format_failure(f"it veers at {velocity[0, 2]:.2f} rad/s {nominal}")
    return WalkTest(
        speed=speed,
        distance_m=distance_m,
        seconds=seconds,
        status=status,
        axes=tuple(axes),
        obstacles=obstacles,
        failure=failure,
        findings=() if failure else _collect_findings(commands[~end.is_up, :3], axes, obstacles),
    )


def _describe_low_speed(commands: np.ndarray, velocity: np.ndarray, end: EnvState) -> str | None:
    """Describe the best episode in the nominal direction, if its speed is below `MIN_GAIN`."""
    planar = commands[:, :2]
    speeds = np.linalg.norm(planar, axis=1)
    # Without a nominal direction, as when only backward commands exist, every direction counts.
    aligned = np.isclose(planar @ planar[0], speeds * speeds[0])
    rows = np.flatnonzero(end.is_up & aligned & (speeds >= MIN_JUDGED_SPEED))
    achieved = np.sum(velocity[rows, :2] * planar[rows], axis=1) / speeds[rows]
    if not len(rows) or (achieved >= MIN_GAIN * speeds[rows]).any():
        return None
    command = _format_command(commands[rows[achieved.argmax()]])
    return f"its best speed was {achieved.max():z.2f} m/s, under the command {command}"


def _collect_findings(
    fall_commands: np.ndarray, axes: Sequence[AxisResponse], obstacles: Sequence[str]
) -> tuple[str, ...]:
    findings = [f"Unpushed, {x.describe()}." for x in axes if x.status in ("weak", "unresponsive")]
    if obstacles:
        findings.append(f"Unpushed, it touched these obstacles: {format_names(obstacles)}.")
    if len(fall_commands):
        findings.append(
            "Unpushed, it fell under the commands (forward, sideways, yaw) "
            f"{format_names([*map(_format_command, fall_commands)])}. An audit scores such episodes 0."
        )
    return tuple(findings)


def _format_command(command: np.ndarray) -> str:
    return f"({', '.join(f'{value:zg}' for value in command)})"


def select_further_values(
    env_spec: EnvSpec, command_values: Mapping[str, float] | None
) -> dict[str, float]:
    """Return those of `command_values` that name one of the policy's commands after `yaw`."""
    names = env_spec.description.commands.further_names
    return {name: value for name, value in (command_values or {}).items() if name in names}


def require_walking(
    runner: HostRunner, name: str, command_values: Mapping[str, float] | None = None
) -> None:
    """Raise `RecauditError` if the policy called `name` fails the walk test."""
    further_values = select_further_values(runner.env_spec, command_values)
    if not (test := run_walk_test(runner, None, further_values)).walks:
        raise RecauditError(f"'{name}' does not walk unpushed: {test.describe()}.")


def get_command_count(episodes: int) -> int:
    """Return the number of tracking commands that costs about a seventh of `episodes`."""
    return int(np.clip(episodes // 4, TRACKING_COMMANDS, 8 * TRACKING_COMMANDS))


def measure_velocity_errors(
    runner: HostRunner,
    seed: int,
    conditions: Conditions | None,
    command_count: int,
    ranges: tuple[Sizes, ...] | None = None,
) -> Float[np.ndarray, "commands 3"]:
    """Return mean achieved minus commanded velocity, over 2 s after 2 s of settling."""
    indices, window_s = range(command_count), TRACKING_WINDOW_S
    walks = sample_episodes(runner.env_spec, seed, Stream.TRACKING, indices, ranges, conditions)
    velocity, _ = measure_velocities(runner, walks.command, window_s, window_s, walks.domain_params)
    return velocity - walks.command[:, :3]


def measure_tracking_errors(
    runner: HostRunner,
    seed: int = 0,
    conditions: Conditions | None = None,
    commands: int = TRACKING_COMMANDS,
) -> Float[np.ndarray, " commands"]:
    """Return the norm of the planar velocity error under each sampled command, in m/s."""
    errors = measure_velocity_errors(runner, seed, conditions, commands)
    return np.linalg.norm(errors[:, :2].astype(np.float32), axis=1)
