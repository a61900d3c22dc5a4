"""The policy directory: `policy.toml`, `policy.onnx` and the scene."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import onnx

from recaudit.engines.config import Compute
from recaudit.engines.controller_process import ControllerSource
from recaudit.engines.factory import resolve_compute
from recaudit.errors import RecauditError, check_choice
from recaudit.networks.network import read_onnx
from recaudit.policy.commands import Commands, fix_commands
from recaudit.policy.description import (
    DEFAULT_CONTROLLER_SPEED,
    FORMAT,
    ControllerDescription,
    Description,
    Fall,
    parse_description,
)
from recaudit.policy.observer import Observer
from recaudit.policy.routing import build_network
from recaudit.policy.sensors import make_robot
from recaudit.policy.term_config import CustomTerm
from recaudit.policy.term_identity import hash_terms
from recaudit.policy.terms import TermFunction
from recaudit.robot.scene import Scene, read_scene
from recaudit.store.files import read_toml, write_bytes
from recaudit.store.paths import get_bundled_path

DESCRIPTION = "policy.toml"
NETWORK = "policy.onnx"
SCENE = "scene.xml"
CRITIC = "critic.onnx"
"""The value network of a policy that recaudit trained."""

PAST_FRAMES = 4
"""Earlier observations kept for the monitor of a policy that does not observe its velocity."""


class EnvSpec:
    """A policy without its network: the robot, its observations and its action mapping."""

    def __init__(
        self,
        description: Description,
        scene: Scene,
        terms: Mapping[str, TermFunction] | None = None,
    ) -> None:
        self.description, self.scene, self.terms = description, scene, dict(terms or {})
        for name in self.terms:
            check_choice("custom term", name, description.custom_names)
        self.robot = make_robot(description, scene)
        self.observer = Observer(description.observation, self.robot, self.terms)

    @property
    def command_ranges(self) -> np.ndarray:
        """The low and high end of each command, starting with forward, sideways and yaw."""
        return np.array(list(self.description.commands.ranges.values()))

    @property
    def past_frames(self) -> int:
        """The number of earlier observations that a snapshot stores."""
        for layout in self.observer.slots:
            if layout.term.kind == "linear_velocity" or len(layout.index) > 1:
                return 0
        return PAST_FRAMES

    @cached_property
    def wiring(self) -> str:
        """A hash of the scene and description. Policies with equal hashes are interchangeable."""
        unhashed = {"name", "scene", "network"}
        table = self.description.model_dump(exclude=unhashed, exclude_defaults=True)
        if further_names := self.description.commands.further_names:
            table["command_order"] = further_names  # sort_keys would discard it
        text = json.dumps(table, sort_keys=True)
        return hash_parts(text.encode(), self.scene.compute_digest().encode())

    def require_network(self) -> None:
        """Raise `RecauditError` if a controller class takes the place of the network."""

    def resolve_compute(self, compute: Compute) -> Compute:
        """Return `compute` with the engine and batch size resolved for this robot."""
        return resolve_compute(compute, self.robot.model)

    def with_fall_rule(self, fall: Fall) -> Self:
        """Return a copy with `fall` as its `[fall]` table."""
        return self._with_table("fall", fall)

    def with_command_values(self, command_values: Mapping[str, float]) -> Self:
        """Return a copy whose `[commands]` have zero width at `command_values`."""
        ranges = fix_commands(self.description.commands.ranges, None, command_values)
        return self._with_table("commands", Commands.model_validate(ranges))

    def _with_table(self, name: str, table: Fall | Commands) -> Self:
        result = copy.copy(self)
        result.description = self.description.model_copy(update={name: table})
        for cached_hash in ("wiring", "fingerprint"):
            vars(result).pop(cached_hash, None)
        return result

    def save_with(self, network: onnx.ModelProto, directory: Path, name: str | None) -> None:
        """Write a self-contained policy directory around a network."""
        ports = self.description.network.model_copy(update={"file": NETWORK})
        changes = {"name": name, "scene": SCENE, "network": ports}
        self.scene.save(directory / SCENE)
        write_bytes(directory / NETWORK, network.SerializeToString())
        text = self.description.model_copy(update=changes).to_toml()
        write_bytes(directory / DESCRIPTION, text.encode())


class Policy(EnvSpec):
    """A frozen policy with its robot, validated against each other."""

    def __init__(
        self,
        description: Description,
        scene: Scene,
        model: onnx.ModelProto,
        path: Path,
        terms: Mapping[str, TermFunction] | None = None,
    ) -> None:
        super().__init__(description, scene, terms)
        self.path = path
        self.name = description.name or path.resolve().name
        self.network, self.input_findings = build_network(model, description, self.observer)
        if self.network.output.size != len(self.robot.driven):
            raise RecauditError(
                f"The network gives {self.network.output.size} actions for "
                f"{len(self.robot.driven)} driven joints. Correct joints.names or action.joints."
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of `wiring` and the weights, independent of the directory path."""
        graph = self.network.model.graph.SerializeToString(deterministic=True)
        parts = [self.wiring.encode(), self.network.output.name.encode(), graph]
        ports = self.description.network
        if ports.state or ports.initial_state or not self.network.takes_flat_obs:
            indices = {name: index.tolist() for name, index in self.network.obs_indices.items()}
            parts.append(json.dumps([ports.state, indices], sort_keys=True).encode())
            parts.append(self.network.initial_memory.tobytes())
        return hash_parts(*parts)

    @property
    def identity(self) -> str:
        """The fingerprint with a hash of any custom terms: everything that a result depends on.

        It is not cached, because a term can read state that changes between two calls.
        """
        functions = [
            layout.raw
            for layout in self.observer.slots
            if isinstance(layout.term, CustomTerm) and layout.term.name in self.terms
        ]
        if not functions:
            return self.fingerprint
        return f"{self.fingerprint}-{hash_terms(functions, self.robot)}"

    def save(self, directory: Path) -> None:
        """Write a self-contained copy."""
        if (self.path / CRITIC).is_file():
            write_bytes(directory / CRITIC, (self.path / CRITIC).read_bytes())
        self.save_with(self.network.model, directory, self.name)


type PolicyLike = Policy | str | PathLike[str] | None
"""A loaded policy, the path of its directory, or None for the bundled walker."""


def load_policy(
    policy: PolicyLike = None,
    terms: Mapping[str, TermFunction] | None = None,
    *,
    controller: str | None = None,
) -> Policy:
    """Load a policy directory without running any code from it.

    Args:
        policy: The directory. Default: the bundled walker. A loaded policy is returned unchanged.
        terms: The functions of the policy's custom observation terms, by name.
        controller: `FILE.py:CLASS`, a controller class to run in place of any network. It takes
            the scene, command ranges and fall rule of `policy`, which may also be an MJCF file.
    """
    if isinstance(policy, Policy):
        if controller is None:
            return policy
        return _load_controller(policy.description, policy.scene, policy.path, controller)
    path = get_bundled_path("walker") if policy is None else Path(policy)
    if controller is not None and path.is_file() and path.suffix != ".toml":
        return _load_controller(None, read_scene(path), path.parent, controller)
    if path.name == DESCRIPTION:
        path = path.parent
    if not (path / DESCRIPTION).is_file():
        problem = f"it has no {DESCRIPTION}" if path.exists() else "it does not exist"
        raise RecauditError(
            f"{path} is not a policy directory: {problem}. Create one with `recaudit import` or "
            "`recaudit train walk`."
        )
    description, scene = read_env_spec(path / DESCRIPTION)
    if controller is not None or isinstance(description, ControllerDescription):
        for name in terms or ():
            check_choice("custom term", name, ())
        return _load_controller(description, scene, path, controller)
    return Policy(description, scene, read_onnx(path / description.network.file), path, terms)


def _load_controller(
    description: Description | ControllerDescription | None,
    scene: Scene,
    path: Path,
    controller: str | None,
) -> Policy:
    from recaudit.policy.controller import ControllerPolicy  # it subclasses Policy

    if not isinstance(description, ControllerDescription):
        default = {"commands": {"forward": [DEFAULT_CONTROLLER_SPEED] * 2}}
        table = description.model_dump(include={"commands", "fall"}) if description else default
        description = ControllerDescription(format=FORMAT, controller=None, **table)
    source = None if controller is None else ControllerSource.from_text(controller)
    return ControllerPolicy(description, scene, path, source)


def read_env_spec(path: Path) -> tuple[Description, Scene]:
    """Read a description and the scene that it names."""
    description = parse_description(read_toml(path), path)
    return description, read_scene(path.parent / description.scene)


def read_class_name(path: Path) -> str | None:
    """Return the class that the directory `path` was written for, if it is a controller's."""
    if not (path / DESCRIPTION).is_file():
        return None
    record = getattr(parse_description(read_toml(path / DESCRIPTION), path), "controller", None)
    return record and record.class_name


def hash_parts(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def load_policies(
    paths: Sequence[Path],
    terms: Mapping[str, TermFunction] | None,
    controllers: Sequence[str] = (),
) -> list[Policy]:
    """Load each policy with the `terms` that it declares. Reject a term that none declares.

    `controllers` has one `FILE.py:CLASS` per path, or a single one. That serves each directory of
    a controller class with its name, or else the last path.
    """
    if len(controllers) not in (0, 1, len(paths)):
        raise RecauditError(
            f"Got {len(controllers)} --controller options for {len(paths)} policies."
        )
    assigned: list[str | None] = list(controllers) or [None] * len(paths)
    if len(assigned) < len(paths):
        class_name = controllers[0].rpartition(":")[2]
        assigned = [controllers[0] if read_class_name(p) == class_name else None for p in paths]
        assigned[-1] = assigned[-1] if any(assigned) else controllers[0]
    policies = [load_policy(p, controller=c) for p, c in zip(paths, assigned, strict=True)]
    terms = terms or {}
    declared = sorted({name for policy in policies for name in policy.description.custom_names})
    for name in terms:
        check_choice("custom term", name, declared)
    for index, policy in enumerate(policies):
        if names := terms.keys() & policy.description.custom_names:
            policies[index] = load_policy(policy.path, {name: terms[name] for name in names})
    return policies
