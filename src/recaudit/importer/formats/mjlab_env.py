"""The `env.yaml` that mjlab saves with each run. It has all that mjlab adds to a bare robot."""

import re
from functools import partial
from typing import Any

import mujoco

from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.formats import isaac, isaac_actions
from recaudit.importer.formats.isaac_env import add_actuator_values
from recaudit.importer.formats.isaac_terms import check_term_keys, get_observed_command, read_group
from recaudit.importer.formats.mjlab import assume_clock_rest, assume_target_clipping
from recaudit.importer.settings import UNSET
from recaudit.importer.term_names import LABEL

_OPTIONS = ("integrator", "solver", "cone", "impratio", "iterations", "ls_iterations", "tolerance")
_MJCF_SPELLINGS = {"euler": "Euler", "newton": "Newton", "cg": "CG", "pgs": "PGS"}
_SENSOR_KINDS = {
    mujoco.mjtSensor.mjSENS_VELOCIMETER.value: "linear_velocity",
    mujoco.mjtSensor.mjSENS_GYRO.value: "angular_velocity",
    mujoco.mjtSensor.mjSENS_ACCELEROMETER.value: "accelerometer",
}
_UNMODELLED = r"frictionloss|viscous_damping|delay_(min|max)_lag|saturation_effort|velocity_limit"
_matches_prefix = partial(isaac.matches_pattern, prefix=True)
_CONTACT = {
    **{"contype": 1, "conaffinity": 1, "condim": 3, "priority": 0},
    **dict.fromkeys(("friction", "solref", "solimp", "margin", "gap")),
}
"""The attributes that mjlab sets on colliding geoms, with its defaults. None keeps the MJCF's."""


def read_env(config: Config, context: Context) -> None:
    """Record `env.yaml`, with the joints in MJCF order."""
    draft, robot, sim = context.draft, config["scene.entities.robot"], config["sim.mujoco"]
    joints = context.assume_order("scene", "mjlab takes the MJCF's joints in order")
    group = config["observations.actor"] or config["observations.policy"]
    entries = {name: entry for name, entry in group["terms"].items() if entry}
    terms = read_group(config, group, entries, context)
    for term, entry in zip(terms, entries.values(), strict=True):
        _apply_conventions(term, entry, context)
        check_term_keys(term, entry, entry["params"], draft)
    options = {key: sim[key].value for key in _OPTIONS if sim[key]}
    values: dict[str, Any] = {
        "timing.control_s": sim["timestep"].to_positive() * config["decimation"].to_positive(),
        "training.physics_s": sim["timestep"].to_positive(),
        "training.option": {k: _MJCF_SPELLINGS.get(str(v), v) for k, v in options.items()},
        "training.geoms": _read_contacts(robot["collisions"], context),
        "start.height_m": robot["init_state.pos"].to_floats(3)[2],
        "observation.terms": terms,
        **isaac.read_commands(config, draft, get_observed_command(terms, entries)),
    }
    if pose := robot["init_state.joint_pos"]:  # without one, mjlab takes the MJCF's keyframe
        angles = {name: _find_value(pose, name) for name in joints}
        values["joints.default"] = {n: a.to_float() if a else 0.0 for n, a in angles.items()}
    actuated = []
    for motor in robot["articulation.actuators"].to_list():
        patterns = motor["target_names_expr"] or motor["joint_names_expr"]
        members = isaac.match_joints(patterns, joints)
        actuated += members
        add_actuator_values(values, motor, members, [motor["effort_limit"]])
        if "joint_names_expr" in motor:
            assume_target_clipping(context)
        elif "stiffness" in motor:  # an actuator of the MJCF keeps its own ctrlrange
            values["training.use_ctrlrange"] = False
        if "stiffness" not in motor and ("gear" in motor or "damping" in motor):
            # A velocity actuator has only damping, and a motor neither gain.
            for key in ("joints.kp", "joints.kd"):
                values[key] = dict.fromkeys(members, 0.0) | values.get(key, {})
        if motor["command_field"].value not in (None, "position"):
            refuse_key(motor["command_field"], draft, "Only position targets are supported")
        harmless = "delay_(hold_prob|update_period|per_env_phase)"
        defaults: dict[str, Any] = {"transmission_type": "joint", "gear": 1}
        check_keys(motor, draft, "joints.*", harmless, defaults, _UNMODELLED)
    if context.scene.bare:  # a full scene keeps its own contacts and solver
        defaults = {"gravity": [0, 0, -9.81], "ls_tolerance": 0.01}
        check_keys(sim, draft, "mjcf.option.*", "jacobian|ccd_iterations", defaults)
        for patch in robot["geoms"].to_list() if robot["geoms"] else ():
            check_keys(patch, draft, "mjcf.geoms.*", "geom_names_expr|group")
    actions = _read_action_terms(config, [n for n in joints if n in actuated], values, context)
    isaac_actions.select_observed_actions(terms, entries, actions)
    values |= isaac_actions.read_actions(actions, values, draft)
    draft.record(config.file, values)


def _apply_conventions(term: dict[str, Any], entry: Config, context: Context) -> None:
    """Set the site of a `builtin_sensor` term. Other functions read the root body."""
    function, scene = isaac.get_basename(entry["func"].value), context.scene
    if function == "phase":
        assume_clock_rest(context)
    if function != "builtin_sensor" or entry["modifiers"]:
        return
    sensor = isaac.get_basename(entry["params.sensor_name"].value)
    site = scene.get_sensor_site(sensor)
    if site and (kind := _SENSOR_KINDS.get(scene.model.sensor(sensor).type[0])):
        term |= {"kind": kind, "site": site}
    elif "kind" in term:
        reason = f"the site of the sensor {sensor}, which the scene lacks, or {UNSET} for the base."
        context.draft.require_term_option([term[LABEL], term["kind"]], "site", reason)


def _read_action_terms(
    config: Config, actuated: list[str], gains: dict[str, Any], context: Context
) -> list[isaac_actions.ActionTerm]:
    actions = []
    for name, action in config["actions"].get_nonempty_items().items():
        patterns, preserve_order = action["actuator_names"], action["preserve_order"]
        driven = isaac.match_joints(patterns, actuated) if patterns else []
        if driven and isaac.match_joints(patterns, actuated, preserve_order.to_bool()) != driven:
            context.draft.warn(
                f"{preserve_order.describe()}, which mjlab ignores for joint actions up to version "
                "1.6.2: they follow the MJCF. For a later version, set action.joints in pattern order."
            )
        class_name = _infer_action_class(name, action, driven, gains)
        actions.append(isaac_actions.ActionTerm(name, class_name, action, driven))
    isaac_actions.check_classes([action.class_name for action in actions], config)
    return actions


def _infer_action_class(name: str, action: Config, driven: list[str], gains: dict[str, Any]) -> str:
    """Return the class that the file omits, or `name` if the keys and gains do not show it."""
    has_offset_flag = "use_default_offset" in action  # absolute position and velocity actions
    if name == "joint_pos":
        return isaac_actions.POSITION if has_offset_flag else isaac_actions.RELATIVE
    kp, kd = ({gains.get(key, {}).get(n) for n in driven} for key in ("joints.kp", "joints.kd"))
    if kp == {0} and has_offset_flag:
        return isaac_actions.VELOCITY
    if kp == kd == {0}:
        return isaac_actions.EFFORT
    return isaac_actions.POSITION if has_offset_flag and kp and all(kp) else name


def _read_contacts(collisions: Config, context: Context) -> dict[str, dict[str, Any]]:
    model, geoms = context.scene.model, dict[str, dict[str, Any]]()
    on_robot = [i for i in range(model.ngeom) if model.body_rootid[model.geom_bodyid[i]]]
    names = [name for i in on_robot if (name := model.geom(i).name)]
    for rule in collisions.to_list() if collisions else ():
        patterns = rule["geom_names_expr"]
        for name in names:
            if any(_matches_prefix(pattern, name, patterns) for pattern in patterns.to_names()):
                chosen = {key: _find_value(rule[key], name) for key in _CONTACT}
                values = {key: c.value if c else _CONTACT[key] for key, c in chosen.items()}
                geoms[re.escape(name)] = {k: v for k, v in values.items() if v is not None}
            elif rule["disable_other_geoms"].to_bool(default=True):
                geoms[re.escape(name)] = {"contype": 0, "conaffinity": 0}
    return geoms


def _find_value(values: Config, name: str) -> Config | None:
    """Return the scalar `values`, or the entry of the first pattern that prefixes `name`."""
    if not isinstance(values.value, dict):
        return values
    matches = (value for key, value in values.items() if _matches_prefix(key, name, values))
    return next(matches, None)
