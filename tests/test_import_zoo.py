"""Published policies, imported from their publishers' files, match recordings of a plain loop."""

from pathlib import Path

import numpy as np
import pytest
from importing_inputs import import_and_load
from numpy.testing import assert_allclose

from recaudit import RecauditError
from recaudit.check.trace import read_trace
from recaudit.check.trace_compare import compare_trace

SETTINGS = Path(__file__).resolve().parents[1] / "zoo"
ZOO = SETTINGS.parents[1] / "shared" / "zoo"

pytestmark = pytest.mark.skipif(not ZOO.is_dir(), reason="needs the published policies")


def import_published(tmp_path, name, *files, **options):
    paths = [SETTINGS / file if file.endswith(".toml") else ZOO / name / file for file in files]
    (network,) = (ZOO / name).glob("*.onnx")
    return import_and_load(tmp_path, network, *paths, **options)[1]


@pytest.mark.parametrize(
    ("name", "files", "trace"),
    [
        ("playground_g1", "scene.xml playground_g1.toml", "trace"),
        ("playground_go1", "scene.xml playground_go1.toml", "trace"),
        ("mjlab_g1", "scene.xml deploy.yaml", "trace"),
        ("mjlab_g1", "g1.xml deploy.yaml mjlab_g1_bare.toml", "trace_training"),
        ("rllab_g1", "scene.xml deploy.yaml", "trace"),
        ("rlgym_h1", "scene.xml h1.yaml rlgym_h1.toml", "trace"),
        ("booster_t1", "scene.xml T1_train.yaml", "trace"),
        ("himloco_go2", "scene.xml base.yaml config.yaml himloco_go2.toml", "trace_turning"),
        ("agile_g1", "scene.xml Velocity-Height-G1-History-v0.yaml agile_g1.toml", "trace"),
    ],
)
def test_an_import_matches_its_trace(tmp_path, name, files, trace):
    policy = import_published(tmp_path, name, *files.split())
    recorded = read_trace(ZOO / name / f"{trace}.npz", policy)
    comparison = compare_trace(policy, recorded)
    assert comparison.differences == []
    assert comparison.max_obs_error < 1e-4
    assert max(comparison.max_action_error, comparison.max_ctrl_error) < 1e-3
    assert comparison.step_error_rad < 1e-3
    # Unitree's deploy.yaml lacks the start height, which is 7 mm above the MJCF's.
    assert_allclose(policy.robot.start_qpos, recorded.qpos[0], atol=0.008)


def test_the_bare_robot_becomes_the_model_of_training(tmp_path):
    actual = import_published(
        tmp_path, "mjlab_g1", "g1.xml", "deploy.yaml", "mjlab_g1_bare.toml"
    ).robot
    expected = import_published(tmp_path, "mjlab_g1", "scene_training.xml", "deploy.yaml").robot
    for field in ("dof_armature", "geom_condim", "geom_priority", "geom_friction", "geom_contype"):
        assert_allclose(getattr(actual.model, field), getattr(expected.model, field), err_msg=field)
    assert np.array_equal(actual.actuators.limits, expected.actuators.limits)
    assert actual.model.opt == expected.model.opt


def test_two_configs_that_disagree_are_refused(tmp_path):
    with pytest.raises(
        RecauditError, match=r"joints.kd: T1_train.yaml has 1.0 and T1_deploy.yaml has 3.0"
    ):
        import_published(tmp_path, "booster_t1", "scene.xml", "T1_train.yaml", "T1_deploy.yaml")
    policy = import_published(tmp_path, "booster_t1", "scene.xml", "T1_deploy.yaml")
    assert policy.robot.actuators.kd.tolist() == [5, 5, 5, 5, 3, 3] * 2
