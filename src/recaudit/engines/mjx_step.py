"""Physics steps of one environment in MJX, on either of its back ends."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Bool

from recaudit.arrays import Array, select_tree
from recaudit.engines.base import PhysicsInput, PhysicsState
from recaudit.engines.saturation import remove_saturated_actuators
from recaudit.engines.variation import compute_model_fields

with contextlib.redirect_stdout(io.StringIO()):  # it announces a missing Warp on stdout
    from mujoco import mjx

_PARKING_HEIGHT_M = 100.0


class MjxStepper:
    """Applies a `PhysicsInput` to an MJX model."""

    def __init__(self, scene: mujoco.MjModel, model: mjx.Model, pushed_body: int) -> None:
        self._scene, self._model, self._body = scene, model, pushed_body
        qpos = scene.qpos0.astype(np.float32)
        free = scene.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value
        qpos[scene.jnt_qposadr[free] + 2] += _PARKING_HEIGHT_M
        at_rest = (np.zeros(size, np.float32) for size in (scene.nv, scene.na, scene.nv))
        self._parked = PhysicsState(qpos, *at_rest)

    def step(
        self,
        initial_data: mjx.Data,
        physics: PhysicsState,
        physics_input: PhysicsInput,
        substeps: int,
        read_flags: Callable[[mjx.Data], Any] = lambda _: None,
    ) -> tuple[PhysicsState, Bool[Array, ""], Any]:
        """Return the state after `substeps`, a divergence flag, and `read_flags` of each substep."""
        force = initial_data.xfrc_applied.at[self._body, :3].set(physics_input.force_w)
        model = self._model
        if physics_input.variation is not None:
            model = model.replace(
                **compute_model_fields(self._scene, self._body, physics_input.variation)
            )

        parked = self._parked._replace(sensordata=physics.sensordata)

        def run_substep(carry: tuple[PhysicsState, Array], _: None) -> tuple[Any, Any]:
            state, failed = carry
            # Environments share the solver loop and, on Warp, a contact buffer. Inactive or failed
            # ones use the contact-free state `_parked`, so they add no load to either.
            state = select_tree(physics_input.is_active & ~failed, state, parked)
            data = initial_data.replace(
                qpos=state.qpos,
                qvel=state.qvel,
                act=state.act,
                qacc_warmstart=state.warmstart,
                ctrl=physics_input.ctrl,
                xfrc_applied=force,
            )
            data = _step_physics(model, data)
            sensordata = None if physics.sensordata is None else data.sensordata
            state = PhysicsState(data.qpos, data.qvel, data.act, data.qacc_warmstart, sensordata)
            # Warp's solver returns zero acceleration for forces that overflow it, so the
            # acceleration before constraints is tested too.
            return (state, failed | _has_diverged(*state[:4], data.qacc_smooth)), read_flags(data)

        with jax.default_matmul_precision("highest"):
            start = physics, _has_diverged(*physics[:4])
            (physics, failed), flags = jax.lax.scan(run_substep, start, length=substeps)
        return physics, failed & physics_input.is_active, flags


def _step_physics(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Return `mjx.step(model, data)`, with MuJoCo's treatment of saturated actuators."""
    is_implicit = model.opt.integrator == mjx.IntegratorType.IMPLICITFAST
    if model.impl != mjx.Impl.JAX or not is_implicit or not model.nu:
        return mjx.step(model, data)
    data = mjx.forward(model, data)
    return mjx.implicit(remove_saturated_actuators(model, data), data)


def _has_diverged(*vectors: Array) -> Bool[Array, ""]:
    """Test `vectors` against MuJoCo's divergence bound. NaN counts as diverged."""
    return ~jnp.all(jnp.abs(jnp.concatenate(vectors)) < mujoco.mjMAXVAL)
