"""The regression gate of `compare`: matched rules, tracking, command ranges and physics."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import cli, edited_copy

from recaudit import RecauditError, load_policy, write_report
from recaudit.env.conditions import Conditions
from recaudit.env.env import make_initial_states
from recaudit.env.state import PROBE, PUSH
from recaudit.evaluate.comparison import Comparison
from recaudit.evaluate.matching import apply_fall_rule, find_narrowed_ranges, transfer_to_scene
from recaudit.evaluate.physics import find_physics_differences
from recaudit.evaluate.tracking import compare_tracking
from recaudit.policy.directory import Policy, load_policies
from recaudit.replay.config import ReplayConfig
from recaudit.replay.stage import simulate_clip
from recaudit.robot.kinematics import Kinematics
from recaudit.scenarios.episode_set import EpisodeSet, SharedClock
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import open_run

TETRAHEDRON = (
    '<asset><mesh name="rock" vertex="0 0 0 1 0 0 0 1 0 0 0 {}"/></asset>'
    '<worldbody><geom type="mesh" mesh="rock" pos="9 9 0" contype="1" conaffinity="1"/>'
)
SPATIAL_TENDON = (
    '<tendon><spatial name="cable" stiffness="{}"><site site="left_foot"/><site site="right_foot"/>'
    "</spatial></tendon><actuator>"
)


def create_variant(policy, *scene_edits, **sections):
    """Return `policy` with `(old, new)` replacements in its MJCF and updated description sections."""
    xml, description = policy.scene.xml, policy.description
    for old, new in scene_edits:
        assert old in xml
        xml = xml.replace(old, new)
    update = {name: getattr(description, name).model_copy(update=x) for name, x in sections.items()}
    scene = replace(policy.scene, xml=xml)
    return Policy(description.model_copy(update=update), scene, policy.network.model, policy.path)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("<option ", '<option viscosity="6" ', "opt.viscosity is 0 in A and 6 in B"),
        (
            'timestep="0.005"',
            'timestep="0.004"',
            "time step (opt.timestep) is 0.005 in A and 0.004",
        ),
        ('"implicitfast"', '"Euler"', "opt.integrator"),
        ("<option ", '<option gravity="0 0 -9" ', "opt.gravity is 0 0 -9.81 in A and 0 0 -9 in B"),
        ('"-50 50"', '"-60 60"', "torque limit (actuator_forcerange) of 'left_ankle_pitch'"),
        ('mass="8.0"', 'mass="7.9"', "body_mass of 'pelvis'"),
        (
            'damping="6"',
            'damping="7"',
            "joint damping (dof_damping) of 'left_knee' is 6 in A and 7",
        ),
        ('damping="6"', 'damping="6" frictionloss="1"', "dof_frictionloss"),
        ('range="0 2.5"', 'range="0 2.4"', "joint limit"),
        ('size="0.012"', 'size="0.013"', "geom_size of 'left_sole"),
        ("<pair ", '<pair margin="0.01" ', "pair_margin"),
        ("<worldbody>", TETRAHEDRON.format(1), "geom count"),
        (
            "<actuator>",
            '<equality><joint joint1="left_knee" joint2="right_knee"/></equality><actuator>',
            "equality constraint count is 0 in A and 1 in B",
        ),
    ],
)
def test_a_change_of_physics_is_named(walker, old, new, expected):
    differences = find_physics_differences(walker, create_variant(walker, (old, new)))
    assert expected in "; ".join(differences)


def test_meshes_tendon_sites_and_the_start_among_obstacles_are_physics(walker):
    edits = ("<worldbody>", TETRAHEDRON.format(1)), ("<actuator>", SPATIAL_TENDON.format(1))
    reference = create_variant(walker, *edits)
    for edit, expected in (
        (('0 0 1"/></asset>', '0 0 2"/></asset>'), "mesh or height field digest"),
        (('stiffness="1"', 'stiffness="2"'), "tendon_stiffness of 'cable'"),
        (('pos="0.03 0 -0.04"', 'pos="0.04 0 -0.04"'), "site_pos of 'left_foot'"),
        (('qpos="0 0 0.732', 'qpos="-5 0 0.732'), "start position is 0 0 in A and -5 0 in B"),
    ):
        differences = find_physics_differences(reference, create_variant(reference, edit))
        assert expected in "; ".join(differences)


def test_names_rendering_order_gains_and_the_start_pose_are_not_physics(walker):
    lines = walker.scene.xml.splitlines()
    actuators = [line for line in lines if "<position" in line and "joint=" in line]
    soles = [line for line in lines if 'name="left_sole' in line]
    variant = create_variant(
        walker,
        *(("\n".join(each), "\n".join(reversed(each))) for each in (actuators, soles)),
        ("<worldbody>", '<!-- comment --><worldbody><geom type="sphere" size="1"/><camera/>'),
        ('<freejoint name="root" />', '<freejoint name="base"/><site name="imu" pos="0 0 0.1"/>'),
        ('"floor"', '"ground"'),
        ("0.45 0.5 0.55 1", "1 0 0 1"),
        ('pos="0 0 0.76"', 'pos="1 0 0.8"'),
        ('kp="100"', 'kp="120" kv="1"'),
        start={"height_m": 0.8},
    )
    assert find_physics_differences(walker, variant) == ()
    # The first is folded into actuators under the Euler integrator; the gains decide that.
    pd_loops = [create_variant(walker, joints={"control": "pd", "kd": kd}) for kd in (0.0, 9.0)]
    assert find_physics_differences(*pd_loops) == ()


def test_b_gets_the_tilt_limit_and_absolute_fall_height_of_a(walker):
    lenient = {"height_share": 0.0, "tilt_deg": 180.0}
    judged = apply_fall_rule(walker, create_variant(walker, start={"height_m": 0.8}, fall=lenient))
    fall = judged.description.fall
    assert fall.tilt_deg == 60
    assert fall.height_share * judged.robot.start_height == pytest.approx(0.732 / 2)
    with pytest.raises(RecauditError, match="a fall under A's rule"):
        apply_fall_rule(walker, create_variant(walker, start={"height_m": 0.3}))
    shorter = ('pos="0 0 -0.33"', 'pos="0 0 -0.1"')
    other_robot = create_variant(walker, shorter, start={"height_m": 0.3}, fall=lenient)
    assert apply_fall_rule(walker, other_robot).description.fall == walker.description.fall


def test_b_is_measured_in_the_upright_frame_and_at_the_reference_point_of_a(walker):
    a = create_variant(walker)
    a.robot.upright_quat = np.array([np.cos(0.1), 0, np.sin(0.1), 0])
    a.robot.reference_point = np.array([0, 0, 0.1])
    a.robot.start_height += 0.1
    for b in (apply_fall_rule(a, walker), transfer_to_scene(a, walker)):
        kinematics = Kinematics(b.robot, b.robot.start_qpos, np.zeros(b.robot.model.nv))
        assert (kinematics.upright.tilt, kinematics.height) == pytest.approx((0.2, 0.832), abs=1e-5)
        assert b.description.fall.height_share * b.robot.start_height == pytest.approx(0.416)
    assert not walker.robot.reference_point.any()


@pytest.mark.parametrize(
    ("periods", "delay_s"), [((0.02, 0.01), 0.3), ((0.01, 0.02), 0.16), ((0.02, 0.025), 0.3)]
)
def test_pushes_are_at_the_same_seconds_under_different_control_rates(walker, periods, delay_s):
    policies = [create_variant(walker, timing={"control_s": period}) for period in periods]
    episode_set = EpisodeSet(
        episodes=50,
        push=(1, 2),
        probe=(1, 2),
        seed=0,
        conditions=Conditions(pushes=2, push_gap_s=0.33),
        clock=SharedClock.from_policies(*policies),
    )
    times = []
    for policy, period in zip(policies, periods, strict=True):
        initial = make_initial_states(policy, np.zeros(0), 50)
        times.append(
            episode_set.schedule_pushes(
                policy, initial, episode_set.sample_episodes(policy, range(50))
            ).pushes.step
            * period
        )
    np.testing.assert_allclose(*times)
    np.testing.assert_allclose(times[1][:, PROBE] - times[1][:, PUSH], delay_s)


def test_b_keeps_its_gains_in_the_physics_of_a(walker):
    edits = ("<option ", '<option viscosity="6" '), ('kp="100"', 'kp="120"')
    b = create_variant(walker, *edits, joints={"torque_limit": 20.0}, timing={"physics_s": 0.004})
    robot = transfer_to_scene(walker, b).robot
    assert (robot.model.opt.viscosity, robot.model.opt.timestep) == (0, 0.005)
    assert (robot.actuators.kp[0], robot.actuators.limits[0, 1]) == (120, 88)
    names = [name.replace("knee", "elbow") for name in walker.robot.joint_names]
    other_robot = create_variant(walker, ("_knee", "_elbow"), joints={"names": names})
    assert transfer_to_scene(walker, other_robot) is None


def test_only_a_narrower_command_range_is_reported(walker):
    variant = create_variant(walker, commands={"forward": (-1.0, 2.0), "yaw": (-0.8, 0.5)})
    expected = "yaw is -0.8 to 0.8 rad/s in A and -0.8 to 0.5 in B"
    assert find_narrowed_ranges(walker, variant) == (expected,)


def test_tracking_regresses_above_a_margin_that_scales_with_the_range():
    errors_b = np.full((64, 3), 0.04)
    errors_b[:, 2] = 0
    errors_b[0, 2] = 12.8  # a mean of 0.2 from one outlier, with a standard error of 0.2
    result = compare_tracking(np.zeros((64, 3)), -errors_b, ((-1, 1), (-0.08, 0.08), (0, 0)))
    assert [each.margin for each in result.values()] == [0.05, 0.01, 0.1]
    assert [each.regressed for each in result.values()] == [False, True, False]
    assert result["yaw"].increase_interval == pytest.approx((-0.1997, 0.5997), abs=1e-4)


def test_a_custom_term_may_serve_one_side(tmp_path):
    custom_term = '"custom", name = "velocity", size = 3'
    custom = edited_copy(tmp_path / "custom", "policy.toml", '"linear_velocity"', custom_term)
    paths = [get_bundled_path("walker"), custom]
    terms = {"velocity": lambda reading: reading.qvel[:3]}
    assert [policy.terms for policy in load_policies(paths, terms)] == [{}, terms]
    with pytest.raises(RecauditError, match="velocty"):
        load_policies(paths, {"velocty": terms["velocity"]})


@pytest.fixture(scope="module")
def regression(tmp_path_factory, walker):
    """The arguments and result of a comparison in which B fails every criterion but survival.

    B has a tilt limit of 1 degree, which it exceeds in every episode if it is applied.
    """
    directory = tmp_path_factory.mktemp("regression")
    terms = [
        term.model_copy(update={"scale": [1.0, 1.0, 0.0]}) if term.kind == "command" else term
        for term in walker.description.observation.terms
    ]
    create_variant(
        walker,
        ('"-139 139"', '"-140 140"'),
        ("<option ", '<option viscosity="0.001" '),
        observation={"terms": terms},
        commands={"forward": (-0.5, 0.9)},
        fall={"tilt_deg": 1.0},
    ).save(directory / "b")
    arguments = ["compare", get_bundled_path("walker"), directory / "b", "--episodes", 4, "--json"]
    arguments += ["--push", 0, 0.1, "--probe", 0, 0.1, "--fail-on-regression"]
    return arguments, directory / "run", cli(*arguments, "--out", directory / "run")


def test_the_gate_names_every_failed_criterion_and_replay_uses_the_same_rule(regression):
    _, run_directory, outcome = regression
    assert (outcome.code, outcome.json["gate"]["passed"]) == (1, False)
    assert outcome.json["b"]["survival"]["count"] == 4
    assert [each["regressed"] for each in outcome.json["tracking"].values()] == [False, False, True]
    for expected in (
        "tracks the yaw",
        "narrowed command range: forward",
        "torque limit",
        "too few",
    ):
        assert expected in outcome.json["gate"]["reason"]
    assert outcome.json["notes"][-1].startswith("B: The scene has a medium")
    assert load_policy(run_directory / "b").description.fall.tilt_deg == 60
    clip = simulate_clip(open_run(run_directory), ReplayConfig(episode=0))
    assert [ending.outcome for ending in clip.outcomes] == ["up", "up"]


def test_allow_scene_change_waives_only_the_physics_and_its_effect_on_tracking(regression):
    result = open_run(regression[1]).read_result(Comparison)
    assert "torque limit" not in result.against_margin(1, allow_scene_change=True).reason
    result = replace(result, b_walks=True, narrowed_ranges=())
    assert result.tracking_in_a_scene["yaw"].regressed
    assert not result.against_margin(1, allow_scene_change=True).passed
    result = replace(result, tracking_in_a_scene={"yaw": result.tracking["forward"]})
    assert "tracks the yaw" in result.against_margin(1).reason
    assert result.against_margin(1, allow_scene_change=True).passed


def test_another_margin_reaches_the_report_without_new_episodes(regression, tmp_path):
    arguments, run_directory, _ = regression
    copy = shutil.copytree(run_directory, tmp_path / "run")
    files = [copy / "episodes.csv", copy / "summary.json"]
    before = [path.stat().st_mtime_ns for path in files]
    cli(*arguments, "--out", copy, "--margin", 0.7, "--allow-scene-change")
    assert [path.stat().st_mtime_ns for path in files] == before
    report = write_report(copy)
    assert report.verdict.endswith("fails at a margin of 0.7, with --allow-scene-change.")
    assert "yaw, rad/s" in report.page.read_text()


def test_a_result_without_the_gates_measurements_never_passes(regression, tmp_path):
    arguments, run_directory, _ = regression
    summary_path = shutil.copytree(run_directory, tmp_path / "run") / "summary.json"
    summary = json.loads(summary_path.read_text()) | {"b_walks": True}
    for key in ("tracking", "narrowed_ranges", "physics_differences", "fall_rule", "delay_s"):
        del summary[key]
    summary_path.write_text(json.dumps(summary))
    outcome = cli(*arguments, "--out", tmp_path / "run", "--margin", 1)
    assert outcome.code == 1
    assert "earlier recaudit version" in outcome.json["gate"]["reason"]
