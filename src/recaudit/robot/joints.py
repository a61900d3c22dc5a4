"""Look up model elements by name, and expand per-joint settings."""

import re
from collections.abc import Sequence

import mujoco
import numpy as np

from recaudit.errors import RecauditError, make_choice_error
from recaudit.robot.config import PerJoint


def find_element(model: mujoco.MjModel, kind: str, name: str) -> int:
    """Return the id of the `body`, `joint`, `site` or `key` called `name`."""
    count = {"body": model.nbody, "joint": model.njnt, "site": model.nsite, "key": model.nkey}[kind]
    names = [getattr(model, kind)(index).name for index in range(count)]
    if not name or name not in names:
        raise make_choice_error("keyframe" if kind == "key" else kind, name, filter(None, names))
    return names.index(name)


def find_joints(model: mujoco.MjModel, names: Sequence[str]) -> np.ndarray:
    """Return the ids of the joints `names`, which must be hinges or slides."""
    ids = np.array([find_element(model, "joint", name) for name in names])
    for name, kind in zip(names, model.jnt_type[ids], strict=True):
        if kind not in (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value):
            raise RecauditError(f"'{name}' is a free or ball joint. List only hinges and slides.")
    return ids


def expand_per_joint(
    key: str, value: PerJoint | None, names: Sequence[str], fallback: float | np.ndarray = np.nan
) -> np.ndarray:
    """Return one value per joint in `names`, with `fallback` for those that `value` omits.

    In a table, a joint's name overrides a pattern, and a later pattern overrides an earlier one.
    """
    values = np.array(np.broadcast_to(fallback, len(names)), float)
    if isinstance(value, dict):
        for pattern in sorted(value, key=lambda pattern: pattern in names):
            values[_match_joints(key, pattern, names)] = value[pattern]
    elif isinstance(value, list) and len(value) != len(names):
        raise RecauditError(
            f"{key} has {len(value)} values for {len(names)} joints. Give one for each, in order."
        )
    elif value is not None:
        values[:] = value
    return values


def require_all(key: str, values: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return `values`, or raise if the setting `key` leaves any joint NaN."""
    if missing := [name for name, value in zip(names, values, strict=True) if np.isnan(value)]:
        raise RecauditError(f"{key} has no value for {', '.join(missing)}. Add it.")
    return values


def _match_joints(key: str, pattern: str, names: Sequence[str]) -> list[int]:
    if pattern in names:
        return [names.index(pattern)]
    try:
        matches = [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
    except re.error as error:
        raise RecauditError(f"'{pattern}' in {key} is no regular expression: {error}.") from error
    if not matches:
        raise make_choice_error(f"joint in {key}", pattern, names)
    return matches
