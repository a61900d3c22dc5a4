"""Calibrate the push and probe sizes of a policy, and cache them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import root
from scipy.special import expit

from recaudit.arrays import select_rows
from recaudit.env.protocol import DELAY_STEPS, HORIZON_S, Sizes, check_sizes
from recaudit.env.state import PROBE, PUSH
from recaudit.errors import RecauditError
from recaudit.policy.directory import Policy
from recaudit.progress import Progress
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import set_push, walk_to_push
from recaudit.scenarios.sampling import Stream, make_push_vectors, sample_episodes
from recaudit.store.cache import load_or_compute
from recaudit.store.validation import validate_record

CALIBRATION = "calibration.json"

PROBE_SURVIVAL = 0.95
EPISODE_SURVIVAL = 0.5

_WALK_COUNT = 128
_TRIAL_COUNT = 256
_SEARCH_M_S = (0.05, 20.0)
"""The range of kicks that is searched. For forces, it is the velocity that their impulse gives."""
_PROBE_ROUNDS, _PUSH_ROUNDS = 3, 2


@dataclass(frozen=True)
class Calibration:
    """The calibrated ranges. Each lower bound is half of its upper bound."""

    push: Sizes
    """With the probe 15 steps later, about half of the episodes end in a fall."""
    probe: Sizes
    """The unperturbed policy survives it about 95% of the time."""

    def __post_init__(self) -> None:
        check_sizes("push", self.push)
        check_sizes("probe", self.probe)


def load_or_calibrate(
    policy: Policy,
    runner: HostRunner,
    checkpointer: RolloutCheckpointer,
    progress: Progress,
    run: Path,
    push: Sizes | None = None,
    probe: Sizes | None = None,
) -> Calibration:
    """Return `push` and `probe`, calibrating any that is None. `run` gets a copy of the record."""
    if push and probe:
        return Calibration(push, probe)
    kind = runner.kind
    record = load_or_compute(
        policy.path / CALIBRATION,
        (policy.identity, kind.duration_s, kind.body),
        lambda: {**asdict(calibrate_sizes(runner, checkpointer, progress)), "unit": kind.unit},
        run / CALIBRATION,
        schema=Calibration,
    )
    stored = validate_record(record, Calibration, policy.path / CALIBRATION)
    return Calibration(push or stored.push, probe or stored.probe)


def calibrate_sizes(
    runner: HostRunner, checkpointer: RolloutCheckpointer, progress: Progress
) -> Calibration:
    """Search for the sizes, under the default delay and horizon and the policy's own commands."""
    robot, duration_s = runner.robot, runner.kind.duration_s
    bounds = np.array(_SEARCH_M_S) * (1 if duration_s is None else robot.mass / duration_s)
    rng = np.random.default_rng([0, Stream.CALIBRATION])
    stage, stage_count = 0, 3 + _PROBE_ROUNDS + _PUSH_ROUNDS
    label = "Calibrating push sizes (once per policy)"
    checkpointer.report = lambda fraction: progress(label, stage + fraction, stage_count)
    episodes = sample_episodes(runner.env_spec, 0, Stream.CALIBRATION, range(_WALK_COUNT))
    walking = walk_to_push(checkpointer, "calibration", runner, episodes)
    if not (upright_rows := np.flatnonzero(walking.is_up)).size:
        raise _make_calibration_error("it falls under every command that was sampled")

    def run_trials(sizes: np.ndarray, probe: Sizes | None = None) -> np.ndarray:
        nonlocal stage
        stage += 1
        env_states = select_rows(
            walking, upright_rows[rng.permutation(len(sizes)) % len(upright_rows)]
        )
        push_points, probe_points = rng.random((2, len(sizes), 2))
        push_w = make_push_vectors(push_points, np.column_stack([sizes, sizes]))
        env_states = set_push(env_states, PUSH, push_w)
        end_step = env_states.step + robot.to_steps(HORIZON_S)
        if probe is not None:
            probe_w = make_push_vectors(probe_points, probe)
            env_states = set_push(env_states, PROBE, probe_w, DELAY_STEPS)
            end_step += DELAY_STEPS
        name, env_states = f"calibration-{stage}", env_states.with_end_step(end_step)
        return checkpointer.run(name, runner, env_states, outcomes_only=True).is_up

    probe = search_sizes(run_trials, PROBE_SURVIVAL, bounds, _PROBE_ROUNDS)
    push = search_sizes(partial(run_trials, probe=probe), EPISODE_SURVIVAL, bounds, _PUSH_ROUNDS)
    return Calibration(push, probe)


def _make_calibration_error(cause: str) -> RecauditError:
    return RecauditError(
        f"Push sizes cannot be calibrated for this policy: {cause}. Narrow [commands] in "
        "policy.toml to the ranges of training, or give --push and --probe."
    )


def search_sizes(
    run_trials: Callable[[np.ndarray], np.ndarray], target: float, bounds: np.ndarray, rounds: int
) -> Sizes:
    """Return the range (upper / 2, upper) within `bounds` whose survival rate is `target`.

    A geometric sweep gives a first estimate. Each of `rounds` then runs sizes around the estimate,
    and fits survival against log size to all the trials near it.
    """
    sizes = np.geomspace(bounds[0], bounds[1], _TRIAL_COUNT // 2)
    outcomes = run_trials(sizes)
    upper = _fit_upper_bound(sizes, outcomes, target, bounds)
    for _ in range(rounds):
        new_sizes = np.linspace(0.5 * upper, 1.15 * upper, _TRIAL_COUNT)
        sizes, outcomes = np.append(sizes, new_sizes), np.append(outcomes, run_trials(new_sizes))
        near = (sizes > 0.4 * upper) & (sizes < 1.4 * upper)
        limits = np.clip([upper / 1.5, upper * 1.5], *bounds)
        upper = _fit_upper_bound(sizes[near], outcomes[near], target, limits)
    if not 1.05 * bounds[0] < upper < bounds[1] / 1.05:
        raise _make_calibration_error(f"at no size do {target:.0%} survive")
    upper = float(f"{upper:.3g}")
    return upper / 2, upper


def _fit_upper_bound(
    sizes: np.ndarray, survived: np.ndarray, target: float, bounds: np.ndarray
) -> float:
    """Fit a logistic curve, and return the upper bound at which mean survival is `target`."""
    center = np.log(sizes).mean()
    design = np.column_stack([np.ones(len(sizes)), np.log(sizes) - center])

    def compute_gradient(weights: np.ndarray) -> np.ndarray:
        # The ridge term keeps the weights finite for separable outcomes.
        return design.T @ (expit(design @ weights) - survived) + 0.01 * weights

    intercept, slope = root(compute_gradient, np.zeros(2), method="lm", tol=1e-15).x
    candidates = np.geomspace(bounds[0], bounds[1], 2000)
    log_sizes = np.log(np.outer(candidates, np.linspace(0.5, 1, 21))) - center
    means = expit(intercept + min(slope, -1e-3) * log_sizes).mean(axis=1)
    return float(np.interp(-target, -means, candidates))
