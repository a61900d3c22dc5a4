"""Find the joints that actuators move through tendons or equality constraints, and the map between them."""

from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import connected_components

from recaudit.arrays import Array
from recaudit.errors import RecauditError
from recaudit.robot.actuator_laws import (
    Law,
    format_actuators,
    get_actuator_joints,
    get_enabled_actuators,
    read_law,
)
from recaudit.robot.support import get_tendon_bodies
from recaudit.text import format_names

_EQ = mujoco.mjtEq


@dataclass(frozen=True)
class Linkage:
    """Which actuator serves each controlled joint. Arrays follow `joints.names`."""

    ids: list[np.ndarray]
    """Each joint's actuators. A linked joint has one of those of its linkage."""
    is_linked: Bool[np.ndarray, " joints"]
    is_passive: Bool[np.ndarray, " joints"]
    """Whether the joint only follows its linkage, and must get no servo."""
    matrix: Float[np.ndarray, "joints joints"]
    """The actuators' lengths before their gears are `matrix @ angles + offset`."""
    offset: Float[np.ndarray, " joints"]
    laws: list[Law]
    """Of the linked joints' actuators."""
    uses_equality: Bool[np.ndarray, " joints"]
    """Whether a constraint force, and not the actuator's own, reaches the joint."""

    def map_angles(self, angles: Float[Array, "*rows joints"]) -> Float[Array, "*rows joints"]:
        """Return the actuators' lengths at the joint `angles`."""
        # Not a matrix product, which a GPU may compute at reduced precision.
        return (angles[..., None, :] * self.matrix).sum(axis=-1) + self.offset

    def map_torques(self, torques: Float[Array, "*rows joints"]) -> Float[Array, "*rows joints"]:
        """Return the actuators' forces that exert the joint `torques`."""
        return (torques[..., None, :] * self.inverse_transpose).sum(axis=-1)

    @cached_property
    def inverse_transpose(self) -> Float[np.ndarray, "joints joints"]:
        return np.linalg.inv(self.matrix).T

    def compute_joint_law(self, row: int, low: float, high: float) -> Law:
        """Return the gains and the peak torque, within `low` and `high`, at a linked joint."""
        moments = self.matrix[self.is_linked, row]
        laws = [law for law, moment in zip(self.laws, moments, strict=True) if moment]
        moments = moments[moments != 0]
        kp, kd = moments**2 @ [(law.kp, law.kd) for law in laws]
        peaks = np.sort(moments[:, None] * [(law.low, law.high) for law in laws]).sum(axis=0)
        takes_target = all(law.takes_target and law.kp > 0 for law in laws)
        own = self.laws[self.is_linked[:row].sum()]
        return Law(kp, kd, own.gear, max(low, peaks[0]), min(high, peaks[1]), takes_target)


def get_tendon_coefficients(model: mujoco.MjModel, tendon: int) -> np.ndarray | None:
    """Return a fixed tendon's length per unit of each joint, or None for a spatial tendon."""
    path = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
    if (model.wrap_type[path] != mujoco.mjtWrap.mjWRAP_JOINT.value).any():
        return None
    return np.bincount(model.wrap_objid[path], model.wrap_prm[path], model.njnt)


def find_linkage(
    model: mujoco.MjModel, joints: np.ndarray, is_driven: np.ndarray, has_gain: np.ndarray
) -> Linkage:
    """Assign the scene's actuators to the controlled `joints`.

    Raises:
        RecauditError: If a driven joint is moved through a linkage with no exact linear map.
    """
    count, targets = len(joints), get_actuator_joints(model)
    enabled = np.flatnonzero(get_enabled_actuators(model))
    ids = [enabled[targets[enabled] == joint] for joint in joints]
    is_linked, is_passive, uses_equality = np.zeros((3, count), bool)
    matrix, offset, laws = np.eye(count), np.zeros(count), dict[int, Law]()
    is_bare = np.array([not len(own) for own in ids])
    joint_groups, actuator_groups = find_coupled_groups(model)
    for group in np.unique(joint_groups[joints[is_bare]]):
        members, actuators = (
            joint_groups[joints] == group,
            enabled[actuator_groups[enabled] == group],
        )
        rows, is_moved = members & is_bare, (members & is_bare & is_driven).any()
        if not len(actuators):
            is_passive |= rows & ~is_driven & ~has_gain & is_moved
            continue
        # A motor joint that no action drives serves the driven joints of its linkage.
        released = members & ~is_bare & ~is_driven & is_moved
        is_direct = members & ~is_bare & ~released
        sources = actuators[~np.isin(targets[actuators], joints[is_direct])]
        known = rows | is_direct
        lengths = _solve_lengths(model, sources, joints[known], joint_groups == group)
        found = [law for i in sources if (law := _read_linked_law(model, i))]
        if (
            lengths is not None
            and len(found) == len(sources) == rows.sum()
            and np.linalg.matrix_rank(lengths[:, :-1][:, rows[known]]) == len(sources)
        ):
            matrix[np.ix_(rows, known)], offset[rows] = lengths[:, :-1], lengths[:, -1]
            for row, source, law in zip(np.flatnonzero(rows).tolist(), sources, found, strict=True):
                ids[row], laws[row] = np.array([source]), law
            for row in np.flatnonzero(released).tolist():
                ids[row] = enabled[:0]
            is_linked |= rows
            uses_equality |= rows & ((joint_groups == group).sum() > known.sum())
            is_passive |= released
        elif is_moved:
            names = format_names(model.joint(joint).name for joint in joints[rows & is_driven])
            raise RecauditError(
                f"The policy drives {names}, which {format_actuators(model, actuators)} move through "
                "a linkage with no exact linear map. That needs fixed tendons or linear equalities, "
                "and one <motor> or ungeared <position> per joint. If the actions are motor angles, "
                "list the motors' joints instead. Otherwise run your own loop with --controller."
            )
        else:
            is_passive |= rows
    return Linkage(
        ids, is_linked, is_passive, matrix, offset, [laws[i] for i in sorted(laws)], uses_equality
    )


def find_coupled_groups(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    """Label joints and actuators, so that those coupled by actuated tendons or equalities match."""
    graph = np.zeros((model.njnt + model.nactuator,) * 2, bool)
    for index in np.flatnonzero(get_enabled_actuators(model)).tolist():
        if model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_TENDON:
            graph[model.njnt + index, _get_tendon_joints(model, model.actuator_trnid[index, 0])] = (
                True
            )
        elif (joint := get_actuator_joints(model)[index]) >= 0:
            graph[model.njnt + index, joint] = True
    for index in np.flatnonzero(model.eq_active0).tolist():
        coupled = _get_equality_joints(model, index)
        graph[np.ix_(coupled, coupled)] = True
    labels = connected_components(graph, directed=False)[1]
    return labels[: model.njnt], labels[model.njnt :]


def solve_servo_gains(
    linkage: Linkage, scene: np.ndarray, expected: np.ndarray
) -> np.ndarray | None:
    """Return the linked actuators' gains that give their joints the gains `expected`, or None.

    The `scene` gains stay if each joint's own gain is as expected, with any coupling that they have.
    """
    rows, linked = linkage.matrix[linkage.is_linked], linkage.is_linked
    if np.allclose((scene @ rows**2)[linked], expected[linked], rtol=1e-3):
        return scene
    products = np.einsum("ai,aj->ija", rows, rows).reshape(-1, len(rows))
    diagonal = np.diag(expected * linked).ravel()
    gains: np.ndarray = np.linalg.lstsq(products, diagonal)[0].clip(0)
    return gains if np.allclose(products @ gains, diagonal, rtol=1e-6, atol=1e-6) else None


def _read_linked_law(model: mujoco.MjModel, index: int) -> Law | None:
    """Return the law of an actuator that can serve a linkage, and otherwise None."""
    law = read_law(model, index)
    on_tendon = model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_TENDON
    # A tendon's force limit applies before the gear, which the rewrite sets to 1.
    is_limited = on_tendon and model.tendon_actfrclimited[model.actuator_trnid[index, 0]]
    is_geared = model.actuator_gear[index, 0] != 1
    return None if law is None or law.back_emf or (is_limited and is_geared) else law


def _get_loop_joints(model: mujoco.MjModel, bodies: set[int]) -> list[int]:
    """Return the joints that move some of `bodies` relative to the others."""
    chains = []
    for body in bodies:
        chains.append({body})
        while body := int(model.body_parentid[body]):
            chains[-1].add(body)
    between = set.union(*chains) - set.intersection(*chains)
    return np.flatnonzero(np.isin(model.jnt_bodyid, list(between))).tolist()


def _get_tendon_joints(model: mujoco.MjModel, tendon: int) -> list[int]:
    coefficients = get_tendon_coefficients(model, tendon)
    if coefficients is None:
        return _get_loop_joints(model, get_tendon_bodies(model, tendon))
    return np.flatnonzero(coefficients).tolist()


def _get_equality_joints(model: mujoco.MjModel, index: int) -> list[int]:
    ids = [int(i) for i in (model.eq_obj1id[index], model.eq_obj2id[index]) if i >= 0]
    if model.eq_type[index] == _EQ.mjEQ_JOINT:
        return ids
    if model.eq_type[index] == _EQ.mjEQ_TENDON:
        return [joint for tendon in ids for joint in _get_tendon_joints(model, tendon)]
    by_site = model.eq_objtype[index] == mujoco.mjtObj.mjOBJ_SITE
    return _get_loop_joints(model, set(model.site_bodyid[ids].tolist() if by_site else ids))


def _solve_lengths(
    model: mujoco.MjModel, actuators: np.ndarray, known: np.ndarray, in_group: np.ndarray
) -> np.ndarray | None:
    """Return each actuator's length as coefficients of the `known` joints and a constant.

    Return None unless these joints are independent and determine the lengths linearly.
    """

    def get_coefficients(index: int, is_tendon: bool) -> np.ndarray:
        row = get_tendon_coefficients(model, index) if is_tendon else np.arange(model.njnt) == index
        return np.full(model.njnt, np.nan) if row is None else row.astype(float)

    # Equalities hold between displacements from qpos0.
    constraints = [get_coefficients(joint, False) for joint in known]
    constants = [0.0] * len(known)
    for index in np.flatnonzero(model.eq_active0).tolist():
        if not in_group[_get_equality_joints(model, index)].any():
            continue
        is_tendon, polynomial = model.eq_type[index] == _EQ.mjEQ_TENDON, model.eq_data[index, :5]
        if not (is_tendon or model.eq_type[index] == _EQ.mjEQ_JOINT) or polynomial[2:].any():
            return None
        row = get_coefficients(model.eq_obj1id[index], is_tendon)
        if model.eq_obj2id[index] >= 0:
            row -= polynomial[1] * get_coefficients(model.eq_obj2id[index], is_tendon)
        constraints.append(row)
        constants.append(polynomial[0])
    on_tendon = model.actuator_trntype == mujoco.mjtTrn.mjTRN_TENDON.value
    moments = np.array(
        [get_coefficients(model.actuator_trnid[i, 0], on_tendon[i]) for i in actuators]
    )
    system = np.array(constraints)
    if not len(moments) or np.isnan(moments).any() or np.isnan(system).any():
        return None
    weights = np.linalg.lstsq(system.T, moments.T)[0].T
    rank = np.linalg.matrix_rank(system)
    is_independent = rank == len(known) + np.linalg.matrix_rank(
        system[len(known) :].T @ system[len(known) :]
    )
    if not (is_independent and np.allclose(weights @ system, moments)):
        return None
    reference, coefficients = model.qpos0[model.jnt_qposadr], weights[:, : len(known)]
    constant = moments @ reference + weights @ constants - coefficients @ reference[known]
    return np.column_stack([coefficients, constant]).round(12)
