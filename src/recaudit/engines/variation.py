"""Per-environment changes to the robot and the floor, as values of model fields."""

from typing import NamedTuple

import mujoco
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array


class Variation(NamedTuple):
    payload: Float[Array, "*envs"]
    """A point mass at the base's centre of mass, as a fraction of the robot's mass."""
    friction: Float[Array, "*envs"]
    """A factor on every sliding friction."""
    motor_strength: Float[Array, "*envs"]
    """A factor on every actuator's torque and torque limit."""


def compute_model_fields(
    model: mujoco.MjModel, body: int, variation: Variation
) -> dict[str, Array]:
    """Return the model fields that `variation` changes for the robot of `body`.

    It accepts one environment or a batch, in NumPy or JAX. The constants that set contact softness
    keep the scene's values, because MJX cannot recompute them and the engines must agree.
    """
    base, bodies = model.body_rootid[body], np.arange(model.nbody)
    added = variation.payload[..., None] * model.body_subtreemass[base]
    friction, strength = variation.friction[..., None, None], variation.motor_strength
    fields = {
        "body_mass": model.body_mass + added * (bodies == base),
        "body_subtreemass": model.body_subtreemass + added * np.isin(bodies, (0, base)),
        "geom_friction": model.geom_friction * friction ** np.array([1, 0, 0]),
        "pair_friction": model.pair_friction * friction ** np.array([1, 1, 0, 0, 0]),
    }
    torques = ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange", "jnt_actfrcrange")
    fields |= {name: getattr(model, name) * strength[..., None, None] for name in torques}
    return {name: values for name, values in fields.items() if values.size}
