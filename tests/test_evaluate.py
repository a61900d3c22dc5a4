"""The guard, `switch-eval` and `compare`."""

import csv

import numpy as np
import pytest
from support import cli, edited_copy

from recaudit import Compute, SwitchConfig, load_policy, switch_eval
from recaudit.env.protocol import PushKind
from recaudit.env.state import PROBE, PUSH
from recaudit.evaluate.runner import EvaluationRunner
from recaudit.evaluate.sweeps import interpolate_half_scale
from recaudit.guard.controller import GuardController, Signal
from recaudit.guard.monitor import Monitor
from recaudit.guard.rule import EVERY_STEP, SwitchingRule
from recaudit.progress import ignore_progress
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.scenarios.episodes import set_push
from recaudit.store.paths import get_bundled_path

LOWER_TORQUE_LIMIT = ("scene.xml", 'kp="100" forcerange="-88 88"', 'kp="100" forcerange="-28 28"')


@pytest.fixture(scope="module")
def recovery():
    return load_policy(get_bundled_path("recovery"))


@pytest.fixture(scope="module")
def scripted_guard(walker, recovery):
    """A guard whose signal is 0.9 at steps 5 and 6, 0.48 at step 10, and otherwise 0."""
    signal = Signal(
        lambda _, env_state: (
            0.9 * ((env_state.step == 5) | (env_state.step == 6)) + 0.48 * (env_state.step == 10)
        )
    )
    guard = GuardController(walker, recovery, signal)
    return guard, HostRunner(walker, guard, Compute())


@pytest.mark.parametrize(
    ("rule", "red_steps"),
    [
        (SwitchingRule(), []),
        (SwitchingRule(tau=0.5, hold_steps=3), [5, 6, 7, 8]),
        (
            SwitchingRule(tau=0.5, hold_steps=4),
            list(range(5, 14)),
        ),  # 0.48 is not red, but not clear either
        (SwitchingRule(tau=0.5, check_at=3), list(range(6, 20))),
        (SwitchingRule(tau=0.5, check_at=4), []),
        (SwitchingRule(tau=0.5, hold_steps=3, freeze_at_probe=True), list(range(5, 20))),
    ],
)
def test_the_guard_follows_its_rule_and_applies_that_policys_action(
    walker, recovery, scripted_guard, rule, red_steps
):
    guard, runner = scripted_guard
    runner = runner.with_params(guard.make_params(rule))
    env_state = set_push(
        set_push(runner.reset_envs(np.zeros((1, 3))), PUSH, [[0, 0]], 3), PROBE, [[0, 0]], 7
    )
    for step in range(20):
        network = (recovery if step in red_steps else walker).network
        expected, _ = network.apply(network.weights, env_state.obs[0], np.zeros(0))
        env_state = runner.run(env_state.with_end_step(step + 1))
        assert env_state.memory.red[0] == (step in red_steps)
        np.testing.assert_allclose(env_state.actions[0, 0], expected, atol=1e-4)
    assert (env_state.memory.red_steps[0], env_state.memory.alarms[0]) == (
        len(red_steps),
        bool(red_steps),
    )


def test_sharing_the_walk_between_rules_changes_no_episode(
    short_protocol, walker, recovery, tmp_path
):
    evaluator = EvaluationRunner(
        Compute(), PushKind(), RolloutCheckpointer(tmp_path), ignore_progress
    )
    agent = evaluator.create_agent(
        "guard", walker, recovery, Signal.from_monitor(Monitor(get_bundled_path("monitor")).network)
    )
    episode_set = EpisodeSet(episodes=32, push=(1.0, 3.0), probe=(0.5, 1.5), seed=1)
    tau = float(np.median(evaluator.run_episodes(agent, episode_set).start.memory.peak_signal))
    agent = agent.with_rule(SwitchingRule(tau=tau))
    start, end = evaluator.run_episodes(agent, episode_set)
    assert 0 < np.sum(start.memory.alarms > 0) < 32
    runner = agent.get_runner()
    uninterrupted = runner.run(
        runner.reset_envs(end.command)._replace(pushes=end.pushes).with_end_step(end.end_step)
    )
    np.testing.assert_array_equal(uninterrupted.physics.qpos, end.physics.qpos)


def test_the_bundled_guard_saves_most_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr("recaudit.evaluate.runner.UNPERTURBED_NUM_ENVS", 16)
    monkeypatch.setattr("recaudit.scenarios.walking.TRACKING_COMMANDS", 8)
    summary = cli("switch-eval", "--episodes", 64, "--out", tmp_path, "--json").json
    configurations = summary["configurations"]
    assert list(configurations) == ["baseline", "switch", "shaped", "shaped+switch"]
    assert 0.3 < configurations["baseline"]["survival"] < 0.7
    assert configurations["switch"]["survival"] > 0.9
    assert configurations["switch"]["undisturbed_recovery_share"] <= 0.01
    assert (tmp_path / "walker-tau.json").read_text() == (
        get_bundled_path("monitor") / "tau.json"
    ).read_text()
    with (tmp_path / "episodes.csv").open() as stream:
        gains = [int(row["switch"]) - int(row["baseline"]) for row in csv.DictReader(stream)]
    assert configurations["switch"]["gain"] == pytest.approx(np.mean(gains))
    assert (
        summary["verdicts"]["green_survived"]["share"]
        > summary["verdicts"]["red_survived"]["share"]
    )
    assert "With the guard" in cli("switch-eval", "--episodes", 64, "--out", tmp_path).stdout


def test_every_experiment_runs(short_protocol, tmp_path, monkeypatch):
    overrides = {
        "runner.UNPERTURBED_NUM_ENVS": 8,
        "runner.UNPERTURBED_SEGMENT_COUNT": 1,
        "tuning._TUNING_EPISODES": 8,
        "tuning._CANDIDATE_COUNT": 1,
        "sweeps.SCALES": (0.5, 1.5, 4.0),
        "sweeps.TAUS": (0.46,),
        "sweeps.CHECKS": (EVERY_STEP, 15),
        "stress.STRESSES": {},
    }
    for name, value in overrides.items():
        monkeypatch.setattr(f"recaudit.evaluate.{name}", value)
    result = switch_eval(None, SwitchConfig(episodes=16, experiments=("all",)), out=tmp_path)
    each = result.configurations
    assert each["always-recovery"].undisturbed_recovery_share == 1
    assert each["single-check"].undisturbed_recovery_share == 0
    assert 0 < each["random-switch"].undisturbed_recovery_share < 0.6
    assert each["switch"].walks_on.total >= each["switch"].survived - each["baseline"].survived
    assert result.sizes["switch"].half_scale > result.sizes["baseline"].half_scale
    assert result.random_gap["switch"].survival > result.random_gap["baseline"].survival
    assert [cell.check_at for cell in result.tau_sweep] == [None, 15]
    assert result.across_conditions["nominal"].second.survived == each["switch"].survived


def test_the_scale_of_half_survival_is_interpolated():
    assert interpolate_half_scale(np.array([1.0, 0.9, 0.6, 0.2])) == pytest.approx(1.0625)
    assert interpolate_half_scale(np.array([1.0, 0.9])) is None


def test_a_monitor_or_recovery_policy_of_another_robot_is_refused(tmp_path):
    other = edited_copy(tmp_path / "other", *LOWER_TORQUE_LIMIT)
    for arguments, cause in (
        ((other, "--monitor", get_bundled_path("monitor"), "--recovery", other), "another robot"),
        (("--recovery", other), "another robot"),
        (("--monitor", get_bundled_path("shaped") / "monitor"), "another policy"),
        ((other,), "needs --monitor and --recovery"),
    ):
        run = cli("switch-eval", *arguments, "--out", tmp_path / "out")
        assert run.code == 2
        assert cause in run.stderr


def test_a_policy_against_itself_has_zero_gain(short_protocol, tmp_path):
    arguments = (
        "compare",
        get_bundled_path("walker"),
        get_bundled_path("walker"),
        "--episodes",
        40,
        "--out",
        tmp_path,
        "--fail-on-regression",
    )
    outcome = cli(*arguments, "--json")
    assert (outcome.code, outcome.json["gain"], outcome.json["p_value"]) == (1, 0, 1)
    assert outcome.json["gate"]["needed"] > 40
    assert cli(*arguments, "--margin", 0.1).code == 0


def test_the_gate_fails_a_copy_with_lower_torque_limits(tmp_path):
    weaker = edited_copy(tmp_path / "weaker", *LOWER_TORQUE_LIMIT)
    run = cli(
        "compare",
        get_bundled_path("walker"),
        weaker,
        "--episodes",
        64,
        "--out",
        tmp_path / "out",
        "--fail-on-regression",
        "--json",
    )
    assert run.code == 1
    assert run.json["gain_interval"][1] < 0
