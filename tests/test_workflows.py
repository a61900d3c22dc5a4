"""`run` and `harden`, on plans far smaller than any budget would give."""

import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
from released import extract_archive
from support import cli, edited_copy

from recaudit import (
    HardenConfig,
    RecauditError,
    RunConfig,
    harden_policy,
    load_policy,
    run_pipeline,
)
from recaudit.audit.config import AuditConfig
from recaudit.evaluate.tracking import compare_tracking
from recaudit.stats import Rate
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import open_run
from recaudit.train.config import RecoveryConfig, StudentConfig
from recaudit.workflows.budget import BudgetTracker
from recaudit.workflows.plans import plan_harden, plan_run
from recaudit.workflows.rounds import (
    Round,
    TrackingTest,
    get_rejection_reason,
    has_converged,
    select_best_round,
)

PLAN_SIZES = {"snapshots": 10, "training_snapshots": 100, "episodes": 8, "across_conditions": False}
PUSH_SIZES = {"push": (1.5, 3.0), "probe": (0.9, 1.7)}
PUSH_OPTIONS = [text for name, sizes in PUSH_SIZES.items() for text in (f"--{name}", *sizes)]
TRAINING_SIZES = {"batch_lanes": 64, "coarse": False}
ONE_ITERATION = 1


@pytest.mark.parametrize("rate", [4000, 30_000, 1e6])
@pytest.mark.parametrize("minutes", [12, 30, 600])
def test_a_plan_keeps_within_its_budget(walker, rate, minutes):
    plan = plan_run(walker, RunConfig(budget_minutes=minutes), rate)
    assert min(plan.seconds.values()) > 0
    assert sum(plan.seconds.values()) < 60 * minutes
    harden = plan_harden(walker, HardenConfig(budget_minutes=minutes), rate)
    assert min(harden.seconds.values()) > 0
    assert sum(harden.seconds.values()) < 60 * minutes
    reusing = plan_harden(walker, HardenConfig(budget_minutes=minutes), rate, has_guard=True)
    assert harden.learning_s < reusing.learning_s < 60 * minutes


def test_a_budget_that_is_too_short_is_refused_with_one_that_works(walker):
    with pytest.raises(RecauditError, match=r"Give --budget (\d+)") as error_info:
        plan_run(walker, RunConfig(budget_minutes=1), 5000)
    sufficient = int(str(error_info.value).split("--budget ")[1].split()[0])
    assert (
        plan_run(walker, RunConfig(budget_minutes=sufficient), 5000).seconds["train recovery"] > 0
    )


@pytest.mark.parametrize("planner", [plan_run, plan_harden])
def test_any_rate_and_budget_give_a_valid_plan_or_a_budget_that_does(walker, planner):
    rng = np.random.default_rng(0)
    for log_rate, log_minutes in rng.uniform((-1, -1), (10, 4), (60, 2)):
        rate, budgets = 10**log_rate, [10**log_minutes]
        try:
            planner(walker, HardenConfig(budget_minutes=budgets[0]), rate)
        except RecauditError as error:
            if "--budget" not in str(error):
                assert rate < 10
                continue
            suggested = int(str(error).split("--budget ")[1].split()[0])
            budgets = np.minimum(suggested * np.geomspace(1, 3, 20), 10_000)
        for minutes in budgets:
            plan = planner(walker, HardenConfig(budget_minutes=minutes), rate)
            assert min(plan.learning_s, *plan.seconds.values()) > 0
            assert sum(plan.seconds.values()) < 60 * minutes


def test_a_second_invocation_keeps_the_time_spent_and_the_decisions(tmp_path):
    with mock.patch("time.monotonic", return_value=100.0) as clock:
        first = BudgetTracker(tmp_path, 10, lambda *_: None)
        assert first.load_or_compute("minutes", float, lambda: 3.0) == 3
        clock.return_value = 160.0
        first.track_stage("audit")("Scoring")
        clock.return_value = 9000.0
        second = BudgetTracker(tmp_path, 10, lambda *_: None)
        assert (second.elapsed_s, second.load_or_compute("minutes", float, lambda: 5.0)) == (60, 3)


@pytest.mark.parametrize("command", ["run", "harden"])
def test_a_network_outside_jax_exits_2_and_names_the_operator(command, tmp_path):
    directory = edited_copy(tmp_path / "p", "policy.toml", "humanoid", "odd")
    model = onnx.load(directory / "policy.onnx")
    [last] = [node for node in model.graph.node if "actions" in node.output]
    last.output[0] = "raw"
    model.graph.node.append(onnx.helper.make_node("Asinh", ["raw"], ["actions"]))
    onnx.save(model, directory / "policy.onnx")
    run = cli(command, directory, "--out", tmp_path / "out")
    assert (run.code, "operator Asinh" in run.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def copy_bundled_monitor(audits, *, out, progress):
    """Replace `distill_monitor`: write the bundled monitor, with the sizes of the training set."""
    progress("Copying")
    shutil.copytree(get_bundled_path("monitor"), out, dirs_exist_ok=True)
    manifest, settings = json.loads((out / "run.json").read_text()), open_run(audits[1]).settings
    manifest["settings"] |= {key: settings[key] for key in PUSH_SIZES}
    (out / "run.json").write_text(json.dumps(manifest))
    return open_run(out)


@pytest.fixture
def small_sizes(monkeypatch, short_protocol):
    """Patch the plans and the fixed sizes of the stages, and skip the benchmark and walk tests."""
    walk_test = mock.Mock(return_value=mock.Mock(walks=True, describe=lambda: "it walks"))
    for name, value in {
        "workflows.workflow.benchmark_policy": lambda *_: 30_000,
        "workflows.workflow._run_check": lambda *_: (),
        "workflows.run.plan_run": lambda *args: replace(plan_run(*args), **PLAN_SIZES),
        "workflows.harden.plan_harden": lambda *args, **options: replace(
            plan_harden(*args, **options), **PLAN_SIZES
        ),
        "workflows.run.MAX_TRAINING_STEPS": ONE_ITERATION,
        "workflows.harden.MAX_TEACHER_STEPS": ONE_ITERATION,
        "workflows.harden.MAX_STUDENT_STEPS": ONE_ITERATION,
        "workflows.harden.estimate_min_round_s": lambda _: np.inf,
        "workflows.run.AuditConfig": partial(AuditConfig, branches=4, horizon_s=1.0),
        "workflows.guard.AuditConfig": partial(AuditConfig, horizon_s=1.0),
        "workflows.harden.AuditConfig": partial(AuditConfig, horizon_s=1.0),
        "workflows.run.RecoveryConfig": partial(RecoveryConfig, **TRAINING_SIZES),
        "workflows.harden.RecoveryConfig": partial(RecoveryConfig, **TRAINING_SIZES),
        "workflows.harden.StudentConfig": partial(StudentConfig, **TRAINING_SIZES),
        "train.stage.run_walk_test": walk_test,
        "evaluate.compare.run_walk_test": walk_test,
        "evaluate.compare.require_walking": mock.Mock(),
        "evaluate.switch.require_walking": mock.Mock(),
        "evaluate.switch.load_or_choose_tau": lambda *_: 0.3,
        "evaluate.runner.UNPERTURBED_NUM_ENVS": 4,
        "evaluate.runner.UNPERTURBED_SEGMENT_COUNT": 1,
        "evaluate.runner.UNPERTURBED_SEGMENT_S": 1.0,
        "workflows.guard.distill_monitor": copy_bundled_monitor,
    }.items():
        monkeypatch.setattr(f"recaudit.{name}", value)


def test_run_estimate_prints_a_plan_and_writes_no_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("recaudit.workflows.budget._BENCHMARK_S", 0.05)
    monkeypatch.setattr("recaudit.workflows.workflow.require_passing", mock.Mock())
    plan = cli("run", "--estimate", "--budget", 600, "--json").json
    assert plan["steps_per_second"] > 0
    assert 0 < plan["learning_s"] < sum(plan["seconds"].values()) < 600 * 60
    monkeypatch.setattr("recaudit.workflows.run.benchmark_policy", lambda *_: 30_000)
    assert "min at 30,000 steps a second" in cli("run", "--estimate").stdout
    assert list(tmp_path.iterdir()) == []


def test_run_resumes_at_its_stage_and_harden_reuses_its_guard(small_sizes, walker, tmp_path):
    def interrupt(task, *_):
        if task.startswith("distill"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_pipeline(config=RunConfig(**PUSH_SIZES), out=tmp_path, progress=interrupt)
    audited = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/chunks/*")}
    run = cli("run", *PUSH_OPTIONS, "--out", tmp_path, "--json")
    assert "This should take" in run.stderr
    assert len(audited) == 3
    assert audited == {path: path.stat().st_mtime_ns for path in audited}
    assert list(run.json["configurations"]) == ["baseline", "switch"]
    evaluation = json.loads((tmp_path / "evaluation" / "summary.json").read_text())
    assert run.json["configurations"] == evaluation["configurations"]
    assert load_policy(tmp_path / "export" / "guard").network.memory_size
    page = (tmp_path / "report" / "report.html").read_text()
    assert all(title in page for title in ("Recoverability audit of", "Calibration"))
    assert "With the guard, humanoid fell in" in cli("run", *PUSH_OPTIONS, "--out", tmp_path).stdout
    assert "guard/policy.onnx" in cli("export", tmp_path, "--out", tmp_path / "again").stdout

    output_directory = tmp_path / "hardened"
    result = cli("harden", tmp_path, "--out", output_directory, "--json").json
    assert {key: tuple(result[key]) for key in PUSH_SIZES} == PUSH_SIZES
    assert [(each["training_steps"], each["teacher_steps"]) for each in result["rounds"]] == [
        (0, 0),
        (64 * 64, 0),
    ]
    settings = open_run(output_directory / "rounds/1/policy").settings
    assert settings["recovery"] == load_policy(tmp_path / "recovery").identity
    assert settings["monitor"] == open_run(tmp_path / "evaluation").settings["monitor"]
    # Eight episodes cannot show a gain from one iteration.
    assert not result["improved"]
    assert load_policy(output_directory).fingerprint == walker.fingerprint
    text = cli("harden", tmp_path, "--out", output_directory).stdout
    assert "The directory holds the original policy" in text


def test_harden_trains_a_guard_then_continues_it_and_returns_the_best_round(
    small_sizes, walker, tmp_path, monkeypatch
):
    shaped, module = load_policy(get_bundled_path("shaped")), "recaudit.workflows.harden"

    def copy_policy(source):
        def write_policy(*_, out, **__):
            shutil.copytree(source, out)
            return SimpleNamespace(path=out, steps=1, walks=True)

        return mock.Mock(side_effect=write_policy)

    stages = {
        "find_bundled_guard": lambda _: None,
        "train_monitor": mock.Mock(return_value=("original set", get_bundled_path("monitor"))),
        "collect_training_set": mock.Mock(return_value="student set"),
        "has_fragile_snapshots": lambda *_: True,
        "train_recovery": copy_policy(get_bundled_path("recovery")),
        "train_student": copy_policy(shaped.path),
        "estimate_min_round_s": mock.Mock(side_effect=[0, np.inf]),
    }
    for name, value in stages.items():
        monkeypatch.setattr(f"{module}.{name}", value)
    monkeypatch.setitem(PLAN_SIZES, "snapshots", 30)
    monkeypatch.setitem(PLAN_SIZES, "episodes", 64)
    result = harden_policy(config=HardenConfig(**PUSH_SIZES, tracking_margin=0.1), out=tmp_path)
    assert (result.improved, result.best_round, result.stopped_by) == (True, 1, "budget"), result
    assert result.gain_interval[0] > 0
    assert load_policy(tmp_path).fingerprint == shaped.fingerprint != walker.fingerprint
    assert [(c.args[0], c.kwargs["initial"]) for c in stages["train_recovery"].call_args_list] == [
        (["original set"], None),
        (["student set"], tmp_path / "rounds/1/recovery"),
    ]
    assert stages["collect_training_set"].call_args.args[1].path == tmp_path / "rounds/1/policy"
    last_call = stages["train_student"].call_args
    assert last_call.args[1].path == tmp_path / "rounds/2/recovery"
    assert last_call.kwargs["initial"].path == tmp_path / "rounds/1/policy"
    falls = 64 - result.judgement.b.survival.count
    text = cli("harden", *PUSH_OPTIONS, "--tracking-margin", 0.1, "--out", tmp_path).stdout
    assert f"Hardened, humanoid fell in {falls} of 64" in text
    assert f"fell in {falls} of 64" in (tmp_path / "report" / "report.html").read_text()


def test_an_unfinished_harden_of_an_earlier_release_is_refused(tmp_path):
    stored = extract_archive(tmp_path)
    (stored / "harden/summary.json").unlink()
    options = ["--push", "2", "4.5", "--probe", "1", "2", "--engine", "mujoco"]
    run = cli("harden", stored / "policy", *options, "--out", stored / "harden")
    assert run.code == 2
    assert "Delete it, or choose another --out" in " ".join(run.stderr.split())


@pytest.mark.parametrize(
    ("first_errors", "second_errors", "expected"),
    [
        ((0.019, 0, 0), (0.019, 0, 0.09), True),
        ((0.021, 0, 0), (0, 0, 0), False),
        ((0.019, 0, 0), (0.021, 0, 0), False),
        ((0, 0, 0.11), (0, 0, 0), False),
    ],
)
def test_tracking_must_hold_on_every_axis_and_both_command_sets(
    walker, first_errors, second_errors, expected
):
    errors = [np.tile(row, (8, 1)) for row in ((0, 0, 0), (0, 0, 0), first_errors, second_errors)]
    with mock.patch("recaudit.workflows.rounds.measure_velocity_errors", side_effect=errors):
        result = TrackingTest(mock.Mock(env_spec=walker), (0, 1), 8, 0.02).evaluate_runner(None)
    assert result == (pytest.approx(first_errors[0]), expected)


def make_rounds(*figures):
    return [
        Round(
            number=number,
            training_steps=0,
            recoverability=Rate(share, 0, 0, (0, 1)),
            tracking_error=0.06,
            walks=True,
            keeps_tracking=keeps_tracking,
        )
        for number, (share, keeps_tracking) in enumerate(figures)
    ]


def test_the_best_round_falls_least_among_those_that_still_track():
    rounds = make_rounds((0.5, True), (0.8, True), (0.95, False), (0.7, True))
    assert select_best_round(rounds).number == 1
    assert select_best_round(make_rounds((0.5, True), (0.4, True))).number == 0


@pytest.mark.parametrize(
    ("survival_rates", "stopped"),
    [
        ((0.5, 0.4), False),
        ((0.5, 0.4, 0.52), True),
        ((0.5, 0.8, 0.7, 0.85), False),
        ((0.5, 0.8, 0.7, 0.81), True),
        ((0.5, 1.0), True),
    ],
)
def test_hardening_stops_after_two_rounds_without_a_real_gain(survival_rates, stopped):
    assert has_converged(make_rounds(*((share, True) for share in survival_rates))) == stopped


def test_rounds_that_drifted_do_not_end_the_hardening():
    assert not has_converged(make_rounds((0.5, True), (0.7, False), (0.8, False), (0.9, False)))


@pytest.mark.parametrize(
    ("walks", "min_gain", "planar_error", "yaw_error", "expected"),
    [
        (True, 0.1, 0.07, 0.05, None),
        (False, 0.1, 0.07, 0, "does not walk"),
        (True, -0.01, 0.07, 0, "not clearly better"),
        (True, 0.1, 0.09, 0, "grew by 0.030 m/s"),
        (True, 0.1, 0.06, 0.3, "yaw tracking error grew by 0.300 rad/s"),
    ],
)
def test_only_a_clear_gain_that_keeps_tracking_replaces_the_original(
    walks, min_gain, planar_error, yaw_error, expected
):
    errors = np.zeros((64, 3))
    comparison = SimpleNamespace(
        a=SimpleNamespace(tracking_error=0.06),
        b=SimpleNamespace(tracking_error=planar_error),
        b_walks=walks,
        gain_interval=(min_gain, 0.3),
        tracking=compare_tracking(errors, errors + np.array([0, 0, yaw_error]), ((-1, 1),) * 3),
    )
    reason = get_rejection_reason(comparison, 0.02)
    assert reason is None if expected is None else expected in reason
