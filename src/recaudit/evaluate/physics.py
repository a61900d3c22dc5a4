"""Find the differences in physics between the compiled simulation models of two policies.

Every array of `mjModel` and every field of `mjOption` is compared unless it is excluded here, so a
field that a later MuJoCo release adds counts as physics.
"""

import hashlib
import inspect
import re
from collections import Counter
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import mjtGeom, mjtObj, mjtTrn, mjtWrap

from recaudit.policy.directory import EnvSpec

_EXCLUDED = re.compile(
    # Rendering, names, sensors, keyframes and user data.
    r"(cam|light|mat|tex|skin|sensor|key|name|names|text|tuple)_.*"
    r"|.*_(rgba|matid|castshadow|user)|(geom|site|jnt|tendon)_group|tendon_width"
    r"|site_(size|type|dataid)"
    # Replaced by a digest per geom.
    r"|(mesh|hfield|oct)_.*"
    # Addresses, caches and sparsity patterns that the compiler derives from the compared fields.
    r"|.*(adr|_invweight0|_length0|_sameframe|_actuatorid)|(bvh|tree|B|D|M|ten_J)_(?!sleep).*"
    r"|map.*|body_(subtreemass|simple|margin|contype|conaffinity|\w+num|rootid|weldid|treeid)"
    r"|dof_(M0|length|simplenum|treeid)|geom_(aabb|rbound)|actuator_acc0|pair_signature"
)
_ELEMENT_TYPES = {
    "body": ("nbody", mjtObj.mjOBJ_BODY),
    "jnt": ("njnt", mjtObj.mjOBJ_JOINT),
    "dof": ("nv", mjtObj.mjOBJ_DOF),
    "geom": ("ngeom", mjtObj.mjOBJ_GEOM),
    "site": ("nsite", mjtObj.mjOBJ_SITE),
    "pair": ("npair", mjtObj.mjOBJ_PAIR),
    "eq": ("neq", mjtObj.mjOBJ_EQUALITY),
    "tendon": ("ntendon", mjtObj.mjOBJ_TENDON),
    "actuator": ("nactuator", mjtObj.mjOBJ_ACTUATOR),
}
"""By field prefix: the `mjModel` attribute with the element count, and the object type."""
_LABELS = {
    "opt.timestep": "time step",
    "actuator_forcerange": "torque limit",
    "jnt_actfrcrange": "torque limit",
    "jnt_range": "joint limit",
    "dof_damping": "joint damping",
    "geom_dataid": "mesh or height field digest",
    "jnt": "joint",
    "pair": "contact pair",
    "eq": "equality constraint",
}
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-9
"""MuJoCo writes MJCF with six significant digits."""


class _ModelFields(NamedTuple):
    fields: dict[str, np.ndarray]
    names: dict[str, list[str]]
    """By field prefix: a display name for each row."""


def find_physics_differences(a: EnvSpec, b: EnvSpec) -> tuple[str, ...]:
    """Return one phrase per differing model field, with its first differing values.

    Names, rendering, PD gains, the start pose and the order of actuators, geoms and contact pairs
    do not count.
    """
    first, second = _extract_physics(a), _extract_physics(b)
    differences, resized = [], set()
    for prefix, names in first.names.items():
        if len(names) != len(other_names := second.names[prefix]):
            resized.add(prefix)
            fewer, more = map(Counter, sorted((names, other_names), key=len))
            differences.append(
                f"the {_LABELS.get(prefix, prefix)} count is {len(names)} in A and "
                f"{len(other_names)} in B, such as {next(iter(more - fewer))}"
            )
    for field, values in first.fields.items():
        prefix = field.partition("_")[0]
        if prefix not in resized and field in second.fields:
            names = first.names.get(prefix, [])
            differences += _describe_difference(field, values, second.fields[field], names)
    return tuple(differences)


def _describe_difference(field: str, a: np.ndarray, b: np.ndarray, names: list[str]) -> list[str]:
    """Return a phrase about the first row in which `a` and `b` differ, or an empty list."""
    label = f"the {_LABELS[field]} ({field})" if field in _LABELS else field
    if a.shape != b.shape:
        return [f"{label} has shape {a.shape} in A and {b.shape} in B"]
    equal = a == b
    if a.dtype.kind == "f":
        equal = np.isclose(a, b, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
    rows = np.flatnonzero(~equal.all(axis=tuple(range(1, a.ndim))))
    if not len(rows):
        return []
    row = rows[0]
    if len(names) == len(a):
        label += f" of {names[row]}"
    elif len(a) > 1:
        label += f"[{row}]"
    others = f" ({len(rows)} elements differ)" if len(rows) > 1 else ""
    return [f"{label} is {_format_row(a[row])} in A and {_format_row(b[row])} in B{others}"]


def _format_row(row: np.ndarray) -> str:
    return " ".join(f"{x:.7g}" if isinstance(x, float) else str(x) for x in np.ravel(row).tolist())


def _extract_physics(env_spec: EnvSpec) -> _ModelFields:
    """Return the model's physical fields in a form that is equal for equivalent models."""
    robot, model = env_spec.robot, env_spec.robot.model
    fields = {f"opt.{name}": np.array([x]) for name, x in _get_attributes(model.opt).items()}
    # Folding a PD loop into actuators changes these two, depending on the gains.
    option = env_spec.scene.make_spec().option
    fields["opt.integrator"] = np.array([mujoco.mjtIntegrator(option.integrator).name])
    fields["opt.disableflags"] = np.array([option.disableflags])
    fields |= {
        name: value.copy()
        for name, value in _get_attributes(model).items()
        if isinstance(value, np.ndarray) and not _EXCLUDED.fullmatch(name)
    }
    for name in [name for name in fields if name.endswith("limited")]:
        if (bounds := fields.get(name.removesuffix("limited") + "range")) is not None:
            bounds[fields.pop(name) == 0] = -np.inf, np.inf
    for name in ("actuator_gainprm", "actuator_biasprm", "actuator_biastype"):
        fields[name][robot.actuator_ids] = 0
    # A group matters only if it is disabled.
    fields["actuator_group"] = (model.opt.disableactuator >> model.actuator_group.clip(0, 31)) & 1
    base_qpos = slice(robot.base_qpos, robot.base_qpos + 7)
    fields["body_pos"][robot.base] = fields["body_quat"][robot.base] = 0
    fields["qpos0"][base_qpos] = 0
    if not model.jnt_stiffness[model.body_jntadr[robot.base]]:
        fields["qpos_spring"][base_qpos] = 0
    fields["geom_dataid"] = np.array([_hash_geom_data(model, geom) for geom in range(model.ngeom)])

    rows = _select_rows(model, fields)
    external = rows["geom"][model.body_rootid[model.geom_bodyid[rows["geom"]]] != robot.base]
    if (model.geom_type[external] != mjtGeom.mjGEOM_PLANE.value).any():
        # The start position decides which obstacles the robot meets.
        fields["start position"] = robot.start_qpos[None, base_qpos][:, :2]
    for name, values in fields.items():
        prefix = name.partition("_")[0]
        if prefix in rows and len(values) == getattr(model, _ELEMENT_TYPES[prefix][0]):
            fields[name] = values[rows[prefix]]
    names = {key: [_get_display_name(model, key, i) for i in ids] for key, ids in rows.items()}
    return _ModelFields(fields, names)


def _select_rows(model: mujoco.MjModel, fields: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return, per element type, the ids that affect the simulation, in a canonical order.

    References to geoms and sites in `fields` are renumbered to that order, in place.
    """

    def has_type(field: str, *types: mjtObj | mjtTrn | mjtWrap) -> np.ndarray:
        return np.isin(fields[field], [each.value for each in types])

    wraps_geom = has_type("wrap_type", mjtWrap.mjWRAP_SPHERE, mjtWrap.mjWRAP_CYLINDER)
    constrains_site = has_type("eq_objtype", mjtObj.mjOBJ_SITE)
    drives_site = has_type("actuator_trntype", mjtTrn.mjTRN_SITE, mjtTrn.mjTRN_SLIDERCRANK)
    references: dict[str, list[tuple[str, np.ndarray | bool]]] = {
        "geom": [("pair_geom1", True), ("pair_geom2", True), ("wrap_objid", wraps_geom)],
        "site": [
            ("wrap_objid", has_type("wrap_type", mjtWrap.mjWRAP_SITE)),
            ("wrap_prm", wraps_geom),
            ("eq_obj1id", constrains_site),
            ("eq_obj2id", constrains_site),
            ("actuator_trnid", drives_site[:, None]),
        ],
    }
    active = {
        "geom": ((model.geom_contype | model.geom_conaffinity) != 0) | (model.geom_fluid[:, 0] > 0),
        "site": np.zeros(model.nsite, bool),
    }
    rows = {name: np.arange(getattr(model, count)) for name, (count, _) in _ELEMENT_TYPES.items()}
    rows["geom"] = np.lexsort((*model.geom_pos.round(4).T, model.geom_type, model.geom_bodyid))
    for prefix, columns in references.items():
        masked = [(fields[name], mask & (fields[name] >= 0)) for name, mask in columns]
        for ids, mask in masked:
            active[prefix][ids[mask].astype(int)] = True
        rows[prefix] = rows[prefix][active[prefix][rows[prefix]]]
        new_ids = np.zeros(len(active[prefix]), int)
        new_ids[rows[prefix]] = np.arange(len(rows[prefix]))
        for ids, mask in masked:
            ids[mask] = new_ids[ids[mask].astype(int)]
    rows["pair"] = np.lexsort((fields["pair_geom2"], fields["pair_geom1"]))
    rows["actuator"] = np.lexsort((*fields["actuator_trnid"].T, model.actuator_trntype))
    return rows


def _get_attributes(struct: object) -> dict[str, object]:
    members = inspect.getmembers(struct, lambda value: not callable(value))
    return {name: value for name, value in members if not name.startswith("_")}


def _hash_geom_data(model: mujoco.MjModel, geom: int) -> str:
    """Return a digest of the mesh or height field of `geom`, or "none" for a primitive."""
    index, geom_type = model.geom_dataid[geom], model.geom_type[geom]
    if geom_type == mjtGeom.mjGEOM_HFIELD.value:
        arrays = [model.hfield(index).size, model.hfield_nrow[index], model.hfield(index).data]
    elif geom_type in (mjtGeom.mjGEOM_MESH.value, mjtGeom.mjGEOM_SDF.value):
        graph = model.mesh_graphadr[index]
        arrays = [
            model.mesh_vert[model.mesh_vertadr[index] :][: model.mesh_vertnum[index]],
            model.mesh_face[model.mesh_faceadr[index] :][: model.mesh_facenum[index]],
            # The convex hull's vertex and face counts, which `maxhullvert` limits.
            model.mesh_graph[graph:][: 2 * (graph >= 0)],
        ]
    else:
        return "none"
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]


def _get_display_name(model: mujoco.MjModel, prefix: str, index: int) -> str:
    """Return the element's quoted name, or else a name derived from the elements it belongs to."""
    if prefix == "dof":
        return _get_display_name(model, "jnt", model.dof_jntid[index])
    if name := mujoco.mj_id2name(model, _ELEMENT_TYPES[prefix][1], index):
        return f"'{name}'"
    if prefix == "actuator" and model.actuator_trntype[index] == mjtTrn.mjTRN_JOINT.value:
        return _get_display_name(model, "jnt", model.actuator_trnid[index, 0])
    if prefix == "geom":
        return f"a geom of {_get_display_name(model, 'body', model.geom_bodyid[index])}"
    if prefix == "pair":
        geoms = model.pair_geom1[index], model.pair_geom2[index]
        return " with ".join(_get_display_name(model, "geom", geom) for geom in geoms)
    return f"{_LABELS.get(prefix, prefix)} {index}"
