"""Conditions beyond the nominal, against plain MuJoCo, physics and hand-worked cases."""

import copy
import csv

import mujoco
import numpy as np
import pytest
from support import cli

from recaudit import AuditFolder, Compute, Conditions, ReplayConfig, load_policy, write_report
from recaudit.arrays import select_rows
from recaudit.env.conditions import STRESSES
from recaudit.env.state import PROBE, PUSH
from recaudit.replay.stage import simulate_clip
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import schedule_push, set_push
from recaudit.scenarios.sampling import Stream, sample_episodes
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import open_run


@pytest.fixture(scope="module")
def runner(walker):
    return HostRunner.from_policy(walker, Compute(engine="mujoco"))


def reset_with_conditions(runner, count=1, **conditions):
    episodes = sample_episodes(
        runner.env_spec, 0, Stream.AUDIT, range(count), None, Conditions(**conditions)
    )
    return runner.reset_envs(episodes.command, domain_params=episodes.domain_params), episodes


def test_nominal_conditions_change_nothing(runner):
    env_states, episodes = reset_with_conditions(runner, 8)
    plain = runner.run(runner.reset_envs(episodes.command).with_end_step(10))
    np.testing.assert_allclose(runner.run(env_states.with_end_step(10)).obs, plain.obs, atol=1e-3)


def test_conditions_leave_commands_and_pushes_matched(walker):
    hard = Conditions(noise=1, payload=(0, 0.2), pushes=3)
    nominal, other = (
        sample_episodes(walker, 3, Stream.AUDIT, range(5), None, c) for c in (None, hard)
    )
    for field in ("command", "push_step", "push", "probe"):
        np.testing.assert_array_equal(getattr(nominal, field), getattr(other, field))
    later = sample_episodes(walker, 3, Stream.AUDIT, range(2, 5), None, hard)
    np.testing.assert_array_equal(later.domain_params.payload, other.domain_params.payload[2:])


@pytest.mark.parametrize("engine", ["mujoco", "mjx"])
def test_payload_friction_motors_and_latency_follow_a_plain_loop(walker, runner, engine):
    """The plain loop edits its own model, and is given each step's targets a step and a half late."""
    if engine != "mujoco":
        runner = HostRunner.from_policy(walker, Compute(engine=engine, lanes=64))
    env_states, _ = reset_with_conditions(
        runner, 2, payload=(0.1, 0.4), friction=0.1, motor_strength=0.6, latency_s=0.03
    )
    env_states = set_push(env_states, PUSH, [[1.0, 0.0]] * 2, 4)
    robot, sent = walker.robot, [env_states.target[1]] * 2
    model = copy.copy(robot.model)
    model.body_mass[robot.base] += env_states.domain_params.payload[1] * robot.mass
    model.body_subtreemass[[0, robot.base]] += env_states.domain_params.payload[1] * robot.mass
    model.pair_friction[:, :2] *= 0.1
    for field in (model.actuator_gainprm, model.actuator_biasprm, model.actuator_forcerange):
        field *= 0.6
    data = mujoco.MjData(model)
    data.qpos[:] = env_states.physics.qpos[1]
    for step in range(12):
        env_states = runner.run(env_states.with_end_step(step + 1))
        sent.append(env_states.target[1])
        data.qvel[0] += step == 4
        data.ctrl[robot.actuators.ids] = (sent[-2] + sent[-3]) / 2
        mujoco.mj_step(model, data, robot.substeps)
    np.testing.assert_allclose(
        env_states.physics.qpos[1], data.qpos, atol=1e-4 if engine == "mujoco" else 5e-3
    )
    assert np.abs(env_states.physics.qpos[0] - data.qpos).max() > 0.02


def test_noise_is_uniform_on_its_terms_and_leaves_the_rest_exact(walker, runner):
    noisy, episodes = reset_with_conditions(runner, 200, noise=2.0)
    error = noisy.obs - runner.reset_envs(episodes.command).obs
    sizes = {"joint_position": 0.02, "joint_velocity": 3.0, "angular_velocity": 0.4}
    for slot in walker.observer.slots:
        own, size = error[:, slot.index[0]] / slot.scale, sizes.get(slot.term.kind, 0)
        assert np.abs(own).max() == pytest.approx(size, rel=0.02, abs=1e-6)
        assert own.std() == pytest.approx(size / np.sqrt(3), rel=0.08, abs=1e-6)


def test_branches_draw_their_own_noise_and_repeat_exactly(runner):
    env_states, _ = reset_with_conditions(runner, noise=1.0)
    forks = set_push(select_rows(env_states, [0, 0, 0]), PROBE, [[1e-9, 0], [1e-9, 0], [2e-9, 0]])
    obs = runner.run(forks.with_end_step(2)).obs
    np.testing.assert_array_equal(obs[0], obs[1])
    assert np.abs(obs[0] - obs[2]).max() > 0.01


def test_a_spread_kick_gives_the_loaded_robot_the_kicks_velocity(walker, runner):
    env_states, _ = reset_with_conditions(runner, kick_s=0.05, payload=0.5, motor_strength=0.01)
    env_states.physics.qpos[:, 2] += 5
    model = copy.copy(walker.robot.model)
    model.body_mass[walker.robot.base] += 0.5 * walker.robot.mass
    data = mujoco.MjData(model)
    mujoco.mj_setConst(model, data)
    env_states = set_push(env_states, PUSH, [[0.0, 0.5]])
    for step, expected in ((1, 0.2), (4, 0.5)):
        data.qpos[:], data.qvel[:], *_ = select_rows(
            runner.run(env_states.with_end_step(step)).physics, 0
        )
        mujoco.mj_forward(model, data)
        mujoco.mj_subtreeVel(model, data)
        np.testing.assert_allclose(
            data.subtree_linvel[walker.robot.base, :2], [0, expected], atol=0.01
        )


def test_a_run_of_pushes_ends_with_the_one_that_the_delay_counts_from(runner):
    env_states, episodes = reset_with_conditions(runner, 4, pushes=3, push_gap_s=0.5)
    pushes = schedule_push(env_states, episodes, (1.0, 2.0)).pushes
    np.testing.assert_array_equal(
        pushes.step[:, [2, 3, PUSH]] - episodes.push_step[:, None], [[0, 25, 50]] * 4
    )
    sizes = np.linalg.norm(pushes.vector_w[:, [2, 3, PUSH]], axis=-1)
    assert 1 <= sizes.min() < sizes.max() <= 2
    assert len(np.unique(sizes)) == 12


def test_an_audit_under_conditions_is_stored_reported_replayed_and_scored_again(tmp_path):
    options = (
        "--snapshots 16 --branches 4 --horizon 1 --noise 1 --latency 0:0.02 --pushes 2 --push 0.5 1"
    )
    run = cli("audit", *options.split(), "--out", tmp_path / "a", "--json")
    assert run.json["conditions"] == "noise 1, latency 0 to 0.02 s, 2 pushes 1 s apart"
    with (tmp_path / "a" / "scores.csv").open() as stream:
        latencies = [float(row["latency_s"]) for row in csv.DictReader(stream)]
    assert 0 < min(latencies) < 0.005 < 0.015 < max(latencies) < 0.02
    assert "Survival by condition" in write_report(tmp_path / "a").page.read_text()
    clip = simulate_clip(open_run(tmp_path / "a"), ReplayConfig(snapshot=0))
    assert {outcome.matches for outcome in clip.outcomes if not outcome.merged} == {True}
    assert not clip.notes
    cli("audit", "--states", tmp_path / "a", "--out", tmp_path / "b")
    first, again = (next(AuditFolder.open(tmp_path / name).records()) for name in "ab")
    np.testing.assert_array_equal(first.steps, again.steps)
    assert "their own conditions" in cli("audit", "--states", tmp_path / "a", "--noise", 2).stderr


def test_a_comparison_runs_under_the_conditions_and_across_them(
    short_protocol, tmp_path, monkeypatch
):
    some = {name: STRESSES[name] for name in ("three pushes",)}
    monkeypatch.setattr("recaudit.evaluate.stress.STRESSES", some)
    policies = (get_bundled_path("walker"), get_bundled_path("shaped"))
    options = "--episodes 16 --push 1.5 3 --probe 0.9 1.7 --motor-strength 0.05 --across-conditions --json"
    result = cli("compare", *policies, *options.split(), "--out", tmp_path).json
    assert result["a"]["survival"]["count"] == result["b"]["survival"]["count"] == 0
    across = result["across_conditions"]
    assert across["nominal"]["first"]["count"] > across["three pushes"]["first"]["count"]
    assert "Beyond the nominal" in write_report(tmp_path).page.read_text()
    clip = simulate_clip(open_run(tmp_path), ReplayConfig(episode=3))
    assert all(ending.matches for ending in clip.outcomes)
    assert load_policy(tmp_path / "b").name == "humanoid-shaped"
