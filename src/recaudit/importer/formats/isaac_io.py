"""Isaac Lab's IO descriptors, which name every joint in the order that the policy uses."""

from typing import Any

from recaudit.importer.accounting import check_keys, check_width
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Rank
from recaudit.importer.formats import isaac, isaac_terms
from recaudit.importer.term_names import make_ranges

_DESCRIPTIVE = "name|mdp_type|dtype|shape|(observation|action)_type|axes|description|units"


def read_io(config: Config, context: Context) -> None:
    """Record IO descriptors. They omit command ranges and explicit actuators' gains."""
    draft = context.draft
    robot = config["articulations.robot"] or next(config["articulations"].items())[1]
    renamed = context.adopt_names(robot["joint_names"].to_names(), config.file, Rank.READ)
    joints = list(renamed.values())

    def get_joints(term: Config) -> list[str]:
        names = term["joint_names"].to_names() if term["joint_names"] else joints
        return [renamed.get(name, name) for name in names]

    actions = [(term["full_path"].value, term) for term in config["actions"].to_list()]
    action, is_relative = isaac.get_position_action(actions, config)
    driven, default = get_joints(action), robot["default_joint_pos"].map_joints(joints)
    values: dict[str, Any] = {
        "timing.control_s": config["scene.dt"].to_positive(),
        "training.physics_s": config["scene.physics_dt"].to_positive(),
        "joints.default": default,
        **isaac.read_resolved_action(action, driven, default, is_relative),
        "training.use_ctrlrange": False,
    }
    for width in action["shape"].to_list() if action["shape"] else ():
        check_width(width, context.network.output.size, "outputs", draft)
    for table in (action["extras"], action):
        check_keys(table, draft, "action.*", _DESCRIPTIVE)
    rows = config["observations.policy"].to_list()
    terms = [_read_term(row, get_joints(row), context) for row in rows]
    values["observation.terms"], options = terms, [row["overloads"] for row in rows]
    isaac_terms.record_history_order(terms, options, Config(None, config.file), draft)
    for term, entry in zip(terms, options, strict=True):
        isaac_terms.check_term_keys(term, entry, entry["params"], draft)
    # Only Isaac Lab 3 has history_newest_first, and the history_order that descriptors omit.
    if all("history" in term for term in terms) and "history_newest_first" in options[0]:
        reason = "frame if the group's history_order was time, or else term. env.yaml has it."
        draft.require("observation.stacking", reason)
    # Joints under an explicit actuator are listed with the simulator's gains, which are zero.
    stiff = [name for name, kp in robot["default_joint_stiffness"].map_joints(joints).items() if kp]
    for key, source_key in (("joints.kp", "stiffness"), ("joints.kd", "damping")):
        gains = robot[f"default_joint_{source_key}"].map_joints(joints)
        values[key] = {name: gains[name] for name in stiff} or None
    reason = f"{config.file} omits the gains of explicit actuators. Add env.yaml."
    values["training.unlisted_gains"] = {name: reason for name in joints if name not in stiff}
    if armature := robot["default_joint_armature"]:
        values["training.armature"] = armature.map_joints(joints)
    draft.record(config.file, values)
    draft.assume("as in Isaac Lab's velocity task", make_ranges(1.0, 1.0, 1.0))


def _read_term(row: Config, joints: list[str], context: Context) -> dict[str, Any]:
    draft, function, label = context.draft, row["full_path"], str(row["name"].value)
    processors = row["extras.modifiers"] or row["extras.tensor_processors"] or row["modifiers"]
    name = isaac.get_basename(function.value)
    term = isaac_terms.read_term(name, label, row["overloads"], joints, processors, draft)
    # Descriptors do not state the version, on which the quaternion order depends.
    isaac_terms.apply_isaac_conventions(term, function, None, draft)
    # joint_pos_offsets repeats the default pose.
    harmless = f"{_DESCRIPTIVE}|joint_pos_offsets|body_names"
    defaults = {"joint_vel_offsets": [0] * len(joints)}
    for table in (row["extras"], row) if "kind" in term else ():
        check_keys(table, draft, f"terms.{label}.*", harmless, defaults)
    return term
