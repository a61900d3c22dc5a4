"""The LEAPP descriptor, as WBC-AGILE exports it: a graph from raw readings to joint targets."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from recaudit.errors import RecauditError, check_choice
from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Rank
from recaudit.importer.term_names import LABEL, assume_slow_commands
from recaudit.importer.weights.safetensors import read_safetensors
from recaudit.networks.dataflow import find_sources
from recaudit.networks.network import Network
from recaudit.policy.commands import VELOCITY_COMMANDS

_STATE_TERMS: dict[str, dict[str, Any]] = {
    "joint_pos": {"kind": "joint_position", "relative": False},
    "joint_vel": {"kind": "joint_velocity"},
    "projected_gravity_b": {"kind": "gravity"},
    "root_link_lin_vel_b": {"kind": "linear_velocity"},
    **{f"root_{at}lin_vel_b": {"kind": "linear_velocity", "point": "com"} for at in ("", "com_")},
    **{f"root_{at}ang_vel_b": {"kind": "angular_velocity"} for at in ("", "com_", "link_")},
    **{f"root_{at}quat_w": {"kind": "orientation"} for at in ("", "link_")},
}
"""By the attribute in `isaaclab_connection`, since `kind` does not give the frame."""
_ELEMENTS = {"orientation": ["qw", "qx", "qy", "qz"]}
_HARMLESS_PORT = "dtype|shape|type|kind|element_names|isaaclab_connection"
_GAINS = {"kp": "default_joint_stiffness", "kd": "default_joint_damping"}


def read_descriptor(config: Config, context: Context) -> None:
    """Record the ports of the descriptor's one model, and the robot of WBC-AGILE's section."""
    draft, pipeline = context.draft, config["pipeline"]
    (model_name, model), *others = config["models"].items()
    if others:
        raise config["models"].make_error("a single model; export the policy as one graph")
    _check_digest(model["parameters.sha256sum"], context)
    inputs, outputs = (
        {str(port["name"].value): port for port in model[key].to_list()}
        for key in ("inputs", "outputs")
    )
    prefix = f"{model_name}/"
    state = {
        target.removeprefix(prefix): source.removeprefix(prefix)
        for source, targets in pipeline["feedback_flow"].get_nonempty_items().items()
        for target in targets.to_names()
    }
    readings = {name: port for name, port in inputs.items() if name not in state}
    results = {name: port for name, port in outputs.items() if name not in state.values()}
    targets = [n for n, port in results.items() if port["kind"].value == "target/joint/position"]
    if len(targets) != 1 or not readings:
        raise model.make_error("a model with inputs and one output of kind target/joint/position")
    robot = config["agile.articulations.robot"]
    listed = [p for p in [*readings.values(), results[targets[0]]] if _is_joint_port(p)]
    names = list(dict.fromkeys(name for port in listed for name in _get_elements(port)))
    names = robot["joint_names"].to_names() if robot else names
    renamed = context.adopt_names(names, config.file, Rank.READ)

    def get_joints(port: Config) -> list[str]:
        return [renamed.get(name, name) for name in _get_elements(port)]

    initial = _read_initial_state(pipeline["initial_values"], prefix, context)
    terms = [_make_term(name, port, get_joints) for name, port in readings.items()]
    commands = {term["input"]: term for term in terms if term.get("kind") == "command"}
    for name in commands:
        _require_further_commands(name, readings[name], initial, context)
    values: dict[str, Any] = {
        "network.input": terms[0].pop("input"),
        "network.output": targets[0],
        "network.state": state,
        "network.initial_state": {name: value.ravel().tolist() for name, value in initial.items()},
        "observation.terms": terms,
        "action.joints": get_joints(results[targets[0]]),
        "action.scale": 1.0,
        "action.offset": 0.0,
        "training.use_ctrlrange": False,
    }
    if frequency := pipeline["configs.frequency"]:
        values["timing.control_s"] = 1 / frequency.to_positive()
    for key, source_key in {"default": "default_joint_pos", **_GAINS}.items():
        if robot[source_key]:
            values[f"joints.{key}"] = robot[source_key].map_joints(list(renamed.values()))
    for name, port in results.items():
        if port["kind"].value in _GAINS:
            gains = _evaluate_gains(name, port, state, context)
            key = f"joints.{port['kind'].value}"
            values[key] = values.get(key, {}) | gains.map_joints(get_joints(port))
        elif name != targets[0]:
            refuse_key(port["name"], draft, "Only position targets and their gains are applied")
    draft.record(config.file, values)
    assume_slow_commands(draft, config.file)
    for port in [*inputs.values(), *outputs.values()]:
        check_keys(port, draft, "terms.NAME.*", _HARMLESS_PORT)
    check_keys(pipeline, draft, "network.*", "inputs|outputs")
    for table in (pipeline["configs"], config["agile"], robot):
        check_keys(table, draft, "policy.toml keys")


def _check_digest(digest: Config, context: Context) -> None:
    path = context.files.find_network(context.draft)
    if digest and path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() != digest.value:
        refuse_key(digest, context.draft, f"{path.name} has another. Give the matching network")


def _is_joint_port(port: Config) -> bool:
    return "/joint/" in str(port["kind"].value)


def _get_elements(port: Config) -> list[str]:
    """Return the names along the last axis of `port`."""
    axes = port["element_names"].to_list()
    return (axes[-1] if axes else port["element_names"]).to_names()


def _make_term(
    name: str, port: Config, get_joints: Callable[[Config], list[str]]
) -> dict[str, Any]:
    """Return the term that feeds the input `name`. It has no kind if the reading is unknown."""
    term: dict[str, Any] = {LABEL: name, "input": name}
    if port["kind"].value == "command/body/velocity":
        return term | {"kind": "command"}
    attribute = str(port["isaaclab_connection"].value).removeprefix("state:robot:")
    term |= _STATE_TERMS.get(attribute, {})
    if attribute in ("joint_pos", "joint_vel"):
        term["joints"] = get_joints(port)
    elif "kind" in term and (port["element_names"] or term["kind"] == "orientation"):
        order = _ELEMENTS.get(term["kind"], ["x", "y", "z"])
        for element in (elements := _get_elements(port)):
            check_choice(f"element in {port.key} of {port.file}", element, order)
        term["select"] = None if elements == order else [order.index(e) for e in elements]
    return term


def _read_initial_state(file: Config, prefix: str, context: Context) -> dict[str, np.ndarray]:
    """Return the initial values by input, from the given file or the one beside the descriptor."""
    if not file:
        return {}
    name = Path(str(file.value)).name
    nearby = [path.with_name(name) for path in context.files.get_paths("config")]
    paths = context.files.get_paths("tensors") or [path for path in nearby if path.is_file()]
    if not paths:
        raise RecauditError(
            f"{file.describe()}, and that file is not beside it. It holds the network's initial "
            "state. Add it to the command."
        )
    return {key.removeprefix(prefix): value for key, value in read_safetensors(paths[0]).items()}


def _require_further_commands(
    name: str, port: Config, initial: dict[str, np.ndarray], context: Context
) -> None:
    """Ask for the name and range of each value of the command input `name` after the third."""
    draft, width = context.draft, port["shape"].to_list()[-1].to_int()
    keys = [key.removeprefix("commands.") for key in draft.entries if key.startswith("commands.")]
    first = len(VELOCITY_COMMANDS) + len(set(keys) - set(VELOCITY_COMMANDS))
    histories = {k: v for k, v in initial.items() if "command" in k and v.shape[-1:] == (width,)}
    for index in range(first, width):
        is_height = width == 4 and any("height" in other for other in (name, *histories))
        key = "commands.height" if is_height else f"commands.command_{index}"
        reason = f"the range of training for value {index + 1} of the input {name}, which "
        reason += f"{port.file} does not name. The key's last part is the name that you give it."
        if is_height:
            reason += " WBC-AGILE's G1 task has [0.4, 0.72]."
        if histories:
            stored = np.concatenate([value[..., index].ravel() for value in histories.values()])
            draft.suggestions[key] = [round(float(end), 6) for end in (stored.min(), stored.max())]
            reason += f" The initial state holds {draft.suggestions[key]}."
        draft.mark_missing(key, reason)


def _evaluate_gains(name: str, port: Config, state: dict[str, str], context: Context) -> Config:
    """Return the value of the gain output `name`, and refuse one that depends on an input."""
    network = Network(context.model, output_name=name, state=state)
    inputs = {item.name for item in context.model.graph.input}
    if find_sources(context.model.graph, name) & inputs:
        refuse_key(port["name"], context.draft, "These gains vary, and joints.* are constant")
    gains = network.run_sequence_in_runtime(np.ones((1, network.obs_size), np.float32))[0]
    return Config(gains.tolist(), port.file, name)
