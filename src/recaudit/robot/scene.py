"""A MuJoCo scene with its assets in memory, so that it can be hashed and copied."""

import hashlib
import xml.etree.ElementTree as ET
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mujoco
import numpy as np

from recaudit.errors import RecauditError
from recaudit.robot.mjcf_parser import MjcfParser, replace_invalid_characters
from recaudit.robot.urdf import read_urdf
from recaudit.store.files import read_bytes, write_bytes

_ASSETS = "assets"
_DIRECTORY_SETTING = {"texture": "texturedir"}
_PATH_SETTINGS = ("assetdir", "meshdir", "texturedir", "strippath")
_MAX_MODELS = 100
_VERIFIED_FIELDS = (
    *("body_mass", "body_inertia", "body_ipos", "body_pos", "body_quat", "geom_pos", "geom_size"),
    *("geom_quat", "jnt_range", "jnt_limited", "qpos0", "key_qpos", "actuator_gainprm"),
)


@dataclass(frozen=True)
class Scene:
    """One MJCF text with its includes written out, and the files that it names."""

    xml: str
    assets: Mapping[str, bytes]
    """File contents by the path that `xml` uses."""

    def make_spec(self) -> mujoco.MjSpec:
        """Parse the scene into a new `MjSpec`."""
        try:
            return mujoco.MjSpec.from_string(self.xml, assets=dict(self.assets))
        except ValueError as error:
            raise _make_scene_error(error) from error

    def save(self, path: Path) -> None:
        """Write the MJCF to `path`, and its files beside it."""
        for name, data in self.assets.items():
            write_bytes(path.parent / name, data)
        write_bytes(path, self.xml.encode())

    def compute_digest(self) -> str:
        """Hash the scene, ignoring comments, layout and source paths."""
        digest = hashlib.sha256(ET.canonicalize(self.xml, strip_text=True).encode())
        for data in self.assets.values():
            digest.update(data)
        return digest.hexdigest()


def compile_spec(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Compile `spec`, and raise MuJoCo's error as a `RecauditError`."""
    try:
        return spec.compile()
    except ValueError as error:
        raise _make_scene_error(error) from error


def read_scene(path: Path) -> Scene:
    """Read an MJCF or URDF file with everything that it includes, attaches or names."""
    assets: dict[str, bytes] = {}
    return Scene(_read_model(path, assets, []), assets)


def _read_model(path: Path, assets: dict[str, bytes], visited: list[Path]) -> str:
    """Return the model at `path` as one MJCF text, and add its files to `assets`."""
    visited.append(path)
    if len(visited) > _MAX_MODELS:
        raise RecauditError(
            f"{visited[0]} loads more than {_MAX_MODELS} <model> files, or {path} loads itself. "
            "Remove that <model>."
        )
    parser = MjcfParser(path)
    root, origins = parser.parse_root(), parser.directories
    if root.tag == "robot" and root.find("worldbody") is None:
        try:
            return _export_spec(read_urdf(root, path, assets, partial(_add_asset, assets)), path)
        except ValueError as error:
            raise RecauditError(
                f"MuJoCo refuses {path}: {str(error).strip()}\nCorrect the URDF."
            ) from error
    if root.tag != "mujoco":
        raise RecauditError(
            f"{path} is not MJCF or URDF: its root element is <{root.tag}>, not <mujoco>. Give the "
            "robot's MJCF or URDF file."
        )
    settings: dict[str, str] = {}
    for compiler in root.iter("compiler"):
        settings |= {
            key: compiler.attrib.pop(key) for key in _PATH_SETTINGS if key in compiler.attrib
        }
    models: dict[str, bytes] = {}
    for element in root.iter():
        for key in [key for key in element.attrib if key.startswith("file") and element.get(key)]:
            if element.tag == "model":  # asset directories do not apply to it
                source = _find_asset(element, key, {}, path.parent, origins[element])
                name = f"model_{len(visited)}.xml"
                models[name] = _read_model(source, assets, visited).encode()
                element.attrib.pop("content_type", None)
            else:
                source = _find_asset(element, key, settings, path.parent, origins[element])
                name = _add_asset(assets, source)
                if name != f"{_ASSETS}/{replace_invalid_characters(source.name)}":
                    element.set("name", element.get("name", source.stem))
            element.set(key, name)
    xml = _serialize_mjcf(root, path)
    return _flatten_attachments(xml, models, assets, path) if models else xml


def _add_asset(assets: dict[str, bytes], source: Path) -> str:
    """Add the file `source` to `assets` under a name that no other content has, and return it."""
    file_name = replace_invalid_characters(source.name)
    data, name = read_bytes(source), f"{_ASSETS}/{file_name}"
    if any(used.lower() == name.lower() and assets[used] != data for used in assets):
        name = f"{_ASSETS}/{len(assets)}_{file_name}"
    assets[name] = data
    return name


def _export_spec(spec: mujoco.MjSpec, path: Path) -> str:
    """Return `spec` as MJCF, at full precision."""
    spec.compiler.savecompiled = False  # compiled values are rounded to six digits
    return _serialize_mjcf(ET.fromstring(spec.to_xml()), path)


def _flatten_attachments(
    xml: str, models: dict[str, bytes], assets: dict[str, bytes], path: Path
) -> str:
    """Return `xml` with the `models` that it attaches written out."""
    try:
        spec = mujoco.MjSpec.from_string(xml, include=models, assets=assets)
        expected = spec.compile()
        xml = _export_spec(spec, path)
    except ValueError as error:
        raise _make_scene_error(error) from error
    # One file has one <compiler>, whereas each attached model is compiled with its own.
    actual = compile_spec(Scene(xml, assets).make_spec())
    for field in _VERIFIED_FIELDS:
        a, b = getattr(expected, field), getattr(actual, field)
        if a.shape != b.shape or not np.allclose(a, b, rtol=1e-9, atol=1e-9):
            raise RecauditError(
                f"{field} changes when the models that {path} attaches are merged into one file. "
                "Give all of these files the same <compiler> settings."
            )
    return xml


def _serialize_mjcf(root: ET.Element, path: Path) -> str:
    """Return well-formed XML that MuJoCo reads as it read the source of `root`."""
    for element in root.iterfind("custom/text"):
        if "data" not in element.attrib and element.text:  # CDATA, which ElementTree cannot write
            element.set("data", element.text)
            element.text = None
    # TinyXML2 has no namespaces: a default one must not qualify tags, and prefixes need no binding.
    root.attrib = {
        key: value
        for key, value in root.attrib.items()
        if key != "xmlns"
        and (
            ":" not in key
            or key.startswith("xmlns:")
            or f"xmlns:{key.split(':')[0]}" in root.attrib
        )
    }
    ET.indent(root)
    xml = replace_invalid_characters(ET.tostring(root, encoding="unicode")) + "\n"
    try:
        ET.fromstring(xml)
    except ET.ParseError as error:
        raise RecauditError(
            f"{path} has a tag or attribute with a namespace prefix, which MJCF does not define. "
            "Remove it, or expand the file with xacro first."
        ) from error
    return xml


def _make_scene_error(error: ValueError) -> RecauditError:
    return RecauditError(f"MuJoCo refuses the scene: {str(error).strip()}\nCorrect the MJCF.")


def _find_asset(
    element: ET.Element, key: str, settings: Mapping[str, str], top: Path, origin: Path
) -> Path:
    """Resolve an asset as MuJoCo does: in the asset directory, then beside the including file."""
    name = Path(element.attrib[key].replace("\\", "/"))
    if settings.get("strippath") == "true":
        name = Path(name.name)
    directory = settings.get(
        _DIRECTORY_SETTING.get(element.tag, "meshdir"), settings.get("assetdir", "")
    )
    candidates = [top / directory.replace("\\", "/") / name, origin / name]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise RecauditError(
        f"The scene's {element.tag} file {candidates[0]} is missing. Put it there, or correct "
        "the path in the MJCF."
    )
