"""Import a scene for a controller class. The class supplies all but the commands and the fall rule."""

from collections.abc import Mapping
from pathlib import Path

from recaudit.engines.controller_process import ControllerSource
from recaudit.errors import RecauditError
from recaudit.importer import mjcf
from recaudit.importer.draft import Draft
from recaudit.importer.result import ImportResult, build_result
from recaudit.importer.settings import InputFiles
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.description import DEFAULT_CONTROLLER_SPEED, FORMAT, parse_description
from recaudit.robot.scene import read_scene
from recaudit.store.files import atomic_directory
from recaudit.text import format_names

_SECTIONS = ("commands", "fall")


def import_controller(
    sources: InputFiles, draft: Draft, source: ControllerSource, out: Path | None
) -> ImportResult:
    """Verify the class on the scene in `sources`, and write a policy directory without it."""
    if unused := [*sources.get_paths("network"), *sources.get_paths("config")]:
        raise RecauditError(
            f"A controller class loads its own networks and configs, so {unused[0]} would be "
            "unused. Give only the scene and a TOML file of settings, or leave out --controller."
        )
    allowed = (*_SECTIONS, "name", "scene", "format", "mjcf")
    if unused_keys := [key for key in draft.entries if key.partition(".")[0] not in allowed]:
        raise RecauditError(
            f"A controller class does not use the settings {format_names(unused_keys)}. It takes "
            "name and the keys of commands, fall and mjcf. Remove the others."
        )
    scene = read_scene(sources.find_scene(draft))
    scene = mjcf.set_attributes(
        scene, draft.get_table("mjcf.option"), draft.get_table("mjcf.geoms")
    )
    reason = "no command range was given"
    draft.assume(reason, {"commands.forward": [DEFAULT_CONTROLLER_SPEED] * 2})
    table: dict[str, object] = {"format": FORMAT, "name": draft.get("name"), "controller": None}
    table |= {section: _get_section(draft, section) for section in _SECTIONS}
    description = parse_description(table, Path("the imported settings"))
    directory = out or Path("runs") / Path(description.name or source.class_name).name
    if draft.get("mjcf.obstacles") == "remove":
        scene = mjcf.remove_obstacles(
            scene,
            lambda named: _find_obstacles(ControllerPolicy(description, named, directory, source)),
        )
    policy = ControllerPolicy(description, scene, directory, source)
    for finding in policy.robot.findings:
        draft.warn(finding)
    with atomic_directory(directory) as staging:
        policy.save(staging)
    return build_result(policy, draft)


def _get_section(draft: Draft, section: str) -> Mapping[str, object]:
    keys = [key for key in draft.entries if key.startswith(f"{section}.")]
    return {key.partition(".")[2]: draft.get(key) for key in keys if draft.get(key) is not None}


def _find_obstacles(policy: ControllerPolicy) -> list[str]:
    return [policy.robot.model.geom(geom).name for geom in policy.robot.terrain.obstacles]
