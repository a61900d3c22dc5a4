"""Detect a config's format by its keys, and dispatch to its reader."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from recaudit.errors import RecauditError
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft
from recaudit.importer.formats import (
    isaac_env,
    isaac_io,
    leapp,
    legged_gym,
    mjlab_env,
    playground,
    rl_sar,
    unitree,
)


class Format(NamedTuple):
    """A config format. A file that has all `keys` is passed to `read`."""

    name: str
    keys: tuple[str, ...]
    read: Callable[[Config, Context], None]


FORMATS = (
    # Files that name their joints come first, so that those that only number them can follow.
    Format("LEAPP descriptor", ("models", "pipeline"), leapp.read_descriptor),
    Format("Isaac Lab IO descriptors", ("articulations", "observations"), isaac_io.read_io),
    Format("Isaac Lab env.yaml", ("scene.robot", "observations.policy"), isaac_env.read_env),
    Format("mjlab env.yaml", ("scene.entities.robot", "observations"), mjlab_env.read_env),
    Format("Unitree deploy.yaml", ("joint_ids_map", "observations"), unitree.read_deploy),
    Format("legged-gym config", ("control", "init_state"), legged_gym.read_training),
    Format("unitree_rl_gym config", ("kps", "default_angles"), legged_gym.read_player),
    Format("Booster Gym deploy config", ("common", "policy"), legged_gym.read_booster_deploy),
    Format("MuJoCo Playground config", ("ctrl_dt", "sim_dt"), playground.read_environment),
)


RUNNER_KEYS = ("algorithm", "num_steps_per_env")
"""The keys of rsl_rl's `agent.yaml`, which must be read before the weights."""


def read_runners(configs: Sequence[Config], draft: Draft) -> list[Config]:
    """Add any `agent.yaml` to the draft, and return the other configs."""
    others = []
    for config in configs:
        if all(config[key] for key in RUNNER_KEYS):
            isaac_env.read_agent(config, draft)
        else:
            others.append(config)
    return others


def read_configs(configs: Sequence[Config], context: Context) -> None:
    """Add every config to the draft."""
    configs = rl_sar.read_configs(configs, context)
    found = [(_detect_format(config), config) for config in configs]
    for fmt, config in sorted(found, key=lambda pair: FORMATS.index(pair[0])):
        fmt.read(config, context)


def _detect_format(config: Config) -> Format:
    for fmt in FORMATS:
        if all(config[key] for key in fmt.keys):
            return fmt
    known = [f"  {fmt.name}: {', '.join(fmt.keys)}" for fmt in FORMATS]
    known.append(f"  rsl_rl agent.yaml: {', '.join(RUNNER_KEYS)}")
    known.append(f"  rl_sar base.yaml: {', '.join(rl_sar.BASE_KEYS)}, under one key")
    known.append(f"  rl_sar config.yaml: {', '.join(rl_sar.POLICY_KEYS)}, under one key")
    head = f"{config.file} is in no known format. These are read, and known by their keys:"
    raise RecauditError("\n".join([head, *known, "Leave it out to get a template to fill in."]))
