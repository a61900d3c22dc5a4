"""MuJoCo's treatment of saturated actuators under `implicitfast`, for MJX's JAX back end.

MuJoCo and Warp omit the velocity derivative of an actuator whose force is clamped, by its own
`forcerange` or by the `actuatorfrcrange` of its joint or tendon. The JAX back end keeps it.
"""

from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array

_TRANSMISSIONS = mujoco.mjtTrn
_JOINT_TRANSMISSIONS = [_TRANSMISSIONS.mjTRN_JOINT.value, _TRANSMISSIONS.mjTRN_JOINTINPARENT.value]
_TENDON_TOLERANCE = 1e-5
"""Relative. A tendon's forces are rescaled to its limit, so their sum is rounded."""


def remove_saturated_actuators(model: Any, data: Any) -> Any:
    """Return the MJX `model` with zero gain and bias for each actuator clamped in `data`."""
    force, target = data.actuator_force, model.actuator_trnid[:, 0]
    saturated = _is_at_limit(force, model.actuator_forcerange, model.actuator_forcelimited)

    joint_force = data.qfrc_actuator[model.jnt_dofadr]
    joint_saturated = _is_at_limit(joint_force, model.jnt_actfrcrange, model.jnt_actfrclimited)
    on_joint = np.isin(model.actuator_trntype, _JOINT_TRANSMISSIONS)
    saturated |= on_joint & joint_saturated[np.where(on_joint, target, 0)]

    if model.ntendon:
        on_tendon = model.actuator_trntype == _TRANSMISSIONS.mjTRN_TENDON.value
        drives_tendon = on_tendon & (target == np.arange(model.ntendon)[:, None])
        tendon_force = (drives_tendon * force).sum(axis=1) * (1 + _TENDON_TOLERANCE)
        limits = model.tendon_actfrcrange, model.tendon_actfrclimited
        saturated |= (drives_tendon & _is_at_limit(tendon_force, *limits)[:, None]).any(axis=0)

    return model.replace(
        actuator_gainprm=jnp.where(saturated[:, None], 0, model.actuator_gainprm),
        actuator_biasprm=jnp.where(saturated[:, None], 0, model.actuator_biasprm),
    )


def _is_at_limit(
    force: Float[Array, " n"], bounds: Float[Array, "n 2"], limited: Bool[Array, " n"]
) -> Bool[Array, " n"]:
    return limited.astype(bool) & ((force <= bounds[:, 0]) | (force >= bounds[:, 1]))
