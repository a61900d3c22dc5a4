"""Survey what acts on the robot from outside. External support would make every score meaningless."""

from collections.abc import Iterator

import mujoco
import numpy as np

from recaudit.errors import RecauditError
from recaudit.robot.terrain import Terrain, get_geom_label
from recaudit.text import format_names

_MAX_BASE_RESISTANCE, _MAX_BASE_ARMATURE = 0.02, 0.1
"""The free joint's damping and friction as a fraction of the robot's weight, and its armature as one
of the robot's inertia. Vendors' MJCFs often let it inherit the small defaults of the other joints."""

_EQ, _WRAP = mujoco.mjtEq, mujoco.mjtWrap


def get_tendon_bodies(model: mujoco.MjModel, tendon: int) -> set[int]:
    """Return the ids of the bodies on which a tendon acts."""
    owners = {
        _WRAP.mjWRAP_JOINT.value: model.jnt_bodyid,
        _WRAP.mjWRAP_SITE.value: model.site_bodyid,
        _WRAP.mjWRAP_SPHERE.value: model.geom_bodyid,
        _WRAP.mjWRAP_CYLINDER.value: model.geom_bodyid,
    }
    path = slice(model.tendon_adr[tendon], model.tendon_adr[tendon] + model.tendon_num[tendon])
    wraps = zip(model.wrap_type[path].tolist(), model.wrap_objid[path], strict=True)
    return {int(owners[kind][index]) for kind, index in wraps if kind in owners}


def get_label(model: mujoco.MjModel, kind: str, index: int) -> str:
    """Return `kind` with the element's quoted name, or with its index if it has no name."""
    name = getattr(model, kind)(index).name
    return f"{kind} '{name}'" if name else f"{kind} {index}"


def refuse_external_support(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, terrain: Terrain, height_m: float
) -> None:
    """Raise if anything but contact with the ground holds the robot in the start state `data`."""
    causes = [
        *_find_attachments(model, base),
        *_find_passive_forces(model, base, height_m),
        *_find_resting_contacts(model, data, base, terrain),
    ]
    if causes:
        raise RecauditError(
            "The robot is not free to fall, so its score would not describe the policy:\n  "
            + "\n  ".join(causes)
        )


def describe_environment(model: mujoco.MjModel, terrain: Terrain) -> Iterator[str]:
    """Yield a sentence for each simulated influence that a flat, empty floor does not have."""
    if terrain.obstacles:
        yield (
            f"The scene has obstacles, which affect every result: "
            f"{format_names(terrain.obstacles.values())}. For a bare floor, import it with "
            "--set mjcf.obstacles=remove."
        )
    if terrain.floor is not None and model.geom_type[terrain.floor] != mujoco.mjtGeom.mjGEOM_PLANE:
        yield (
            "The floor is not a plane. Its shape affects every result, and leaving it counts as a "
            "fall."
        )
    if model.opt.density or model.opt.viscosity:
        yield (
            f"The scene has a medium of density {model.opt.density:g} and viscosity "
            f"{model.opt.viscosity:g}, whose drag affects every result."
        )


def _find_attachments(model: mujoco.MjModel, base: int) -> Iterator[str]:
    def leaves_robot(bodies: set[int]) -> bool:
        # A free body is a load. Anything else outside the robot is anchored to the world.
        roots = set(model.body_rootid[list(bodies)].tolist())
        return base in roots and any(model.body_dofnum[root] < 6 for root in roots - {base})

    constrained_tendons: set[int] = set()
    for index in np.flatnonzero(model.eq_active0).tolist():
        ids = [i for i in (model.eq_obj1id[index], model.eq_obj2id[index]) if i >= 0]
        if model.eq_type[index] == _EQ.mjEQ_TENDON:
            constrained_tendons.update(ids)
            bodies = set[int]().union(*(get_tendon_bodies(model, i) for i in ids))
        elif model.eq_type[index] == _EQ.mjEQ_JOINT:
            bodies = set(model.jnt_bodyid[ids])
        else:
            by_site = model.eq_objtype[index] == mujoco.mjtObj.mjOBJ_SITE
            bodies = set(model.site_bodyid[ids] if by_site else ids)
        if leaves_robot(bodies):
            label = get_label(model, "equality", index)
            yield f'The {label} attaches it to the world. Remove it, or set active="false".'
    passive = (
        "limited",
        "stiffness",
        "damping",
        "frictionloss",
        "armature",
        "stiffnesspoly",
        "dampingpoly",
    )
    for index in range(model.ntendon):
        exerts_force = any(getattr(model, f"tendon_{field}")[index].any() for field in passive)
        if (exerts_force or index in constrained_tendons) and leaves_robot(
            get_tendon_bodies(model, index)
        ):
            yield f"The {get_label(model, 'tendon', index)} attaches it to the world. Remove it."


def _find_passive_forces(model: mujoco.MjModel, base: int, height_m: float) -> Iterator[str]:
    gravity = model.opt.gravity
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_GRAVITY:
        yield 'Gravity is disabled. Remove <flag gravity="disable"/>.'
    elif gravity[:2].any() or gravity[2] >= 0:
        yield f"Gravity is {gravity.tolist()}. Set it along -z, and tilt the floor for a slope."
    compensated = np.flatnonzero((model.body_rootid == base) & (model.body_gravcomp != 0))
    if len(compensated):
        labels = format_names(get_label(model, "body", body) for body in compensated.tolist())
        yield f"gravcomp lifts {labels} with an external force. Remove that attribute."
    joint, dofs = model.body_jntadr[base], model.body_dofadr[base] + np.arange(6)
    # Compared at 1 m/s and 1 rad/s, with the base's height as the lever arm.
    lever = np.repeat([1.0, height_m], 3)
    moment = model.body_subtreemass[base] * lever
    resistance = model.dof_damping[dofs] + model.dof_frictionloss[dofs]
    resistance += model.dof_dampingpoly[dofs].sum(axis=1)
    if (
        model.jnt_stiffness[joint]
        or model.jnt_stiffnesspoly[joint].any()
        or (resistance > _MAX_BASE_RESISTANCE * moment * abs(gravity[2])).any()
        or (model.dof_armature[dofs] > _MAX_BASE_ARMATURE * moment * lever).any()
    ):
        yield (
            f"The base's free joint has stiffness {model.jnt_stiffness[joint]:g}, damping "
            f"{model.dof_damping[dofs[0]]:g}, frictionloss {model.dof_frictionloss[dofs[0]]:g} and "
            f"armature {model.dof_armature[dofs[0]]:g}. Replace it with <freejoint/>."
        )


def _find_resting_contacts(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, terrain: Terrain
) -> Iterator[str]:
    on_base = model.body_weldid[model.geom_bodyid] == base
    for contact in data.contact:
        for own, other in (contact.geom, contact.geom[::-1]):
            is_static = model.body_dofnum[model.body_weldid[model.geom_bodyid[other]]] == 0
            if on_base[own] and terrain.solid[other] and is_static:
                yield (
                    f"The base rests on the geom {get_geom_label(model, data, other)} at the start. "
                    "Remove that geom, or choose a standing start.keyframe or start.height_m."
                )
                return
