"""`recaudit import`: settings, refusals, the template and the directory that it writes."""

import json
import re
import shlex
import shutil
import sys

import pytest
from importing_inputs import (
    JOINTS,
    compute_observation,
    import_and_load,
    make_deploy,
    map_joints,
    write_config,
    write_network,
    write_robot,
)
from numpy.testing import assert_allclose

from recaudit import RecauditError, import_policy, load_policy
from recaudit.cli.main import main

KEYS = '<keyframe><key name="home"/><key name="bent" qpos="0 0 .44 1 0 0 0 0 .2 0 .2"/></keyframe>'
MESH = '<asset><mesh name="hull" file="parts/hull.obj"/></asset>'


@pytest.fixture
def input_files(tmp_path):
    return [
        write_network(tmp_path, 21),
        write_robot(tmp_path),
        write_config(tmp_path, make_deploy()),
    ]


@pytest.fixture
def run_import(monkeypatch, capsys, tmp_path):
    """Return a function that runs `recaudit import` and returns exit code, stdout and stderr."""

    def run_import(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["recaudit", "import", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_import


def test_the_command_reports_what_it_read_and_assumed(run_import, input_files):
    code, out, _ = run_import(
        *input_files[::-1], "--set", "name=mine", "--set", 'joints.kd.".*knee"=9', "--json"
    )
    summary = json.loads(out)
    assert (code, summary["path"], summary["observations"]) == (0, "runs/mine", 21)
    assert "joints.kp" in summary["read"]["config.yaml"]
    assert {
        "key": "start.height_m",
        "value": 0.46,
        "why": "the base's height in the MJCF",
    } in summary["assumed"]
    policy = load_policy(summary["path"])
    assert map_joints(policy, policy.robot.actuators.kd) == dict(
        zip(JOINTS, [1, 9, 3, 9], strict=True)
    )
    assert "start.height_m = 0.46" in run_import(*input_files, "--out", "again")[1]


def test_suggested_commands_are_shell_quoted(run_import, input_files):
    replace_text(input_files[2], "step_dt", "it's $x: 3\nstep_dt")
    code, _, error = run_import(*input_files, "--out", "my policy")
    assert code == 2
    code, out, _ = run_import(*shlex.split(error.partition("recaudit import")[2]))
    assert (code, shlex.split(out.partition("Next: ")[2])) == (
        0,
        ["recaudit", "check", "my policy"],
    )


def chain_aliases(level_count, width):
    levels = (f"a{n + 1}: &a{n + 1} [{f'*a{n},' * width}]\n" for n in range(level_count))
    return "a0: &a0 [1]\n" + "".join(levels)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("corrupt", "options", "cause"),
    [
        (lambda f: write_network(f[0].parent, 22), [], "input width is 22.*give 21"),
        (lambda f: write_robot(f[0].parent, extra=MESH), [], "hull.obj is missing"),
        (None, ["--set", "joints.kp.left_nee=1"], "'left_nee'. Did you mean 'left_knee'"),
        (None, ["--set", "joints.names=[left_hip,elbow]"], "Unknown joint 'elbow'"),
        (None, ["--set", "start.keyfram=home"], "Did you mean 'start.keyframe'"),
        (None, ["--set", "terms.gravity.scal=2"], "did you mean 'scale'"),
        (None, ["--set", "terms.gravty.scale=2"], "Did you mean 'gravity'"),
        (None, ["--set", "action.scale=big"], "action.scale in --set is 'big'"),
        (None, ["--set", "action.scale"], "KEY=VALUE"),
        (None, ["--set", "mjcf.option.integrater=RK4"], "integrater"),
        (None, ["--preset", "legged_gym"], "Did you mean 'legged-gym'"),
        (lambda f: f[0].write_bytes(f[0].read_bytes()[:200]), [], "truncated"),
        (lambda f: f[1].unlink(), [], "robot.xml does not exist"),
        (
            lambda f: replace_text(f[2], "step_dt", "stepdt"),
            [],
            "step_dt in config.yaml is missing",
        ),
        (
            lambda f: replace_text(f[2], "history_length", "history_lenght"),
            [],
            "mean 'history_length'",
        ),
        (
            lambda f: replace_text(f[2], "joint_pos_rel", "joint_pos"),
            [],
            "terms.joint_pos.relative",
        ),
        (lambda f: replace_text(f[2], "stiffness", "damping"), [], "'damping' appears again"),
        (lambda f: replace_text(f[2], "- 0.25\n", "- [\n"), [], "not valid YAML"),
        (lambda f: f[2].write_text("speed: 1"), [], "no known format"),
        (lambda f: f[2].write_text("x: " + "[" * 3000 + "]" * 3000), [], "over 100 levels"),
        (lambda f: f[2].write_text("x: &x [*x]"), [], "over 100 levels"),
        (lambda f: f[2].write_text(chain_aliases(200, 1)), [], "over 100 levels"),
        (lambda f: f[2].write_text(chain_aliases(10, 9)), [], "over 200,000 values"),
        (lambda f: f[2].write_text("#" * 2_000_001), [], "limit for a config is 2,000,000"),
        (lambda f: f[2].write_text("x: !!bool 3"), [], "not valid YAML"),
        (None, ["--set", "action.scale=" + "[" * 3000 + "]" * 3000], "over 100 levels"),
        (None, ["--set", "a." * 3000 + "a=1"], "is no key"),
        (None, ["--set", "action.scale=true"], "takes no Boolean"),
        (None, ["--set", "mjcf.obstacles=drop"], "'keep' or 'remove'"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(
    run_import, input_files, corrupt, options, cause
):
    if corrupt:
        corrupt(input_files)
    code, out, error = run_import(*input_files, *options, "--out", "out")
    assert (code, out) == (2, "")
    assert re.search(cause, error)
    assert not list(input_files[0].parent.glob("*out*"))


def test_a_nonempty_directory_is_not_overwritten(tmp_path, input_files):
    import_policy(*input_files, out=tmp_path / "out")
    with pytest.raises(RecauditError, match="already exists"):
        import_policy(*input_files, settings={"action.scale": 1}, out=tmp_path / "out")
    assert load_policy(tmp_path / "out").description.action.scale == 0.25


def test_a_directory_works_after_it_is_moved_and_its_sources_are_deleted(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "parts").mkdir()
    (source / "parts/hull.obj").write_text(
        "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    )
    (source / "mesh.xml").write_text(f"<mujoco>{MESH}</mujoco>")
    scene = write_robot(source, extra='<include file="mesh.xml"/>')
    result, before = import_and_load(
        source, write_network(source, 21), scene, write_config(source, make_deploy())
    )
    shutil.move(result.path, tmp_path / "moved")
    shutil.rmtree(source)
    after = load_policy(tmp_path / "moved")
    assert after.fingerprint == before.fingerprint
    assert after.scene.make_spec().compile().nmesh == 1


def test_files_saved_on_windows_give_the_same_policy(tmp_path, input_files):
    input_files.append(tmp_path / "Settings.TOML")
    input_files[-1].write_text("[start]\nheight_m = 0.5  # géométrie\n", encoding="utf-8")
    _, clean = import_and_load(tmp_path, *input_files)
    for path in input_files[1:]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"  \r\n"))
    assert import_and_load(tmp_path, *input_files)[1].fingerprint == clean.fingerprint


def test_python_tags_in_yaml_run_nothing(tmp_path, input_files):
    with input_files[2].open("a") as stream:
        stream.write(f"hook: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n")
    import_and_load(tmp_path, *input_files, settings={"config.ignore": ["hook"]})
    assert not (tmp_path / "ran").exists()


def test_a_complete_policy_toml_imports_as_it_is(tmp_path):
    write_network(tmp_path, 4), write_robot(tmp_path, None, height=2)
    (tmp_path / "policy.toml").write_text(
        f'format = 1\nscene = "robot.xml"\ntiming.control_s = 0.02\naction.scale = [1, 2, 3, 4]\n'
        f"joints = {{ names = {JOINTS}, default = 0, kp = 5, kd = 1 }}\ncommands.forward = [0, 1]\n"
        'observation.terms = [{ kind = "joint_velocity" }]\n'
    )
    result, policy = import_and_load(tmp_path, tmp_path / "policy.toml")
    assert (policy.robot.start_height, policy.description.action.scale) == (2, [1, 2, 3, 4])
    assert import_and_load(tmp_path, result.path)[1].fingerprint == policy.fingerprint


def test_the_keyframe_and_the_imu_site_are_asked_for_together(tmp_path):
    input_files = write_network(tmp_path, 28), write_robot(tmp_path, "position", extra=KEYS)
    with pytest.raises(
        RecauditError, match=r"(?s)site.*Choices: imu.*keyframe.*Choices: home, bent"
    ):
        import_and_load(tmp_path, *input_files, preset="playground-humanoid")
    settings = {"start.keyframe": "bent", "terms.linear_velocity.site": "none"}
    settings |= {"action.scale": 0.5, "terms.clock.rest_below": "none"}
    _, policy = import_and_load(
        tmp_path, *input_files, preset="playground-humanoid", settings=settings
    )
    assert_allclose(
        compute_observation(policy)[[0, 1, 2, 12, 13, 14, 15]],
        [1, 2, 3, 0.1, 0, 0.3, 0.2],
        atol=1e-6,
    )
    assert_allclose(compute_observation(policy, time_s=1 / 6)[-4:], [0, 0, 1, -1], atol=1e-6)


def test_a_bare_network_gets_a_template_that_imports_once_filled_in(tmp_path):
    input_files, out = [write_network(tmp_path, 24), write_robot(tmp_path)], tmp_path / "out"
    with pytest.raises(RecauditError, match="playground-quadruped, legged-gym, isaac-lab"):
        import_policy(*input_files, out=out)
    template = tmp_path / "out.toml"
    template.write_text(text := template.read_text() + "# my note\n")
    with pytest.raises(RecauditError, match="was already there"):
        import_policy(*input_files, template, out=out)
    assert template.read_text() == text
    required = re.sub(r'.*"clock".*\n', "", text.partition("# Optional")[0])
    template.write_text(re.sub(r"(?m)^# (?=[a-z_.]+ = |    \{|\])", "", required))
    assert import_policy(*input_files, template, out=out).observations == 24


def test_a_bare_robot_needs_its_motors_and_starts_on_the_floor(tmp_path, input_files):
    write_robot(tmp_path, None, height=0)
    with pytest.raises(RecauditError, match=r"(?s)joints.armature.*joints.torque_limit"):
        import_and_load(tmp_path, *input_files)
    settings = {"joints.armature": 0.01, "joints.torque_limit": None, "joints.default": 0}
    assert import_and_load(tmp_path, *input_files, settings=settings)[1].robot.start_height == 0.46


def test_joints_that_the_policy_does_not_drive_hold_their_pose(tmp_path):
    input_files = write_network(tmp_path, 18, 2), write_robot(tmp_path, "position", extra=KEYS)
    settings = {
        "joints.names": ["left_hip", "right_hip"],
        "start.keyframe": "bent",
        "action.scale": [1, 2],
        **{f"commands.{axis}": [-1, 1] for axis in ("forward", "sideways", "yaw")},
    }
    result, policy = import_and_load(tmp_path, *input_files, preset="isaac-lab", settings=settings)
    target = policy.robot.compute_target(compute_observation(policy)[:2], policy.robot.default_pose)
    assert map_joints(policy, target) == pytest.approx(
        dict(zip(JOINTS, [4, 0.2, 1, 0.2], strict=True))
    )
    assert "does not drive right_knee, left_knee" in result.warnings[0]


def test_the_template_for_the_working_directory_is_named_after_it(tmp_path, monkeypatch):
    input_files = write_network(tmp_path, 24), write_robot(tmp_path)
    (output_directory := tmp_path / "walker").mkdir()
    monkeypatch.chdir(output_directory)
    with pytest.raises(RecauditError, match=r"walker\.toml"):
        import_policy(*input_files, out=".")
    assert (tmp_path / "walker.toml").is_file()
    assert not list(output_directory.iterdir())
