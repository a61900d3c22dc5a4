"""A user's controller class, against the bundled policy directory and its own plain loop."""

import csv
import importlib.util
from pathlib import Path

import mujoco
import numpy as np
import pytest
from released import mock_viewer
from support import cli, edited_copy

import recaudit
from recaudit import AuditConfig, Compute, Conditions, RecauditError, load_policy, run_audit
from recaudit.check.controller_compare import compare_controller
from recaudit.env.state import PUSH, Status
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import set_push
from recaudit.scenarios.sampling import Stream, sample_episodes

EXAMPLE = Path(__file__).parents[1] / "examples" / "walker_controller.py"
CONTROLLER = f"{EXAMPLE}:WalkerController"
CONFIG = AuditConfig(snapshots=4, branches=6, push=(1.0, 3.0), probe=(1.0, 2.0), horizon_s=1.0)


@pytest.fixture(scope="module")
def controller():
    return load_policy(controller=CONTROLLER)


@pytest.fixture(scope="module")
def runner(controller):
    return HostRunner.from_policy(controller, Compute())


def write_subclass(directory, body):
    """Write a subclass of the example with `body`, and return its `FILE.py:CLASS`."""
    header = f"import runpy\nimport numpy as np\nBase = runpy.run_path({str(EXAMPLE)!r})['WalkerController']\n"
    (directory / "mine.py").write_text(f"{header}class Mine(Base):\n{body}\n")
    return f"{directory / 'mine.py'}:Mine"


def run_plain_loop(walker, command, kick_step, kick, step_count):
    spec = importlib.util.spec_from_file_location("example", EXAMPLE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    model = mujoco.MjModel.from_xml_path(str(walker.path / "scene.xml"))
    instance, data = module.WalkerController(model), mujoco.MjData(model)
    instance.reset(data)
    mujoco.mj_forward(model, data)
    for step in range(step_count):
        data.qvel[:2] += np.multiply(kick, step == kick_step)
        instance.step(data, np.array(command))
        if data.qpos[2] < 0.732 / 2 or 1 - 2 * (data.qpos[4] ** 2 + data.qpos[5] ** 2) < 0.5:
            return step + 1, data.qpos
    return step_count, data.qpos


def test_episodes_equal_the_classes_own_plain_loop(walker, runner):
    commands, kicks = [[0.5, 0, 0], [0.25, -0.25, 0.5]], [[0.5, -0.25], [0, 8.0]]
    end = runner.run(
        set_push(runner.reset_envs(np.array(commands)), PUSH, kicks, 11).with_end_step(60)
    )
    assert end.status.tolist() == [Status.UP, Status.FELL]
    for row in range(2):
        step_count, qpos = run_plain_loop(walker, commands[row], 11, kicks[row], 60)
        assert end.step[row] == step_count
        np.testing.assert_allclose(end.physics.qpos[row], qpos, atol=1e-6)


def test_conditions_apply_as_for_a_network_or_are_refused(walker, runner):
    def run_episodes(runner, **conditions):
        episodes = sample_episodes(
            walker, 0, Stream.AUDIT, range(2), None, Conditions(**conditions)
        )
        states = runner.reset_envs(episodes.command, domain_params=episodes.domain_params)
        return runner.run(
            set_push(states, PUSH, [[0.0, 0.5]] * 2, 3).with_end_step(12)
        ).physics.qpos

    conditions = {"payload": (0.1, 0.4), "friction": 0.3, "motor_strength": 0.7, "kick_s": 0.05}
    expected = run_episodes(HostRunner.from_policy(walker, Compute()), **conditions)
    np.testing.assert_allclose(run_episodes(runner, **conditions), expected, atol=1e-4)
    assert np.abs(run_episodes(runner) - expected).max() > 0.01
    with pytest.raises(RecauditError, match="--noise and --latency"):
        run_episodes(runner, noise=1)


FORGETFUL = """
    def reset(self, data):
        super().reset(data); self.bias = 0.0
    def step(self, data, command):
        self.bias += 0.001; super().step(data, command + self.bias)"""
ALTERNATING = """
    count = 0
    def step(self, data, command):
        self.count += 1; super().step(data, command * (self.count % 2))"""
LATCHING = """
    def reset(self, data):
        super().reset(data); self.braking = False
    def step(self, data, command):
        self.braking |= bool(data.qvel[1] > 2); super().step(data, command * (not self.braking))"""
STEP = "    def step(self, data, command):\n        {}; super().step(data, command)"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (FORGETFUL, "state that get_state or set_state omits.*still differ: bias"),
        (ALTERNATING, "still differ: count"),
        (LATCHING, "still differ: braking"),
        (STEP.format("command += np.random.rand()"), "No attribute differs"),
        (STEP.format("1 / 0"), r'(?s)mine.py", line \d+, in step.*ZeroDivisionError'),
        (STEP.format("data.xfrc_applied[1, 2] = 50"), "elastic band"),
        ("    control_s = 0.021", "advanced data.time by 0.02 s"),
    ],
)
def test_a_faulty_controller_is_refused_with_the_cause(tmp_path, body, message):
    with pytest.raises(RecauditError, match=message):
        load_policy(controller=write_subclass(tmp_path, body))


def test_an_interrupted_audit_resumes_to_the_same_scores(controller, tmp_path, monkeypatch):
    monkeypatch.setattr("recaudit.rollout.checkpointer.SAVE_EVERY_S", 0)

    def interrupt_scoring(task, done=0, total=0, note=""):
        if task == "Scoring branches" and done > 0.3 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_audit(controller, CONFIG, out=tmp_path / "resumed", progress=interrupt_scoring)
    assert any((tmp_path / "resumed" / "scratch").iterdir())
    run_audit(controller, CONFIG, out=tmp_path / "resumed", compute=Compute(threads=1))
    run_audit(controller, CONFIG, out=tmp_path / "whole")
    resumed, whole = (
        next(recaudit.AuditFolder.open(tmp_path / n).records()) for n in ("resumed", "whole")
    )
    np.testing.assert_array_equal(resumed.steps, whole.steps)
    assert 0 < whole.score.mean() < 1

    assert (
        "--controller FILE.py:WalkerController"
        in recaudit.write_report(tmp_path / "whole").page.read_text()
    )
    for stage in ("distill", "train recovery", "export"):
        run = cli(*stage.split(), tmp_path / "whole", "--out", tmp_path / "out")
        assert run.code == 2 and "needs a network" in run.stderr
    replay = ("replay", tmp_path / "whole", "--snapshot", 0, "--viewer")
    with mock_viewer():
        assert "--controller FILE.py:WalkerController" in " ".join(cli(*replay).stderr.split())
        assert cli(*replay, "--controller", CONTROLLER, "--json").json["reproduced"]


def test_an_imported_controller_passes_the_gate_against_its_network(
    short_protocol, walker, tmp_path
):
    settings = [
        f"--set=commands.{n}={list(r)}" for n, r in walker.description.commands.ranges.items()
    ]
    directory = tmp_path / "policy"
    imported = cli(
        "import",
        walker.path / "scene.xml",
        "--controller",
        CONTROLLER,
        *settings,
        "--out",
        directory,
    )
    assert imported.code == 0, imported.stderr
    options = [
        "--episodes=8",
        "--push",
        0,
        0.2,
        "--probe",
        0,
        0.2,
        "--margin=1",
        "--fail-on-regression",
    ]
    result = cli(
        "compare",
        walker.path,
        directory,
        "--controller",
        CONTROLLER,
        *options,
        "--out",
        tmp_path / "c",
        "--json",
    )
    assert result.json["gate"]["passed"], result.json["gate"]
    assert result.json["b"]["tracking_error"] == pytest.approx(
        result.json["a"]["tracking_error"], abs=1e-3
    )
    with (tmp_path / "c" / "episodes.csv").open() as stream:
        assert [row["b"] for row in csv.DictReader(stream)] == ["1"] * 8


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("scale = 0.5", "scale = 0.5", []),
        ("scale = 0.5", "scale = 0.25", [("action.scale", "scale", "multiplied by 2.")]),
        ('"command" }', '"command", scale = [1, 1, -1] }', [("command[2]", "sign", "by -1.")]),
    ],
)
def test_check_names_the_first_difference_from_the_class(controller, tmp_path, old, new, expected):
    policy = load_policy(edited_copy(tmp_path / "p", "policy.toml", old, new))
    differences = compare_controller(policy, controller).differences
    assert [(each.where, each.cause) for each in differences] == [row[:2] for row in expected]
    assert all(
        each.detail.endswith(row[2]) for each, row in zip(differences, expected, strict=True)
    )
