"""The control step and the engines, against plain MuJoCo and against physics."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from support import edited_copy

from recaudit import Compute, PushKind, RecauditError, load_policy
from recaudit.arrays import select_rows
from recaudit.env.state import PUSH, Status
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import set_push
from recaudit.store.files import read_arrays, write_arrays
from recaudit.store.keys import flatten_tree, unflatten_tree

FORCE = PushKind(duration_s=0.05)


@pytest.fixture(scope="module")
def runner(walker):
    return HostRunner.from_policy(walker, Compute(engine="mujoco"))


@pytest.fixture(scope="module")
def pushed(runner):
    """100 robots in mid-stride, each about to take its own kick."""
    rng = np.random.default_rng(0)
    env_states = runner.run(
        runner.reset_envs(rng.uniform(-0.4, 0.4, (100, 3))).with_end_step(rng.integers(30, 60, 100))
    )
    return set_push(env_states, PUSH, rng.normal(0, 2, (100, 2))).with_end_step(
        env_states.step + 60
    )


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def compute_momentum(model, env_states):
    data = mujoco.MjData(model)
    data.qpos[:], data.qvel[:] = env_states.physics.qpos[0], env_states.physics.qvel[0]
    mujoco.mj_forward(model, data)
    mujoco.mj_subtreeVel(model, data)
    return data.subtree_linvel[1, :2] * model.body_subtreemass[1]


def reset_airborne(runner):
    qpos = runner.robot.start_qpos.copy()
    qpos[2] = 5.0
    env_states = runner.reset_envs(np.zeros((1, 3)), qpos)
    env_states.physics.qvel[0, 0] = 1.0
    return env_states.with_end_step(4)


def test_steps_match_a_plain_mujoco_loop(walker, runner, pushed):
    env_state = select_rows(pushed, [0])
    model = mujoco.MjModel.from_xml_path(str(walker.path / "scene.xml"))
    data = mujoco.MjData(model)
    data.qpos[:], data.qvel[:], _, data.qacc_warmstart[:] = select_rows(env_state.physics[:4], 0)
    data.qvel[:2] += env_state.pushes.vector_w[0, PUSH]
    for _ in range(10):
        env_state = runner.run(env_state.with_end_step(env_state.step + 1))
        data.ctrl[:] = model.key_ctrl[0] + 0.5 * env_state.actions[0, 0]
        mujoco.mj_step(model, data, 4)
    np.testing.assert_allclose(env_state.physics.qpos[0], data.qpos, atol=1e-4)


def test_a_kick_adds_to_the_velocity(runner):
    env_states = reset_airborne(runner)
    kicked = runner.run(set_push(env_states, PUSH, [[0.5, -2.0]], 2))
    change = compute_momentum(runner.robot.model, kicked) - compute_momentum(
        runner.robot.model, runner.run(env_states)
    )
    np.testing.assert_allclose(change / runner.robot.mass, [0.5, -2.0], atol=0.03)


def test_the_policy_sees_a_kick_in_the_step_that_it_lands(walker, runner):
    env_state = runner.reset_envs(np.zeros((1, 3)))
    expected_obs = env_state.obs[0].copy()
    expected_obs[:2] = 1.5, -0.5
    acted = runner.run(set_push(env_state, PUSH, [expected_obs[:2]]).with_end_step(1))
    np.testing.assert_allclose(
        acted.actions[0, 0], walker.network.predict(expected_obs[None])[0], atol=1e-5
    )


def test_a_zero_push_changes_nothing(runner, pushed):
    none = pushed._replace(pushes=pushed.pushes.make_empty(100))
    zero = set_push(pushed, PUSH, np.zeros((100, 2)))
    assert_same(runner.run(zero).physics, runner.run(none).physics)


class ZeroAction:
    """Holds the default pose, so that the integrator's error from flailing legs stays small."""

    params, initial_state = None, np.zeros(0, np.float32)

    def act(self, params, env_state, unkicked):
        return jnp.zeros(12), env_state.memory


# On the base, mjx compiles the same physics as in the next test.
@pytest.mark.parametrize(("engine", "body"), [("mujoco", "left_thigh"), ("mjx", None)])
def test_a_force_changes_momentum_by_its_impulse(walker, engine, body):
    kind = replace(FORCE, body=body)
    runner = HostRunner(walker, ZeroAction(), Compute(engine=engine, lanes=64), kind)
    env_states = reset_airborne(runner)
    end = runner.run(set_push(env_states, PUSH, [[0.0, 100.0]]))
    change = compute_momentum(walker.robot.model, end) - compute_momentum(
        walker.robot.model, env_states
    )
    np.testing.assert_allclose(change, [0.0, 100.0 * FORCE.duration_s], atol=0.05)


def test_mjx_follows_mujoco_through_a_kick(walker, runner, pushed):
    short = select_rows(pushed.with_end_step(pushed.step + 5), slice(64))
    short.physics.qvel[0, 0] = 1e11
    on_mjx = HostRunner.from_policy(walker, Compute(engine="mjx", lanes=64)).run(short)
    on_mujoco = runner.run(short)
    assert on_mjx.status[0] == on_mujoco.status[0] == Status.DIVERGED
    assert np.median(np.abs(on_mjx.physics.qpos - on_mujoco.physics.qpos).max(axis=1)) < 1e-3


def test_a_saved_snapshot_continues_exactly(runner, pushed, tmp_path):
    write_arrays(
        tmp_path / "half.npz", flatten_tree(runner.run(pushed.with_end_step(pushed.step + 7)))
    )
    loaded = unflatten_tree(pushed, read_arrays(tmp_path / "half.npz"))
    assert_same(runner.run(loaded.with_end_step(pushed.end_step)), runner.run(pushed))


@pytest.mark.parametrize(("num_envs", "threads"), [(64, 1), (192, 3)])
def test_results_do_not_depend_on_batch_size_or_threads(walker, runner, pushed, num_envs, threads):
    other = HostRunner.from_policy(
        walker, Compute(engine="mujoco", lanes=num_envs, threads=threads)
    )
    assert_same(other.run(pushed), runner.run(pushed))


def test_a_fall_latches_and_stops_the_environment(runner, pushed):
    end = runner.run(pushed)
    fell = end.status == Status.FELL
    assert 0 < fell.sum() < 100
    assert_same(
        select_rows(runner.run(end.with_end_step(end.step + 5)).physics, fell),
        select_rows(end.physics, fell),
    )


@pytest.mark.parametrize("size", [1e4, 1e9, 1e15])
def test_a_diverged_environment_never_survives_or_affects_another(runner, pushed, size, capfd):
    vectors = pushed.pushes.vector_w[:, PUSH].copy()
    vectors[0] = size, 0
    end = runner.run(set_push(pushed, PUSH, vectors))
    assert end.status[0] == Status.DIVERGED
    assert np.isfinite(end.physics.qpos).all()
    assert_same(select_rows(end, slice(1, None)), select_rows(runner.run(pushed), slice(1, None)))
    assert capfd.readouterr() == ("", "")


def test_a_nan_action_counts_as_diverged(walker, runner):
    runner = runner.with_params(
        jax.tree.map(lambda weight: weight * np.nan, walker.network.weights)
    )
    assert (
        runner.run(runner.reset_envs(np.zeros((1, 3))).with_end_step(3)).status[0]
        == Status.DIVERGED
    )


def test_a_full_contact_buffer_fails_the_run(tmp_path):
    box = '<geom type="box" size=".1 .1 .1" contype="2" conaffinity="2"/>'
    slider = f'<body pos="5 0 0.2"><joint type="slide"/>{box}</body>'
    spheres = '<geom type="sphere" pos="5 0 0" size=".05" contype="2" conaffinity="2"/>' * 400
    directory = edited_copy(
        tmp_path / "p",
        "scene.xml",
        "</worldbody>",
        f'{slider}{spheres}</worldbody><size memory="120K"/>',
    )
    scene = directory / "scene.xml"
    scene.write_text(scene.read_text().replace('-0.3 0" ctrl', '-0.3 0 0" ctrl'))
    runner = HostRunner.from_policy(load_policy(directory), Compute())
    with pytest.raises(RecauditError, match="Contact buffer overflow"):
        runner.run(runner.reset_envs(np.zeros((1, 3))).with_end_step(30))


def test_the_checkpointer_resumes_an_interrupted_rollout(walker, pushed, tmp_path, monkeypatch):
    runner = HostRunner.from_policy(walker, Compute(engine="mujoco", threads=1))
    monkeypatch.setattr("recaudit.rollout.checkpointer.SAVE_EVERY_S", 0)
    checkpointer, fractions = RolloutCheckpointer(tmp_path), []

    def interrupt_fifth_call(fraction):
        fractions.append(fraction)
        if len(fractions) == 5:
            raise KeyboardInterrupt

    checkpointer.report = interrupt_fifth_call
    with pytest.raises(KeyboardInterrupt):
        checkpointer.run("batch", runner, pushed)
    assert_same(checkpointer.run("batch", runner, pushed), runner.run(pushed))
    # 60 steps are 8 segments. Four were saved, and the fifth is done again.
    assert len(fractions) == 5 + 4
