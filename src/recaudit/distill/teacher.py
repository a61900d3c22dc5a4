"""Train a larger network on privileged state, and use it to denoise the labels.

One branch is a noisy estimate of a snapshot's score, because its probe is random. Given the probe
and the true velocity, the outcome is nearly deterministic. The teacher learns that mapping from
all branches, probed or not, and its mean over a lattice of probes is a low-variance label.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array, select_rows
from recaudit.distill.dataset import Branches, Rows
from recaudit.distill.fit import compute_step_count, fit_mlp
from recaudit.env.features import get_kinematics
from recaudit.env.protocol import PushKind, Sizes
from recaudit.env.state import EnvState
from recaudit.robot.robot import Robot
from recaudit.rollout.batching import map_rows, vmap_envs
from recaudit.scenarios.sampling import make_push_vectors, sample_probe_points

_WIDTHS = (192, 192, 96)
_EARLY_S = (0.3, 0.6, 1.2)
"""Survival at these times is an auxiliary target, since an earlier fall implies a worse state."""
_PROBE_COUNT = 16
_MAX_BRANCHES = 1_000_000
_BLOCK_SIZE = 2048


class _Features(NamedTuple):
    features: Float[Array, "*rows features"]
    velocity: Float[Array, "*rows 2"]
    """Planar, in the heading frame."""
    heading: Float[Array, "*rows"]


def compute_teacher_labels(
    robot: Robot, kind: PushKind, probe: Sizes, rows: Rows, branches: Branches, seed: int
) -> Float[np.ndarray, " rows"]:
    """Train the teacher on `rows` and `branches`, and return its estimate of each row's score."""
    state = map_rows(vmap_envs(partial(_compute_features, robot)), rows.env_state, 1024)
    to_velocity = 1.0 if kind.duration_s is None else kind.duration_s / robot.mass
    order = np.random.default_rng(seed).permutation(len(branches.steps))
    branches = select_rows(branches, order[:_MAX_BRANCHES])
    kicks = _rotate_planar(np, branches.probe_w * to_velocity, -state.heading[branches.snapshot])
    probed = _make_inputs(np, select_rows(state, branches.snapshot), kicks)
    unprobed = _make_inputs(np, state, np.zeros_like(state.velocity))
    early_steps = np.array([robot.to_steps(seconds) for seconds in _EARLY_S])
    up_at = branches.survived[:, None] | (branches.steps[:, None] > early_steps)
    # An unprobed branch's time of fall is not stored, so a doomed one has no early labels.
    unprobed_labels = np.column_stack([~rows.doomed] * (1 + len(early_steps)))
    labels = np.vstack([np.column_stack([branches.survived, up_at]), unprobed_labels])
    label_mask = np.ones(labels.shape, np.float32)
    label_mask[len(probed) :, 1:] = ~rows.doomed[:, None]
    inputs = np.vstack([probed, unprobed])
    steps = compute_step_count(len(inputs), 14, 10_000)
    teacher = fit_mlp(
        inputs, labels, label_mask, (*_WIDTHS, labels.shape[1]), steps=steps, seed=seed
    )

    @jax.jit
    def average_over_probes(block: tuple[_Features, Array]) -> Array:
        states, kicks = block
        predict = jax.vmap(
            lambda kick: teacher.predict_fractions(_make_inputs(jnp, states, kick))[:, 0], 1
        )
        return predict(kicks).mean(axis=0)

    points = sample_probe_points(seed, range(len(rows.score)), _PROBE_COUNT, "lattice")
    lattice = make_push_vectors(points, probe) * to_velocity
    return map_rows(average_over_probes, (state, lattice), _BLOCK_SIZE) * rows.env_state.is_up


def _compute_features(robot: Robot, env_state: EnvState) -> _Features:
    kinematics = get_kinematics(robot, env_state)
    base, feet = kinematics.upright, kinematics.get_feet()
    heading = base.euler[2]
    feet_pos = _rotate_planar(jnp, (feet.pos - base.pos)[:, :2], -heading).ravel()
    feet_vel = _rotate_planar(jnp, feet.lin_vel[:, :2], -heading).ravel()
    features = [
        env_state.obs,
        kinematics.height[None],
        base.lin_vel[2:],
        feet_pos,
        feet_vel,
        kinematics.get_clearance(feet.pos),
        feet.lin_vel[:, 2],
    ]
    return _Features(
        jnp.concatenate(features), _rotate_planar(jnp, base.lin_vel[:2], -heading), heading
    )


def _make_inputs(
    xp: Array, state: _Features, kick: Float[Array, "rows 2"]
) -> Float[Array, "rows inputs"]:
    return xp.concatenate([state.features, state.velocity + kick, kick], axis=-1, dtype=xp.float32)


def _rotate_planar(
    xp: Array, planar: Float[Array, "*rows 2"], angle: Float[Array, "*rows"]
) -> Float[Array, "*rows 2"]:
    x, y, cos, sin = planar[..., 0], planar[..., 1], xp.cos(angle), xp.sin(angle)
    return xp.stack([cos * x - sin * y, sin * x + cos * y], axis=-1)
