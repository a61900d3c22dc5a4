"""The table from field names to stored keys. Renaming a field here leaves the file format alone."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

STORED_KEYS = {
    # Audit chunks and rollout checkpoints (.npz). Nested records give dotted keys.
    "Records": "snapshots doomed tilt height heading probe_w outcome steps merged",
    "Snapshots": "episode delay env_state=lane",
    "EnvState": "physics step end_step status command pushes obs past_obs actions target "
    "odometer_b memory domain_params=world",
    "PhysicsState": "qpos qvel act warmstart sensordata",
    "Pushes": "step vector_w",
    "DomainParams": "noise latency_s payload friction motor_strength kick_s noise_sizes seed targets",
    "GuardState": "walker recovery red clear_steps signal peak_signal signal_at_probe red_steps "
    "alarms saturated_steps peak_joint_speed",
    # Training checkpoints (.npz).
    "_Checkpoint": "train_state=learning env_states=lanes strength curve",
    "TrainState": "params normalizer optimizer learning_rate",
    "Exploration": "recurrent noise mean",
    "ImitationState": "recent_weights optimizer env_states threshold",
    "LabelingState": "student walker recovery obs label fragility is_disturbed",
    # plan.json of an audit.
    "Plan": "parts episode_seed probe calibrated walking_tilt walking_height steady_state=calm",
    "Part": "first_episode episodes delays branches push chunk_episodes unsettled",
    "SteadyStateBounds": "tilt height lin_vel_error=miss ang_vel_xy_norm=wobble",
}
"""Every field of each stored class, as `field=key`, or as `field` where the key is the same."""


def get_stored_key(cls: type, field: str) -> str:
    """Return the key of `field`. Raise `KeyError` for a class or field that the table lacks."""
    entries = (entry.split("=") for entry in STORED_KEYS[cls.__name__].split())
    return {entry[0]: entry[-1] for entry in entries}[field]


def use_stored_keys[Record: type](cls: Record) -> Record:
    """Make pydantic read and write the dataclass `cls` under its stored keys."""
    config = {"alias_generator": partial(get_stored_key, cls), "serialize_by_alias": True}
    cls.__pydantic_config__ = config  # type: ignore[attr-defined]
    return cls


def flatten_tree(tree: Any) -> dict[str, np.ndarray]:
    """Return the arrays of a pytree by stored key."""
    arrays: dict[str, np.ndarray] = {}
    _map_with_keys(lambda key, leaf: arrays.setdefault(key, np.asarray(leaf)), tree)
    return arrays


def unflatten_tree[Tree](template: Tree, arrays: Mapping[str, np.ndarray]) -> Tree:
    """Invert `flatten_tree`, given a `template` of the same structure."""
    return _map_with_keys(lambda key, _: arrays[key], template)


def _is_record(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__module__.startswith("recaudit.")


def _map_with_keys(function: Callable[[str, Any], Any], tree: Any, prefix: str = "") -> Any:
    def map_node(path: Any, node: Any) -> Any:
        key = f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".strip(".")
        if not _is_record(node):
            return function(key, node)
        return node._make(
            _map_with_keys(function, value, f"{key}.{get_stored_key(type(node), field)}")
            for field, value in node._asdict().items()
        )

    return jax.tree.map_with_path(map_node, tree, is_leaf=_is_record)
