"""The `mjx` engine: MJX's JAX back end under `jax.vmap`."""

import warnings
from functools import partial

import jax
import mujoco
from jaxtyping import Bool

from recaudit.arrays import Array
from recaudit.engines.base import NET_FORCE_REDUCTION, Engine, PhysicsInput, PhysicsState
from recaudit.engines.mjx_step import MjxStepper, mjx
from recaudit.errors import RecauditError


class MjxEngine:
    """Steps every environment in float32 on JAX's default device."""

    def __init__(self, model: mujoco.MjModel, pushed_body: int) -> None:
        # NumPy warns of a coming change to one of MJX's own calls. Users can do nothing about it.
        warnings.filterwarnings("ignore", "np.append converted", FutureWarning, r"mujoco\.mjx")
        names = [model.numeric(index).name for index in range(model.nnumeric)]
        _check_contact_sensors(model)
        try:
            if caps := {"max_contact_points", "max_geom_pairs"}.intersection(names):
                raise NotImplementedError(f"{min(caps)} would drop contacts unnoticed")
            stepper = MjxStepper(model, mjx.put_model(model, impl="jax"), pushed_body)
            initial_data = mjx.make_data(model, impl="jax")
        except NotImplementedError as error:
            raise RecauditError(
                f"MJX cannot run this scene as written: {str(error).rstrip('.')}. "
                "Use --engine mujoco."
            ) from error
        self._step = jax.jit(
            jax.vmap(partial(stepper.step, initial_data), (0, 0, None)), static_argnums=2
        )

    def step(
        self, physics: PhysicsState, physics_input: PhysicsInput, substeps: int
    ) -> tuple[PhysicsState, Bool[Array, " envs"]]:
        physics, failed, _ = self._step(physics, physics_input, substeps)
        return physics, failed

    def split_threads(self) -> list[Engine]:
        return [self]


def _check_contact_sensors(model: mujoco.MjModel) -> None:
    is_contact = model.sensor_type == mujoco.mjtSensor.mjSENS_CONTACT.value
    causes = {
        "with threshold_n": model.sensor_intprm[:, 1] == NET_FORCE_REDUCTION,
        "on a ground of this many geoms": model.sensor_reftype == mujoco.mjtObj.mjOBJ_BODY.value,
    }
    for cause, is_unsupported in causes.items():
        if (is_contact & is_unsupported).any():
            raise RecauditError(
                f"The mjx engine cannot compute a foot_contact term {cause}. Use --engine mujoco."
            )
