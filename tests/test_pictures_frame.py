"""Cameras and sketches follow the ground and the upright frame, not the world and base frames."""

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import edited_copy

from recaudit import load_policy
from recaudit.replay.scene import RenderScene, get_heading
from recaudit.report.sketch import sketch_poses


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_the_camera_follows_a_sloped_floor(tmp_path):
    floor = 'name="floor" type="plane"'
    path = edited_copy(tmp_path / "policy", "scene.xml", floor, f'{floor} zaxis="0.1 0 1"')
    policy = load_policy(path)
    view = RenderScene(policy).make_view(np.array([20.0, 0, -1.3]), 0, 2)
    assert view.lookat_w[2] == pytest.approx(-2 + 0.76 * policy.robot.start_height, abs=1e-4)


def test_a_lowered_floor_and_a_rotated_base_frame_change_no_image(walker, tmp_path):
    floor = 'name="floor" type="plane"'
    path = edited_copy(tmp_path / "policy", "scene.xml", floor, f'{floor} pos="0 0 -3"')
    rotation = Rotation.from_euler("y", 90, degrees=True)
    quat, inverse = (
        " ".join(map(str, each.as_quat(scalar_first=True))) for each in (rotation, rotation.inv())
    )
    scene = path / "scene.xml"
    text = scene.read_text()
    start = text.index("<geom", text.index("<freejoint"))
    contents = text[start : text.rindex("</body>", 0, text.index("</worldbody>"))]
    replace_text(scene, contents, f'<frame quat="{inverse}">{contents}</frame>')
    replace_text(scene, "0 0 0.732 1 0 0 0", f"0 0 -2.268 {quat}")
    replace_text(scene, 'pos="0 0 0.76"', f'pos="0 0 -2.24" quat="{quat}"')
    policy = load_policy(path)

    images = []
    for each in (walker, policy):
        qpos = each.robot.start_qpos.copy()
        mujoco.mju_mulQuat(qpos[3:7], [np.cos(0.35), 0, 0, np.sin(0.35)], qpos[3:7].copy())
        assert get_heading(each.robot, qpos) == pytest.approx(0.7, abs=1e-4)
        images.append(sketch_poses(each, [qpos], 120, 90)[0].astype(float))
    assert np.abs(images[0] - images[1]).mean() < 1e-3 * images[0].max()
