"""The `deploy.yaml` of unitree_rl_lab and unitree_rl_mjlab."""

import json
from typing import Any

from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Rank
from recaudit.importer.formats import isaac
from recaudit.importer.formats.isaac_terms import check_term_keys, select_joints
from recaudit.importer.term_names import make_term

_GROUP_OPTIONS = ("use_gym_history", "scale_first")


def read_deploy(config: Config, context: Context) -> None:
    """Record `deploy.yaml`. Every list except the gains is in policy order."""
    actuators = config["joint_ids_map"]
    joints = context.joints or _infer_joint_names(actuators, context)
    actuators.to_floats(len(joints))
    values: dict[str, Any] = {
        "timing.control_s": config["step_dt"].to_positive(),
        "joints.default": config["default_joint_pos"].map_joints(joints),
        "training.use_ctrlrange": False,
        **_read_gains(config, joints, context),
        **isaac.read_commands(config, context.draft, "base_velocity"),
        **_read_observation(config["observations"], joints, context),
    }
    actions = list(config["actions"].get_nonempty_items().items())
    action, is_relative = isaac.get_position_action(actions, config)
    driven = action["joint_ids"].pick_from(joints) if action["joint_ids"] else joints
    values |= isaac.read_resolved_action(action, driven, values["joints.default"], is_relative)
    # joint_ids is the resolved form of joint_names.
    check_keys(action, context.draft, "action.*", "joint_names")
    check_keys(config, context.draft, "the keys of policy.toml")
    context.draft.record(config.file, values)


def _read_gains(config: Config, joints: list[str], context: Context) -> dict[str, Any]:
    """Return the gains, which unitree_rl_lab lists by motor and unitree_rl_mjlab by policy."""
    draft, scene, actuators = context.draft, context.scene, config["joint_ids_map"]
    lists = {"joints.kp": config["stiffness"], "joints.kd": config["damping"]}
    count = len(config["stiffness"].to_floats())

    def read_lists(order: str) -> dict[str, Any]:
        if order == "policy":
            return {key: gains.map_joints(joints) for key, gains in lists.items()}
        ordered = {key: actuators.pick_from(gains.to_floats(count)) for key, gains in lists.items()}
        return {key: dict(zip(joints, gains, strict=True)) for key, gains in ordered.items()}

    if order := draft.get("config.gain_order"):
        return read_lists(order)
    if count <= max(row.to_int() for row in actuators.to_list()):
        return read_lists("policy")
    by_motor = read_lists("motor")
    if count != len(joints) or by_motor == read_lists("policy"):
        return by_motor
    if scene.order_joints("scene", joints) != joints == scene.order_joints("breadth-first", joints):
        reason = "a breadth-first policy comes from unitree_rl_lab, which lists gains by motor"
        draft.assume(reason, {"config.gain_order": "motor"})
        return by_motor
    if not all(any(e.rank == Rank.EXPORTED for e in draft.entries.get(key, ())) for key in lists):
        draft.mark_missing(
            "config.gain_order",
            f"the order of stiffness and damping in {config.file}: motor (unitree_rl_lab) or "
            "policy (unitree_rl_mjlab). The two give different gains.",
        )
        return by_motor
    return {}  # the network's metadata has the gains by joint name


def _infer_joint_names(actuators: Config, context: Context) -> list[str]:
    """Name the policy's joints, although the file only numbers the real robot's motors.

    A scene need not list its motors as the robot does. A reading of the map is trusted only if
    it gives an order in which a simulator lists joints.
    """
    scene, draft = context.scene, context.draft
    highest = max(row.to_int() for row in actuators.to_list())
    # Motor numbers may also count placeholder actuators outside the robot.
    numberings: list[tuple[str, list[Any]]] = [
        ("joints", scene.order_joints("scene")),
        ("actuators", scene.order_joints("actuators")),
        ("actuators, those outside the robot included", scene.actuator_joints),
    ]
    candidates = {
        what: actuators.pick_from(names)
        for what, names in numberings
        if highest < len(names) and set(actuators.pick_from(names)) <= set(scene.joints)
    }
    for order in ("breadth-first", "scene", "depth-first"):
        for what, names in candidates.items():
            if names == scene.order_joints(order, names):
                reason = f"joint_ids_map counts the scene's {what}, which gives the {order} order"
                draft.assume(reason, {"joints.names": names})
                return names
    choices = "breadth-first (Isaac Lab), scene (mjlab), or the names in the policy's order"
    if candidates:
        names = list(candidates.values())[-1]
        choices += f". Counting the scene's actuators gives {json.dumps(names)}"
    draft.mark_missing(
        "joints.names",
        f"{actuators.file} numbers the robot's motors up to {highest}, and the scene's "
        f"{len(scene.controllable)} joints do not seem to be in that order. Choices: {choices}.",
    )
    draft.check_complete()
    return []


def _read_observation(group: Config, joints: list[str], context: Context) -> dict[str, Any]:
    if isinstance(group.value, dict) and list(group.value) == ["obs"]:
        group = group["obs"]  # newer files name the network's input
    entries = {name: term for name, term in group.items() if name not in _GROUP_OPTIONS}
    for entry in entries.values():
        if not isinstance(entry.value, dict | None):
            refuse_key(entry, context.draft, "It is no term. Reproduce it with observation.*")
    entries = {name: term for name, term in entries.items() if isinstance(term.value, dict)}
    isaac.check_term_order(list(entries), group, context)
    terms = []
    for name, entry in entries.items():
        ids = entry["params.joint_ids"] or entry["params.asset_cfg.joint_ids"]
        is_resolved = isinstance(ids.value, list)
        chosen = ids.pick_from(joints) if is_resolved else select_joints(entry, joints)
        term = make_term(name, name, entry, chosen)
        check_term_keys(term, entry, entry["params"], context.draft)
        if "clip" in term and group["scale_first"].to_bool():
            scale = term.get("scale", 1.0)
            if isinstance(scale, list) or scale <= 0:
                raise entry["scale"].make_error("one positive number with scale_first")
            term["clip"] = [bound / scale for bound in term["clip"]]
        terms.append(term)
    values: dict[str, Any] = {"observation.terms": terms}
    if group["use_gym_history"].to_bool():
        if len({term.get("history", 1) for term in terms}) > 1:
            raise group["use_gym_history"].make_error("false, as history_length varies")
        values["observation.stacking"] = "frame"
    if "joint_pos" in entries and "relative" not in context.draft.get_table("terms.joint_pos"):
        context.draft.mark_missing(
            "terms.joint_pos.relative",
            "true if training subtracted the default pose. In a deploy.yaml the name is used for both.",
        )
    if "gait_phase" in entries and "terms.clock" not in context.draft:
        context.draft.warn(
            f"{group.file} does not say whether the gait clock stops under a zero command. "
            "terms.clock.rest_below sets that."
        )
    return values
