"""Add to an MJCF what training frameworks set in Python: floor, solver and contact settings."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from recaudit.errors import RecauditError, make_choice_error
from recaudit.robot.scene import Scene

_FLOOR = {
    "name": "floor",
    "type": "plane",
    "size": "0 0 0.05",
    # Explicit, because the robot's <default> would otherwise apply to the floor too.
    "contype": "1",
    "conaffinity": "1",
    "condim": "3",
    "group": "0",
}


def has_floor(scene: Scene) -> bool:
    """Return whether any geom is fixed to the world."""
    return any(map(_has_fixed_geom, ET.fromstring(scene.xml).findall("worldbody")))


def add_floor(scene: Scene) -> Scene:
    """Return the scene with a plane at z = 0."""
    root = ET.fromstring(scene.xml)
    ET.SubElement(ET.SubElement(root, "worldbody"), "geom", _FLOOR)
    return _replace_xml(scene, root)


def remove_obstacles(scene: Scene, find_obstacles: Callable[[Scene], list[str]]) -> Scene:
    """Return the scene without the geoms whose names `find_obstacles` returns for a copy of it.

    Every geom of that copy has a name. A movable body stays, since keyframes index its joints,
    but becomes invisible, weightless and free of contacts.
    """
    root, named = ET.fromstring(scene.xml), ET.fromstring(scene.xml)
    for index, geom in enumerate(named.iterfind("worldbody//geom")):
        geom.set("name", geom.get("name") or f"unnamed {index} ")
    obstacles = find_obstacles(_replace_xml(scene, named))
    parents = {child: parent for parent in root.iter() for child in parent}
    copies = zip(root.findall("worldbody//geom"), named.findall("worldbody//geom"), strict=True)
    for geom, named_geom in copies:
        ancestors = [geom]
        while ancestors[-1] in parents:
            ancestors.append(parents[ancestors[-1]])
        # <replicate> appends a separator and an index to each name.
        suffix = r"\W*_*\d.*" if any(each.tag == "replicate" for each in ancestors) else ""
        pattern = re.escape(named_geom.attrib["name"]) + suffix
        if not any(re.fullmatch(pattern, name) for name in obstacles):
            continue
        if any(child.tag in ("joint", "freejoint") for each in ancestors for child in each):
            geom.attrib.update(contype="0", conaffinity="0", rgba="0 0 0 0")
            next(each for each in ancestors if each.tag == "body").set("gravcomp", "1")
        else:
            parents[geom].remove(geom)
    for pair in root.findall("contact/pair"):
        if pair.get("geom1") in obstacles or pair.get("geom2") in obstacles:
            parents[pair].remove(pair)
    return _replace_xml(scene, root)


def has_option(scene: Scene, name: str) -> bool:
    """Return whether the MJCF sets the <option> attribute `name`."""
    return any(name in option.attrib for option in ET.fromstring(scene.xml).findall("option"))


def set_attributes(
    scene: Scene, option: Mapping[str, Any], geoms: Mapping[str, Mapping[str, Any]]
) -> Scene:
    """Return the scene with attributes set on <option>, and on geoms by name pattern."""
    root = ET.fromstring(scene.xml)
    if option:  # a later <option> overrides an earlier one
        ET.SubElement(root, "option", _format_attributes(option))
    named = {geom.attrib["name"]: geom for geom in root.iterfind("worldbody//geom[@name]")}
    for pattern, attributes in geoms.items():
        try:
            matches = [geom for name, geom in named.items() if re.fullmatch(pattern, name)]
        except re.error as error:
            raise RecauditError(f"Invalid regex '{pattern}' in mjcf.geoms: {error}.") from error
        if not matches:
            raise make_choice_error("geom in mjcf.geoms", pattern, named)
        for geom in matches:
            geom.attrib.update(_format_attributes(attributes))
    return _replace_xml(scene, root)


def _has_fixed_geom(body: ET.Element) -> bool:
    if any(child.tag in ("joint", "freejoint") for child in body):
        return False
    return any(child.tag == "geom" or _has_fixed_geom(child) for child in body)


def _format_attributes(attributes: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for key, value in attributes.items()
    }


def _replace_xml(scene: Scene, root: ET.Element) -> Scene:
    ET.indent(root)
    return replace(scene, xml=ET.tostring(root, encoding="unicode") + "\n")
