"""Convert a publisher's files to a self-contained policy directory."""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from recaudit.engines.controller_process import ControllerSource
from recaudit.importer import mjcf
from recaudit.importer.completion import compare_with_training, complete_draft
from recaudit.importer.config import Config, read_config
from recaudit.importer.context import Context
from recaudit.importer.controller import import_controller
from recaudit.importer.description import build_table, check_conflicts
from recaudit.importer.draft import Draft
from recaudit.importer.formats import holosoma, mjlab
from recaudit.importer.formats.catalog import read_configs, read_runners
from recaudit.importer.observation import resolve_terms
from recaudit.importer.presets import apply_preset
from recaudit.importer.result import ImportResult, build_result
from recaudit.importer.scene_info import SceneInfo
from recaudit.importer.settings import InputFiles, read_overrides, read_settings
from recaudit.importer.template import write_template
from recaudit.importer.weights.reading import read_network
from recaudit.policy.description import Description, parse_description
from recaudit.policy.directory import Policy
from recaudit.policy.terms import TermFunction
from recaudit.robot.robot import Robot
from recaudit.robot.scene import Scene, read_scene
from recaudit.store.files import atomic_directory


def import_policy(
    *files: str | PathLike[str],
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    terms: Mapping[str, TermFunction] | None = None,
    controller: str | None = None,
    trust_torchscript: bool = False,
    out: str | PathLike[str] | None = None,
) -> ImportResult:
    """Write a self-contained policy directory. No code in the files is run unless it is trusted.

    Args:
        files: In any order: one network (ONNX, TorchScript, a Brax PPO checkpoint directory or an
            rsl_rl checkpoint), one MJCF or URDF, any configs (YAML or JSON) and any
            TOML files with keys of `policy.toml`, of which the last wins.
        preset: The observation layout, for a network that comes without one.
        settings: Values by dotted key, such as `{"start.keyframe": "home"}`. They override
            every file, and None unsets a value.
        terms: The functions of custom observation terms, by name.
        controller: `FILE.py:CLASS`, a controller class to run in place of a network. `files` then
            holds only the scene and any TOML settings.
        trust_torchscript: Whether to load a TorchScript network, which runs the code in it.
        out: The directory to create. Default: one under `runs/`, named after the network.

    Returns:
        The policy's path, the keys that were read and the assumptions.

    Raises:
        RecauditError: If the files are inconsistent or omit a required key, or if `out` is not
            empty. If the observation is unknown, a template is written beside `out` first.
    """
    sources, draft = InputFiles([Path(file) for file in files]), Draft()
    read_overrides(draft, {**(settings or {}), **({"preset": preset} if preset else {})})
    for path in reversed(sources.get_paths("settings")):
        read_settings(draft, path)
    if controller is not None:
        source = ControllerSource.from_text(controller)
        return import_controller(sources, draft, source, None if out is None else Path(out))
    network, scene = sources.find_network(draft), read_scene(sources.find_scene(draft))
    directory = _get_default_directory(network, draft) if out is None else Path(out)
    if not mjcf.has_floor(scene):
        scene = mjcf.add_floor(scene)
        draft.assume("the MJCF has no floor", {"floor": "a plane at z = 0"})
    configs = read_runners([read_config(path) for path in sources.get_paths("config")], draft)
    model = read_network(network, draft, trust_torchscript)
    context = Context(draft, SceneInfo(scene), model, sources)
    table = _read_sources(context, configs)
    if not draft.get("observation.terms"):
        named = directory.resolve() if directory.name in ("", "..") else directory
        raise write_template(context, named.parent / f"{named.name}.toml")
    draft.check_complete()

    description = parse_description(table, Path("the imported settings"))
    option, geoms = draft.get_table("mjcf.option"), draft.get_table("mjcf.geoms")
    scene = mjcf.set_attributes(scene, option, geoms)
    if draft.get("mjcf.obstacles") == "remove":
        scene = mjcf.remove_obstacles(scene, partial(_find_obstacles, description))
    policy = Policy(description, scene, context.model, directory, terms)
    for finding in (*policy.robot.findings, *policy.input_findings):
        draft.warn(finding)
    compare_with_training(context, policy.robot)
    with atomic_directory(directory) as staging:
        policy.save_with(context.model, staging, description.name)
    return build_result(policy, draft)


def _read_sources(context: Context, configs: list[Config]) -> dict[str, Any]:
    """Record every source in priority order, and return the `policy.toml` table."""
    draft, metadata = context.draft, mjlab.read_metadata(context)
    mjlab.read_joints(metadata, context)
    holosoma.read_metadata(context)
    read_configs(configs, context)
    mjlab.read_terms(metadata, context)
    if draft.get("preset"):
        apply_preset(context, draft.get("preset"))
    check_conflicts(draft)
    terms = resolve_terms(draft)
    if not context.is_complete:
        complete_draft(context, terms)
    return build_table(context, terms)


def _find_obstacles(description: Description, scene: Scene) -> list[str]:
    robot = Robot(description, scene)
    return [robot.model.geom(geom).name for geom in robot.terrain.obstacles]


def _get_default_directory(network: Path, draft: Draft) -> Path:
    """Return `runs/NAME`, from the network's stem or its first non-generic parent."""
    path = network.resolve()
    generic = ("policy", "model", "exported", "checkpoints", "onnx", "")
    names = [path.stem, *(parent.name for parent in path.parents)]
    specific = (name for name in names if name.rstrip("_0123456789") not in generic)
    return Path("runs") / Path(draft.get("name") or next(specific, "policy")).name
