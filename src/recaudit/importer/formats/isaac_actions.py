"""The action terms of Isaac Lab and mjlab: position, velocity and effort, concatenated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from recaudit.errors import RecauditError
from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.draft import Draft
from recaudit.importer.formats import isaac
from recaudit.importer.term_names import LABEL

POSITION, RELATIVE = "JointPositionAction", "RelativeJointPositionAction"
VELOCITY, EFFORT = "JointVelocityAction", "JointEffortAction"
_CLASSES = (POSITION, RELATIVE, VELOCITY, EFFORT)


class ActionTerm(NamedTuple):
    """An action term, with the joints that it drives in the order of its outputs."""

    name: str
    class_name: str
    config: Config
    joints: list[str]


def check_classes(classes: Sequence[str], config: Config) -> None:
    """Refuse action `classes` that `policy.toml` cannot express."""
    if not classes or not set(classes) <= set(_CLASSES) or {POSITION, RELATIVE} <= set(classes):
        raise RecauditError(
            f"{config.file} has the actions {', '.join(classes) or 'none'}. Only {VELOCITY}, "
            f"{EFFORT} and either {POSITION} or {RELATIVE} can be read. If they set joint targets, "
            "leave the file out and describe the policy in a TOML file."
        )


def read_actions(
    actions: Sequence[ActionTerm], gains: dict[str, Any], draft: Draft
) -> dict[str, Any]:
    """Return the draft's keys for `actions`. `gains` has the actuators' `joints.kp` and `kd`."""

    def get_joints(*classes: str) -> list[str]:
        return [name for term in actions if term.class_name in classes for name in term.joints]

    tables: dict[str, dict[str, float]] = {}
    for _, class_name, action, joints in actions:
        values = {"action.scale": isaac.expand_values(action["scale"], joints, rest=1.0)}
        values |= isaac.read_target_bounds(action["clip"], joints)
        flag, offset = (
            "use_zero_offset" if class_name == RELATIVE else "use_default_offset",
            action["offset"],
        )
        if class_name == EFFORT or not action[flag].to_bool(default=True):
            values["action.offset"] = isaac.expand_values(offset, joints, rest=0.0)
        for key, table in values.items():
            if table:
                tables[key] = tables.get(key, {}) | table
        # The actuator would add its PD torque towards a zero target.
        for key in {VELOCITY: ["joints.kp"], EFFORT: ["joints.kp", "joints.kd"]}.get(
            class_name, ()
        ):
            if any(gains.get(key, {}).get(name) for name in joints):
                refuse_key(action, draft, f"A {class_name} needs {key} = 0 for its joints")
        defaults = {"asset_name": "robot", "entity_name": "robot", "transmission_type": "joint"}
        check_keys(action, draft, "action.*", "debug_vis", defaults)
    return tables | {
        "action.joints": get_joints(*_CLASSES),
        "action.relative": bool(get_joints(RELATIVE)) or None,
        "action.torque_joints": get_joints(EFFORT) or None,
        "training.velocity_joints": get_joints(VELOCITY),
    }


def select_observed_actions(
    terms: list[dict[str, Any]], entries: dict[str, Config], actions: Sequence[ActionTerm]
) -> None:
    """Restrict each `last_action` term that has an `action_name` to that action's outputs."""
    owners = [action.name for action in actions for _ in action.joints]
    for term in terms if len(actions) > 1 else ():
        if term.get("kind") == "last_action" and (
            name := entries[term[LABEL]]["params.action_name"]
        ):
            term["select"] = [index for index, owner in enumerate(owners) if owner == name.value]
