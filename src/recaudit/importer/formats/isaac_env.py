"""The `env.yaml` and `agent.yaml` that Isaac Lab saves with each run."""

import math
from typing import Any

from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.formats import isaac, isaac_actions, isaac_terms

_IMPLICIT = ("ImplicitActuator", "DelayedImplicitActuator")
_PD_MODELS = (*_IMPLICIT, "IdealPDActuator", "DCMotor", "DelayedPDActuator", "UnitreeActuator")
_UNMODELLED = (
    r"(actuator_|joint_)?velocity_limit(_sim)?|(dynamic_|viscous_)?friction|saturation_effort"
    r"|(min|max)_delay|joint_parameter_lookup|[XY][12]|F[sd]"
    r"|network_file|(pos|vel|torque)_scale|input_(order|idx)"
)
"""`X1` to `Fd` are the torque-speed curve and the friction of unitree_rl_lab's actuators."""
_ORDERS = {"physx": "breadth-first", "mjwarp": "depth-first"}


def read_env(config: Config, context: Context) -> None:
    """Record `env.yaml`. It has only joint patterns, so the scene gives the joint order."""
    draft, robot, sim = context.draft, config["scene.robot"], config["sim"]
    joints = _read_joint_order(config, context)
    physics_s = sim["dt"].to_positive()
    group = config["observations.policy"]
    entries = {name: entry for name, entry in group.items() if "func" in entry}
    terms = isaac_terms.read_group(config, group, entries, context)
    # Version 3.0 replaced sim.physx with sim.physics, and changed the quaternion order.
    is_xyzw = "physics" in sim if ("physics" in sim) != ("physx" in sim) else None
    for term, entry in zip(terms, entries.values(), strict=True):
        isaac_terms.apply_isaac_conventions(term, entry["func"], is_xyzw, draft)
        isaac_terms.check_term_keys(term, entry, entry["params"], draft)
    actions, gains = (
        _read_action_terms(config, joints),
        _read_actuators(robot["actuators"], joints, draft),
    )
    isaac_actions.select_observed_actions(terms, entries, actions)
    values = {
        "timing.control_s": physics_s * config["decimation"].to_positive(),
        "training.physics_s": physics_s,
        "training.use_ctrlrange": False,
        "start.height_m": robot["init_state.pos"].to_floats(3)[2],
        "joints.default": isaac.expand_values(robot["init_state.joint_pos"], joints, rest=0.0),
        "observation.terms": terms,
        **gains,
        **isaac_actions.read_actions(actions, gains, draft),
        **isaac.read_commands(config, draft, isaac_terms.get_observed_command(terms, entries)),
    }
    draft.record(config.file, values)


def read_agent(config: Config, draft: Draft) -> None:
    """Record rsl_rl's action clip, and the activation, which checkpoints omit."""
    activation = config["actor.activation"] or config["policy.activation"]
    clip = config["clip_actions"].to_symmetric_bounds()
    groups = config["obs_groups.actor"] or config["obs_groups.policy"]
    if groups and groups.to_names() not in (["policy"], ["actor"]):
        refuse_key(groups, draft, "Only the policy group is read. List all in observation.terms")
    draft.record(config.file, {"weights.activation": activation.value, "action.clip": clip})


def add_actuator_values(
    values: dict[str, Any], actuator: Config, members: list[str], limits: list[Config]
) -> None:
    """Add to `values` the gains, the armature and the lowest of `limits` for `members`."""
    tables = {
        "joints.kp": isaac.expand_values(actuator["stiffness"], members),
        "joints.kd": isaac.expand_values(actuator["damping"], members),
        "training.armature": isaac.expand_values(actuator["armature"], members),
    }
    bounds = [isaac.expand_values(limit, members) for limit in limits]
    lowest = {n: min([math.inf, *(table[n] for table in bounds if n in table)]) for n in members}
    tables["training.torque_limit"] = {n: limit for n, limit in lowest.items() if limit < math.inf}
    for key, table in tables.items():
        if table:
            values[key] = values.get(key, {}) | table


def _read_action_terms(config: Config, joints: list[str]) -> list[isaac_actions.ActionTerm]:
    entries = config["actions"].get_nonempty_items()
    classes = [isaac.get_basename(entry["class_type"].value) for entry in entries.values()]
    isaac_actions.check_classes(classes, config)
    actions = []
    for (name, entry), class_name in zip(entries.items(), classes, strict=True):
        driven = isaac.match_joints(entry["joint_names"], joints, entry["preserve_order"].to_bool())
        actions.append(isaac_actions.ActionTerm(name, class_name, entry, driven))
    return actions


def _read_joint_order(config: Config, context: Context) -> list[str]:
    ordering = config["scene.robot.joint_ordering"]
    if isinstance(ordering.value, list):
        context.adopt_names(ordering.to_names(), config.file, Rank.READ)
        return context.joints
    if ordering:
        if str(ordering.value).lower() not in _ORDERS:
            reason = f"the joints in the policy's order, since {ordering.describe()}."
            context.draft.require("joints.names", reason)
        order = _ORDERS.get(str(ordering.value).lower(), "scene")
        return context.assume_order(order, ordering.describe())
    physics = config["sim.physics.class_type"] or config["sim.physics"]
    if config["sim.newton_cfg"] or "newton" in str(physics.value).lower():
        return context.assume_order("depth-first", "Isaac Lab on Newton lists joints depth first")
    return context.assume_order("breadth-first", "Isaac Lab lists joints breadth first")


def _read_actuators(groups: Config, joints: list[str], draft: Draft) -> dict[str, Any]:
    values: dict[str, Any] = {"training.control": "position"}
    for group in [group for _, group in groups.items() if group]:
        model = isaac.get_basename(group["class_type"].value)
        members = isaac.match_joints(group["joint_names_expr"], joints)
        solver_limit = group["joint_effort_limit"] or group["effort_limit_sim"]
        legacy_limit, model_limit = group["effort_limit"], group["actuator_effort_limit"]
        if model in _IMPLICIT:  # its actuator_effort_limit only clips the reported torque
            limits = [solver_limit or legacy_limit]
        else:
            limits, values["training.control"] = [solver_limit, model_limit or legacy_limit], "pd"
        if model not in _PD_MODELS:
            draft.warn(f"Training used {model} actuators. They run as a plain PD loop.")
        add_actuator_values(values, group, members, limits)
        reason = f"{group.key} in {group.file} leaves it to the USD file or an actuator model."
        draft.record(group.file, {"training.unlisted_gains": dict.fromkeys(members, reason)})
        defaults = {"control_mode": "position"}
        superseded = "Va|effort_limit_sim"
        check_keys(group, draft, "joints.*", superseded, defaults, _UNMODELLED)
    return values
