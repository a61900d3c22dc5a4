"""The training stage of a `harden` round: distill a guard into a copy of its walker's network."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from recaudit.engines.config import Compute
from recaudit.engines.factory import resolve_compute
from recaudit.guard.monitor import Monitor
from recaudit.networks.network import Weights
from recaudit.policy.directory import Policy
from recaudit.progress import Progress, ignore_progress
from recaudit.records.audit import AuditFolder
from recaudit.rollout.runner import HostRunner
from recaudit.store.files import read_arrays, write_arrays
from recaudit.store.keys import flatten_tree, unflatten_tree
from recaudit.store.runs import begin_run
from recaudit.train.config import StudentConfig
from recaudit.train.curve import Curve, append_curve_row, extract_curve
from recaudit.train.imitation import ROLLOUT_STEPS, Imitation, ImitationState
from recaudit.train.stage import CHECKPOINT, TrainResult, finish_training
from recaudit.train.tasks import make_fine_tuning_task
from recaudit.train.timestep import select_training_timestep
from recaudit.train.trainer import CHECKPOINT_EVERY_S

_INTERPOLATION_FRACTIONS = (0.85, 0.7, 0.5)
"""The fractions of the change in the weights to retain, if no checkpoint keeps tracking."""


def train_student(
    walker: Policy,
    recovery: Policy,
    monitor: Monitor,
    audit: Path,
    config: StudentConfig = StudentConfig(),
    *,
    initial: Policy | None = None,
    keeps_tracking: Callable[[HostRunner], bool] = lambda runner: True,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> TrainResult:
    """Train a network with the graph of `walker` to imitate its guard, and write it as a policy.

    Args:
        walker: The original policy.
        recovery: The guard's recovery policy.
        monitor: The guard's monitor.
        audit: An audit that gives the kind and sizes of the pushes.
        config: How long to train.
        initial: The student of an earlier round to start from. Default: `walker`.
        keeps_tracking: Tests the runner of a checkpoint. The first that passes is written.
        out: The new policy directory. The same call resumes it, with an empty replay buffer.
        compute: The engine.
        progress: Progress callback.
    """
    audited, initial = AuditFolder.open(audit), initial or walker
    compute, name = resolve_compute(compute, walker.robot.model), f"{walker.name}-hardened"
    settings = {
        **asdict(config),
        "policy": walker.identity,
        "recovery": recovery.identity,
        "monitor": monitor.fingerprint,
        "initial": initial.identity,
        "audit": audited.run.digest,
        "engine": compute.engine,
    }
    with begin_run(out, "round", settings, name) as run:
        if run.finished:
            return run.read_result(TrainResult)
        task = make_fine_tuning_task(audited.kind, audited.plan.push[1], audited.plan.probe[1])
        task, simulated = replace(task, conditions=config.conditions), walker
        if config.coarse:
            progress("Choosing the physics step")
            simulated = select_training_timestep(walker, compute, task.kind, task.max_push)
        progress("Compiling")
        imitation = Imitation(simulated, recovery.network, monitor.network, task, compute)
        state = imitation.init_state(initial.network.weights, config.batch_lanes, config.seed)
        state, curve = _run_iterations(imitation, state, config, run.path / CHECKPOINT, progress)
        progress("Selecting a checkpoint")
        runner = HostRunner.from_policy(walker, compute)
        candidates = list_candidates(state.recent_weights, walker.network.weights)
        passing = (each for each in candidates if keeps_tracking(runner.with_params(each)))
        model = walker.network.with_weights(next(passing, candidates[0]))
        walker.save_with(model, run.path, name)
        return finish_training(run, simulated, curve, compute, progress)


def list_candidates(recent_weights: tuple[Weights, ...], original: Weights) -> list[Weights]:
    """Return `recent_weights`, then interpolations from the newest towards `original`."""
    newest = recent_weights[0]
    return [
        *recent_weights,
        *(
            {name: value + fraction * (newest[name] - value) for name, value in original.items()}
            for fraction in _INTERPOLATION_FRACTIONS
        ),
    ]


def _run_iterations(
    imitation: Imitation,
    state: ImitationState,
    config: StudentConfig,
    checkpoint: Path,
    progress: Progress,
) -> tuple[ImitationState, Curve]:
    """Return the final state and the curve. Resume from `checkpoint`, and save it on any exit."""
    curve: Curve = {}
    if checkpoint.is_file():
        arrays = read_arrays(checkpoint, "Delete it to restart this round's distillation.")
        state, curve = unflatten_tree(state, arrays), extract_curve(arrays)

    def save_checkpoint() -> None:
        write_arrays(checkpoint, flatten_tree(state) | flatten_tree({"curve": curve}))

    batch_steps = config.batch_lanes * ROLLOUT_STEPS
    iterations, limit_s = -(-config.steps // batch_steps), 60 * (config.minutes or np.inf)
    saved_at = time.monotonic()
    started_at = saved_at - float(curve.get("seconds", [0.0])[-1])
    try:
        for iteration in range(len(curve.get("steps", [])), iterations):
            fraction = max(iteration / iterations, (time.monotonic() - started_at) / limit_s)
            if fraction >= 1 and iteration:
                break
            rng = np.random.default_rng([config.seed, iteration + 1])
            updated, row = imitation.run_iteration(state, rng, min(fraction, 1.0))
            steps, seconds = (iteration + 1) * batch_steps, time.monotonic() - started_at
            state, curve = (
                updated,
                append_curve_row(curve, row | {"steps": steps, "seconds": seconds}),
            )
            total = min(iterations * batch_steps, steps * max(limit_s / seconds, 1))
            note = f"loss {row['loss']:.4f}, {row['falls_per_minute']:.1f} falls/min"
            progress("Distilling", steps, total, note)
            if time.monotonic() - saved_at > CHECKPOINT_EVERY_S:
                save_checkpoint()
                saved_at = time.monotonic()
    finally:
        save_checkpoint()
    return state, curve
