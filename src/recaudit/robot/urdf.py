"""Read a URDF into an `MjSpec` with a floating base."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Callable, Mapping
from pathlib import Path

import mujoco

from recaudit.errors import RecauditError
from recaudit.robot.mjcf_parser import replace_invalid_characters
from recaudit.store.files import read_bytes

_USED_TAGS = ("link", "joint", "material", "mujoco")


def read_urdf(
    root: ET.Element, path: Path, assets: Mapping[str, bytes], add_asset: Callable[[Path], str]
) -> mujoco.MjSpec:
    """Parse the URDF `root`. Visuals whose meshes are missing or unreadable are dropped.

    Args:
        root: The <robot> element, which is edited.
        path: The file that it came from.
        assets: The scene's files by name.
        add_asset: Adds a file to `assets`, and returns its name.
    """
    if any(element.tag.startswith("xacro:") for element in root.iter()):
        raise RecauditError(f"{path} has xacro macros. Expand it with xacro, and give the result.")
    root[:] = [child for child in root if child.tag in _USED_TAGS]
    mesh_directory = ""
    for compiler in root.iterfind("mujoco/compiler"):
        mesh_directory = compiler.attrib.pop("meshdir", mesh_directory)
        compiler.attrib.pop("strippath", None)
        compiler.attrib.pop("discardvisual", None)
    if (extension := root.find("mujoco")) is None:
        extension = ET.SubElement(root, "mujoco")
    if (settings := extension.find("compiler")) is None:
        settings = ET.SubElement(extension, "compiler")
    # Fixed links stay bodies, so that their names remain valid in settings.
    settings.attrib.update(discardvisual="false", fusestatic="false", strippath="false")
    for link in root.iterfind("link"):
        for shape in link.findall("*[geometry]"):
            if (mesh := shape.find("geometry/mesh")) is None:
                continue
            uri = mesh.get("filename", "")
            source = _find_mesh(uri, path.resolve().parent, mesh_directory)
            if source is not None and _is_readable(source):
                mesh.set("filename", add_asset(source))
            elif shape.tag == "visual":
                link.remove(shape)
            else:
                cause = (
                    "is missing. Put it in its package's directory, above or beside the URDF"
                    if source is None
                    else "is unreadable for MuJoCo. Convert it to binary STL or OBJ, and update the URDF"
                )
                raise RecauditError(
                    f"The collision mesh {uri} of link '{link.get('name')}' {cause}."
                )
    _free_base_from_world(root)
    xml = replace_invalid_characters(ET.tostring(root, encoding="unicode"))
    spec = mujoco.MjSpec.from_string(xml, assets=dict(assets))
    base = spec.worldbody.first_body()
    if base is not None and not base.joints:
        base.add_freejoint()
    return spec


def _free_base_from_world(root: ET.Element) -> None:
    """Make the joint floating by which the base is mounted on a root link that stands for the world."""
    children = {child.get("link") for child in root.iterfind("joint/child")}
    for link in root.findall("link"):
        name = link.get("name")
        joints = [
            joint
            for joint in root.iterfind("joint")
            if any(parent.get("link") == name for parent in joint.iterfind("parent"))
        ]
        if name in children or len(joints) != 1:
            continue
        if joints[0].get("type") == "floating" or (name, joints[0].get("type")) == (
            "world",
            "fixed",
        ):
            # MuJoCo reads the link named "world" as its world body.
            link.set("name", "world")
            joints[0].findall("parent")[0].set("link", "world")
            joints[0].set("type", "floating")


def _find_mesh(uri: str, directory: Path, mesh_directory: str) -> Path | None:
    """Resolve a mesh's URI without a ROS installation, from the URDF's `directory`."""
    uri = uri.replace("\\", "/")
    name = Path(re.sub(r"^\w+://", "", uri))
    candidates = [directory / mesh_directory / name, directory / name]
    if uri.startswith(("package://", "model://")):
        candidates += [parent / name for parent in directory.parents]
        # The package's directory may have another name than the package.
        candidates += [
            parent.joinpath(*name.parts[1:]) for parent in (directory, *directory.parents[:2])
        ]
    candidates += [directory.parent / name, directory / mesh_directory / name.name]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _is_readable(path: Path) -> bool:
    """Return whether MuJoCo can compile the mesh file at `path`."""
    if path.suffix.lower() not in (".stl", ".obj", ".msh"):
        return False
    spec, name = mujoco.MjSpec(), f"mesh{path.suffix}"
    spec.assets = {name: read_bytes(path)}
    spec.add_mesh(name="mesh", file=name)
    try:
        spec.compile()
    except ValueError:
        return False
    return True
