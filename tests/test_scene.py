"""Scenes that are flattened and stripped, against MuJoCo's reading of the original files."""

import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest

from recaudit import RecauditError
from recaudit.importer.scene_info import SceneInfo
from recaudit.policy.description import parse_description
from recaudit.robot.robot import Robot
from recaudit.robot.scene import compile_spec, read_scene

MAIN = """
<?xml version="1.0" encoding="utf-8"?>
<mujoco><!-- a comment -- with dashes -->
  <compiler meshdir="meshes"/><include file="parts/robot.xml"/>
  <worldbody><light/><geom type="plane" size="0 0 1"/></worldbody></mujoco>"""
ROBOT = """<mujoco>
  <asset><mesh name="trunk" file="big/part.obj"/><mesh name="foot" file="small/part.obj"/></asset>
  <worldbody><body pos="0 0 0.3"><freejoint/><site name="imu"/>
    <geom type="mesh" mesh="trunk" contype="0" conaffinity="0"/>
    <body pos="0.1 0 -0.2"><joint name="hip" axis="0 1 0"/><geom type="mesh" mesh="foot"/>
      <geom size="0.05" pos="0.1 0 0" contype="0" conaffinity="0"/></body>
  </body></worldbody>
  <actuator><position joint="hip" kp="5"/></actuator><sensor><gyro site="imu"/></sensor>
</mujoco>"""


def tetrahedron(size):
    corners = f"v 0 0 0\nv {size} 0 0\nv 0 {size} 0\nv 0 0 {size}\n"
    return corners + "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


@pytest.fixture
def source(tmp_path):
    files = {
        "main.xml": MAIN,
        "parts/robot.xml": ROBOT,
        "meshes/big/part.obj": tetrahedron(0.3),
        "meshes/small/part.obj": tetrahedron(0.1),
    }
    for name, text in files.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_text(text)
    return tmp_path / "source" / "main.xml"


def dropped(model):
    data = mujoco.MjData(model)
    data.ctrl[:] = 0.5
    mujoco.mj_step(model, data, 200)
    return data.qpos


def test_a_saved_scene_moves_as_the_original_did_once_that_is_deleted(source, tmp_path):
    expected, scene = dropped(mujoco.MjModel.from_xml_path(str(source))), read_scene(source)
    scene.save(saved := tmp_path / "copy" / "scene.xml")
    shutil.rmtree(source.parent)
    np.testing.assert_array_equal(dropped(mujoco.MjModel.from_xml_path(str(saved))), expected)
    assert read_scene(saved).compute_digest() == scene.compute_digest()


def test_drawn_geoms_are_dropped_but_their_mass_is_kept(source):
    table = {
        "format": 1,
        "timing": {"control_s": 0.02},
        "joints": {"names": ["hip"], "default": 0},
        "action": {"scale": 1},
        "commands": {"forward": [0, 1]},
        "observation": {"terms": [{"kind": "gravity"}]},
    }
    model = Robot(parse_description(table, Path()), read_scene(source)).model
    assert (model.ngeom, model.nsensor) == (2, 0)
    expected = dropped(mujoco.MjModel.from_xml_path(str(source)))
    np.testing.assert_allclose(dropped(model), expected, atol=1e-9)


def test_the_digest_follows_meshes_and_not_layout(source):
    before = read_scene(source).compute_digest()
    source.write_bytes(
        MAIN.replace("\n", "\r\n\t").replace("parts/", "parts\\").encode("utf-8-sig")
    )
    assert read_scene(source).compute_digest() == before
    (source.parent / "meshes/small/part.obj").write_text(tetrahedron(0.11))
    assert read_scene(source).compute_digest() != before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('meshdir="meshes"', 'meshdir="mesh"', "mesh file .*part.obj is missing"),
        ("parts/robot.xml", "robot.xml", "Cannot read .*robot.xml"),
        ("parts/robot.xml", "main.xml", "includes itself"),
        ("<light/>", "<light>", "not valid XML.*line 5"),
        ("<light/>", "<lamp/>", "MuJoCo refuses the scene"),
        ("mujoco>", "robot>", "not MJCF"),
    ],
)
def test_a_broken_scene_is_refused_with_its_cause(source, old, new, message):
    source.write_text(MAIN.replace(old, new))
    with pytest.raises(RecauditError, match=message):
        compile_spec(read_scene(source).make_spec())


def test_the_bundled_scene_keeps_the_hash_that_its_monitor_stores(walker):
    assert walker.wiring == "8475ae19afe7eb55"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"a comment", "Füße".encode("latin-1")),
        (b"a comment", "机器人".encode("gbk")),
        (b"<light/>", b'<light name="\xbb\xfa"/><light name="\xbb\xfb"/>'),
        (b"<light/>", b'<light name="a & b <c> &nbsp; \x01 <!-- "/> R&D ]]>'),
        (b"<light/>", b'< light name = "a"pos="0 0 1" ></light >'),
        (b"<mujoco>", b'text <!DOCTYPE mujoco><mujoco xmlns="urn:a" xsi:schemaLocation="b">'),
        (b"</mujoco>", b"</mujoco><mujoco/></mujoco>\0<"),
        (b"</mujoco>", b'<custom><text name="t"><![CDATA[a<b]]></text></custom></mujoco>'),
    ],
)
def test_xml_that_only_mujoco_tolerates_gives_the_same_model(source, tmp_path, old, new):
    source.write_bytes(MAIN.encode().replace(old, new))
    expected, scene = mujoco.MjModel.from_xml_path(str(source)), read_scene(source)
    scene.save(saved := tmp_path / "copy" / "scene.xml")
    model = compile_spec(read_scene(saved).make_spec())
    assert (model.nlight, bytes(model.text_data)) == (expected.nlight, bytes(expected.text_data))
    np.testing.assert_array_equal(dropped(model), dropped(expected))
    assert read_scene(saved).compute_digest() == scene.compute_digest()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<mujoco>" + "<body>" * 100_000, "nested over 500 deep"),
        ('<!DOCTYPE m [<!ENTITY a "x"><!ENTITY b "&a;&a;">]><mujoco model="&b;"/>', "entity &b;"),
        ("<mujoco>" + '<replicate count="99">' * 5 + "</replicate>" * 5 + "</mujoco>", "replicate"),
        ('<mujoco><include file="0.xml"/></mujoco>', "more than 1,000 <include>"),
        ("<mujoco>" + "<!--" * 100_000, "malformed markup at line 1"),
    ],
    ids=["depth", "entities", "replicate", "includes", "comments"],
)
def test_xml_beyond_the_limits_is_refused(tmp_path, text, message):
    for index in range(30):
        includes = f'<include file="{index + 1}.xml"/>' * 2
        (tmp_path / f"{index}.xml").write_text(f"<mujoco>{includes}</mujoco>")
    (tmp_path / "30.xml").write_text("<mujoco/>")
    (tmp_path / "main.xml").write_text(text)
    with pytest.raises(RecauditError, match=message):
        read_scene(tmp_path / "main.xml")


URDF = """<robot name="r">{mount}<gazebo><sensor:camera/></gazebo>
  <link name="base"><inertial><mass value="3.123456789012"/>{inertia}</inertial>
    <visual><geometry><mesh filename="package://bot/meshes/skin.dae"/></geometry></visual>
    <visual><geometry><mesh filename="../meshes/broken.stl"/></geometry></visual>
    <visual><geometry><mesh filename="../meshes/big/part.obj"/></geometry></visual></link>
  <link name="leg"><inertial><mass value="1"/>{inertia}</inertial>
    <collision><geometry><mesh filename="package://bot/meshes/{collision}"/></geometry></collision></link>
  <joint name="hip" type="revolute"><parent link="base"/><child link="leg"/>
    <limit lower="-1" upper="1" effort="7"/></joint></robot>"""
MOUNT = """<link name="{0}"/>
  <joint name="mount" type="{1}"><parent link="{0}"/><child link="base"/></joint>"""


def write_urdf(source, mount="", collision="small/part.obj"):
    for name in ("skin.dae", "broken.stl"):
        (source.parent / "meshes" / name).write_text("not a mesh")
    inertia = '<inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>'
    path = source.parent / "parts" / "robot.urdf"
    path.write_text(URDF.format(mount=mount, inertia=inertia, collision=collision))
    return path


def save_and_compile(path, tmp_path):
    """Compile a saved copy of the scene at `path`, after the source directory is deleted."""
    read_scene(path).save(tmp_path / "saved" / "scene.xml")
    shutil.rmtree(tmp_path / "source")
    return mujoco.MjModel.from_xml_path(str(tmp_path / "saved" / "scene.xml"))


@pytest.mark.parametrize(
    "mount", ["", MOUNT.format("world", "fixed"), MOUNT.format("odom", "floating")]
)
def test_a_urdf_keeps_its_base_meshes_limits_and_precision(source, tmp_path, mount):
    model = save_and_compile(write_urdf(source, mount), tmp_path)
    assert (model.nq, model.body("base").mass) == (8, 3.123456789012)
    assert model.jnt_actfrcrange[1].tolist() == [-7, 7]
    assert model.geom_contype.tolist() == [0, 1]
    assert model.geom_rbound[0] == pytest.approx(3 * model.geom_rbound[1])


@pytest.mark.parametrize(("mesh", "cause"), [("skin.dae", "unreadable"), ("no.stl", "missing")])
def test_a_urdf_without_a_usable_collision_mesh_is_refused(source, mesh, cause):
    with pytest.raises(RecauditError, match=f"{mesh} of link 'leg' is {cause}"):
        read_scene(write_urdf(source, collision=mesh))


def test_an_attached_model_keeps_its_mesh_directory_and_angle_unit(source, tmp_path):
    robot = ROBOT.replace("<asset>", '<compiler meshdir="../meshes" eulerseq="zyx"/><asset>')
    robot = robot.replace('pos="0 0 0.3"', 'name="base" pos="0 0 0.3123456789" euler="10 20 30"')
    (source.parent / "parts/robot.xml").write_text(robot.replace('axis="', 'range="-9 9" axis="'))
    source.write_text("""<mujoco><compiler angle="radian" meshdir="other"/>
      <asset><model name="robot" file="parts/robot.xml"/></asset><worldbody>
      <geom type="plane" size="0 0 1"/><frame euler="0 0 1">
      <attach model="robot" body="base" prefix="robot/"/></frame></worldbody></mujoco>""")
    expected = dropped(mujoco.MjModel.from_xml_path(str(source)))
    info = SceneInfo(read_scene(source))
    assert info.resolve_joint("hip") == info.resolve_joint("robot/hip") == "robot/hip"
    np.testing.assert_allclose(dropped(save_and_compile(source, tmp_path)), expected, atol=1e-9)


def test_a_model_that_attaches_itself_is_refused(source):
    source.write_text('<mujoco><asset><model file="main.xml"/></asset></mujoco>')
    with pytest.raises(RecauditError, match="loads itself"):
        read_scene(source)
