"""Plan an audit's sizes and chunks, and measure the bounds of undisturbed walking."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypedDict

from pydantic import TypeAdapter

from recaudit.arrays import concatenate_batches, select_rows
from recaudit.audit.config import AuditConfig
from recaudit.env.posture import SteadyStateBounds
from recaudit.env.protocol import WALK_S, Sizes
from recaudit.policy.directory import Policy
from recaudit.progress import Progress
from recaudit.records.audit import UNDISTURBED, Part, Plan
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.calibration import load_or_calibrate
from recaudit.scenarios.sampling import Stream, get_command_ranges, sample_episodes
from recaudit.store.cache import load_or_compute
from recaudit.store.runs import Run

TRAINING_DELAYS = (UNDISTURBED, 1, 3, 6, 9, 12, 15, 19, 25, 35)
"""Densest just after the push, when a guard has to act."""
TRAINING_PUSH = 1.3
"""A training set's pushes run from nothing to this multiple of the audit's largest."""

_WALKING = "walking.json"
_BOUNDS = TypeAdapter(SteadyStateBounds)

_CHUNK_BRANCHES_PER_ENV, _MAX_CHUNK_BRANCHES = 40, 200_000
"""The first keeps batches full after most branches merge or fall. The second bounds memory."""


class _UndisturbedRecord(TypedDict):
    tilt: float
    height: tuple[float, float]
    calm: SteadyStateBounds | None


def make_plan(
    policy: Policy, config: AuditConfig, runner: HostRunner, progress: Progress, run: Run
) -> Plan:
    """Return the plan of an audit that takes its own snapshots, calibrating any missing sizes."""
    fixed = (config.command, config.command_values) if config.command_values else config.command
    inputs = policy.identity, fixed, runner.compute.engine, version("recaudit")
    measure = partial(_measure_steady_state, runner, config)
    walking = load_or_compute(policy.path / _WALKING, inputs, measure, schema=_UndisturbedRecord)
    push, probe = config.push, config.probe
    calibrated = tuple(name for name, sizes in (("push", push), ("probe", probe)) if sizes is None)
    checkpointer = RolloutCheckpointer(run.get_scratch_directory())
    sizes = load_or_calibrate(policy, runner, checkpointer, progress, run.path, push, probe)
    return Plan(
        parts=_make_parts(config, sizes.push, runner.width),
        episode_seed=config.seed,
        probe=sizes.probe,
        calibrated=calibrated,
        walking_tilt=walking["tilt"],
        walking_height=tuple(walking["height"]),
        steady_state=walking["calm"] and _BOUNDS.validate_python(walking["calm"]),
    )


def make_rescoring_plan(source: Plan, config: AuditConfig, num_envs: int) -> Plan:
    """Return the plan of an audit that rescores the snapshots of `source`."""
    probe, parts = config.probe or source.probe, _make_parts(config, source.push, num_envs)
    calibrated = tuple(key for key in source.calibrated if key == "push" or probe == source.probe)
    return replace(source, parts=parts, probe=probe, calibrated=calibrated)


def _make_parts(config: AuditConfig, push: Sizes, num_envs: int) -> tuple[Part, ...]:
    chunk_branches = min(_CHUNK_BRANCHES_PER_ENV * num_envs, _MAX_CHUNK_BRANCHES)

    def make_part(first: int, count: int, delays: tuple[int, ...], branches: int) -> Part:
        chunk_count = -(-count // max(1, chunk_branches // (len(delays) * branches)))
        return Part(
            first_episode=first,
            episodes=count,
            delays=delays,
            branches=branches,
            push=push,
            chunk_episodes=-(-count // chunk_count),
        )

    delays = (UNDISTURBED,) * config.undisturbed + config.delays
    main = make_part(0, config.snapshots, delays, config.branches)
    if not config.training_snapshots:
        return (main,)
    episodes = -(-config.training_snapshots // len(TRAINING_DELAYS))
    training = make_part(config.snapshots, episodes, TRAINING_DELAYS, 1)
    return main, replace(training, push=(0.0, TRAINING_PUSH * push[1]), unsettled=True)


def _measure_steady_state(runner: HostRunner, config: AuditConfig) -> dict[str, Any]:
    """Return an `_UndisturbedRecord` of 1 s of 32 unpushed walks, or of one at a fixed command."""
    spec, robot = runner.env_spec, runner.robot
    ranges = get_command_ranges(spec, config.command, config.command_values)
    is_fixed = config.command is not None and all(low == high for low, high in ranges)
    walks = range(1 if is_fixed else 32)
    states = runner.reset_envs(sample_episodes(spec, 0, Stream.TRACKING, walks, ranges).command)
    states, history = runner.run(states.with_end_step(robot.to_steps(WALK_S[0]))), []
    for _ in range(robot.to_steps(1.0)):
        states = runner.run(states.with_end_step(states.step + 1))
        history.append(states)
    states = concatenate_batches(history)
    postures = select_rows(runner.compute_postures(states), states.is_up)
    if not len(postures.tilt):
        return {"tilt": 0.0, "height": [robot.start_height] * 2, "calm": None}
    return {
        "tilt": float(postures.tilt.max()),
        "height": [float(postures.height.min()), float(postures.height.max())],
        "calm": _BOUNDS.dump_python(SteadyStateBounds.from_postures(postures)),
    }
