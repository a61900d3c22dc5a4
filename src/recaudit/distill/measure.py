"""Measure a monitor and the baseline signals on held-out snapshots."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from recaudit.arrays import Array
from recaudit.env.features import compute_capture_distance, compute_critic_input, get_kinematics
from recaudit.env.state import EnvState
from recaudit.networks.network import Network, read_onnx
from recaudit.policy.directory import CRITIC, Policy
from recaudit.rollout.batching import map_rows, vmap_envs
from recaudit.stats import Estimate, compute_auroc, compute_calibration_error

SAFE_THRESHOLD = 0.5
"""Reference scores at or above this are the positive class of the AUROC."""


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Metrics of a monitor on one set of held-out snapshots."""

    snapshots: int
    auroc: dict[str, Estimate]
    """By signal name: the monitor and each baseline."""
    mae: Estimate
    calibration_error: Estimate
    """Mean absolute difference between prediction and score over ten bins of equal count."""


def compute_baselines(policy: Policy, env_states: EnvState) -> dict[str, np.ndarray]:
    """Return each baseline signal, signed so that a higher value is safer."""
    robot = policy.robot
    critic = Network(read_onnx(policy.path / CRITIC)) if (policy.path / CRITIC).is_file() else None

    def compute_signals(env_state: EnvState) -> dict[str, Array]:
        base = get_kinematics(robot, env_state).upright
        values = {
            "tilt": -base.tilt,
            "base_speed": -jnp.linalg.norm(base.lin_vel[:2]),
            "capture_point": -compute_capture_distance(robot, env_state),
        }
        features = compute_critic_input(robot, env_state)
        if critic is not None and critic.input.size == features.size:
            values["critic_value"] = critic.apply(critic.weights, features, jnp.zeros(0))[0][0]
        return values

    return map_rows(vmap_envs(compute_signals), env_states)


def measure_quality(signals: dict[str, np.ndarray], score: np.ndarray) -> Quality:
    """Return the error of `signals["monitor"]` against `score`, and the AUROC of each signal."""
    predicted, safe = signals["monitor"], score >= SAFE_THRESHOLD

    def bootstrap_metric(statistic: Callable[..., float | None]) -> Estimate:
        return Estimate.from_statistic(statistic, len(score))

    return Quality(
        snapshots=len(score),
        auroc={
            name: bootstrap_metric(lambda rows, x=x: compute_auroc(x[rows], safe[rows]))
            for name, x in signals.items()
        },
        mae=bootstrap_metric(lambda rows: float(np.abs(predicted - score)[rows].mean())),
        calibration_error=bootstrap_metric(
            lambda rows: compute_calibration_error(predicted[rows], score[rows])
        ),
    )
