"""Observation groups and terms, as Isaac Lab and mjlab configure them."""

import re
from collections.abc import Sequence
from typing import Any

from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft
from recaudit.importer.formats import isaac
from recaudit.importer.term_names import LABEL, find_unsupported, make_term

_HARMLESS_GROUP = "enable_corruption|nan_policy|nan_check_per_term"
_HARMLESS_TERM = "noise|delay_(per_env|hold_prob|update_period|per_env_phase)"
_HARMLESS_PARAMS = {
    "joint_position": "biased",  # a random encoder offset
    "last_action": "action_name",  # select_observed_actions applies it
    "clock": "command_name",
    "foot_contact": "sensor_name",
    "command": "command_name",
}
_HARMLESS_ENTITY = (
    r"preserve_order|(joint|body|geom|site|actuator|(fixed_)?tendon|object_collection|camera|light"
    r"|material|texture|mesh|pair)_(names|ids)"
)
"""No known term uses a selection other than its joints, which are read where they apply."""
_SENSORS = ("imu_", "pva_")
_XYZW = [1, 2, 3, 0]


def read_group(
    config: Config, group: Config, entries: dict[str, Config], context: Context
) -> list[dict[str, Any]]:
    """Return the terms of `group` for `entries`, and record the layout of their history."""
    draft, terms = context.draft, []
    isaac.check_term_order(list(entries), group, context)
    length = group["history_length"].to_int() if group["history_length"] else None
    for label, entry in entries.items():
        name, command = isaac.get_basename(entry["func"].value), entry["params"].value
        if name == "builtin_sensor":
            name = isaac.get_basename(entry["params.sensor_name"].value)
        elif name == "generated_commands" and "command_name" in entry["params"]:
            source = config["commands"][str(command["command_name"])]
            if source and not isaac.is_velocity_command(source):
                name = str(command["command_name"])
        processors = entry["modifiers"] or entry["tensor_processors"]
        joints = select_joints(entry, context.joints)
        term = read_term(name, label, entry, joints, processors, draft)
        if length is not None:
            term.pop("history", None)
            term |= {"history": length} if length > 1 else {}
        terms.append(term)
    draft.record(group.file, {"training.has_term_functions": True})
    record_history_order(terms, list(entries.values()), group["history_newest_first"], draft)
    order = group["history_order"]
    if order.value not in (None, "term", "time"):
        raise order.make_error("term or time")
    if has_history := any("history" in term for term in terms):
        stacking = "frame" if order.value == "time" and length else "term"
        draft.record(group.file, {"observation.stacking": stacking})
    harmless = "|".join([_HARMLESS_GROUP, *map(re.escape, entries)])
    harmless += "" if has_history else "|flatten_history_dim"
    defaults = {"concatenate_terms": True, "concatenate_dim": -1, "flatten_history_dim": True}
    check_keys(group, draft, "observation.*", harmless, defaults)
    return terms


def read_term(
    name: str, label: str, options: Config, joints: Sequence[str], processors: Config, draft: Draft
) -> dict[str, Any]:
    """Return the term of the function `name`. With `processors`, which are code, it has no kind."""
    term = make_term("" if processors else name, label, options, joints)
    if processors:
        reason = f"{processors.key} changes the term in code. Give its kind, or custom."
        draft.require_term_option([label], "kind", reason)
    elif term.get("kind") == "foot_contact":
        reason = f"the scene's bodies that {name} reads, in its sensor's order."
        if "geoms" not in draft.get_table(f"terms.{label}"):
            draft.require_term_option([label, "foot_contact"], "bodies", reason)
    elif name == "joint_pos":
        term["relative"] = False
    # The function's name may show what the label hides, such as a height scan called `terrain`.
    if find_unsupported(name) and name != label:
        term[LABEL] = f"{label} ({name})"
    return term


def select_joints(entry: Config, joints: Sequence[str]) -> list[str]:
    """Return the joints that the `asset_cfg` parameter of the term `entry` selects."""
    asset = entry["params.asset_cfg"]
    if asset["joint_names"]:
        return isaac.match_joints(asset["joint_names"], joints, asset["preserve_order"].to_bool())
    return asset["joint_ids"].pick_from(joints) if asset["joint_ids"] else list(joints)


def record_history_order(
    terms: list[dict[str, Any]], options: list[Config], override: Config, draft: Draft
) -> None:
    """Record `history_newest_first`, which the group's `override` or each term's `options` give."""
    stacked = [entry for term, entry in zip(terms, options, strict=True) if "history" in term]
    own_flags = [entry["history_newest_first"] for entry in stacked]  # marks each as read
    flags = [override or flag for flag in own_flags]
    reversed_flags = [flag for flag in flags if flag.to_bool()]
    if flags and len(reversed_flags) == len(flags):
        draft.record(flags[0].file, {"observation.order": "newest_first"})
    else:
        for flag in reversed_flags:
            refuse_key(flag, draft, "The terms differ, and observation.order applies to them all")


def apply_isaac_conventions(
    term: dict[str, Any], function: Config, is_xyzw: bool | None, draft: Draft
) -> None:
    """Set where Isaac Lab measures `term`, and its quaternion order (`is_xyzw` None: unknown)."""
    name, kind = isaac.get_basename(function.value), term.get("kind")
    if kind and name.startswith(_SENSORS):
        reason = f"the scene's site for the sensor that {name} reads, or none for the base."
        draft.require_term_option([term[LABEL], kind], "site", reason)
    elif kind == "linear_velocity":
        term["point"] = "com"
    elif kind == "orientation" and is_xyzw is None:
        reason = f"{_XYZW} for Isaac Lab 3, which gives x, y, z, w, or none for earlier versions."
        draft.require_term_option([term[LABEL], kind], "select", reason)
    elif kind == "orientation" and is_xyzw:
        term["select"] = _XYZW


def check_term_keys(term: dict[str, Any], options: Config, params: Config, draft: Draft) -> None:
    """Account for a term's `options` and `params`. A custom function's `params` are its own."""
    label = term[LABEL]
    kind = draft.get_table(f"terms.{label}").get("kind", term.get("kind"))
    setting = f"terms.{label}.*"
    if options["delay_max_lag"].value:
        draft.warn(f"Training delayed {label} at random. The audit does not.")
    # record_history_order reads history_newest_first in the formats that apply it.
    no_effect = "" if "history" in term else "|flatten_history_dim|history_newest_first"
    defaults = {"delay_min_lag": 0, "flatten_history_dim": True, "history_newest_first": False}
    check_keys(options, draft, setting, _HARMLESS_TERM + no_effect, defaults)
    if kind and kind != "custom":
        entity = params["asset_cfg"]
        function = isaac.get_basename(options["func"].value) if "func" in options else ""
        harmless = _HARMLESS_PARAMS.get(str(kind), "")
        check_keys(params, draft, setting, harmless, {"make_quat_unique": False})
        harmless = _HARMLESS_ENTITY + "|name" * function.startswith(_SENSORS)
        check_keys(entity, draft, setting, harmless, {"name": "robot"})


def get_observed_command(terms: list[dict[str, Any]], entries: dict[str, Config]) -> str | None:
    """Return the `command_name` of the first velocity command among `terms`."""
    labels = (term[LABEL] for term in terms if term.get("kind") == "command")
    return next((entries[label]["params.command_name"].value for label in labels), None)
