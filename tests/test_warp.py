"""The warp engine, on the CPU. Every test uses the walker, because other scenes need other kernels."""

import copy
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import jax
import mujoco
import numpy as np
import pytest
from support import cli

from recaudit.arrays import repeat_row, select_rows, to_host
from recaudit.engines import factory
from recaudit.engines.base import PhysicsInput, PhysicsState
from recaudit.engines.capacity import BufferCapacity, estimate_capacity
from recaudit.engines.config import Compute
from recaudit.engines.variation import Variation
from recaudit.env.state import PUSH, Status
from recaudit.errors import RecauditError
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import set_push

needs_warp = pytest.mark.skipif(not find_spec("warp"), reason="the warp extra is not installed")

NUM_ENVS, SUBSTEPS = 8, 10
SMALL_CAPACITY = BufferCapacity(contacts=1, rows=16)


@pytest.fixture(scope="module", autouse=True)
def disable_kernel_optimization():
    """Compiling the kernels takes far longer than these tests run them."""
    if find_spec("warp"):
        import warp

        warp.config.optimization_level = 0


@pytest.fixture(scope="module")
def robot(walker):
    return walker.robot


@pytest.fixture(scope="module")
def model(robot):
    """With a solver that converges: one that is cut short stops elsewhere on each engine."""
    model = copy.copy(robot.model)
    model.opt.iterations, model.opt.ls_iterations = 100, 50
    return model


@pytest.fixture(scope="module")
def engine(robot, model):
    return factory.make_engine(Compute(engine="warp"), model, robot.base)


@pytest.fixture
def physics(robot, model):
    """Standing, and sliding fast enough for friction to matter."""
    row = PhysicsState(robot.start_qpos, np.zeros(model.nv), np.zeros(model.na), np.zeros(model.nv))
    physics = repeat_row(jax.tree.map(np.float32, row), NUM_ENVS)
    physics.qvel[:] = np.random.default_rng(0).normal(0, 0.5, physics.qvel.shape)
    physics.qpos[:, 2] -= 0.01
    return physics


@pytest.fixture
def physics_input(robot):
    return repeat_row(
        PhysicsInput(np.float32(robot.default_pose), np.zeros(3, np.float32), True), NUM_ENVS
    )


def run_plain_loop(model, base, physics, physics_input):
    """Return each environment's final `qpos` from `mj_step`, on a model edited by hand."""
    ends = []
    for index in range(NUM_ENVS):
        edited = copy.copy(model)
        if physics_input.variation is not None:
            payload, friction, strength = select_rows(physics_input.variation, index)
            added = payload * model.body_subtreemass[base]
            edited.body_mass[base] += added
            edited.body_subtreemass[[0, base]] += added
            edited.geom_friction[:, 0] *= friction
            edited.pair_friction[:, :2] *= friction
            for name in ("gainprm", "biasprm", "forcerange"):
                getattr(edited, f"actuator_{name}")[:] *= strength
            edited.jnt_actfrcrange[:] *= strength
        data = mujoco.MjData(edited)
        data.qpos[:], data.qvel[:] = physics.qpos[index], physics.qvel[index]
        data.ctrl[:], data.xfrc_applied[base, :3] = (
            physics_input.ctrl[index],
            physics_input.force_w[index],
        )
        mujoco.mj_step(edited, data, SUBSTEPS)
        ends.append(data.qpos.copy())
    return np.array(ends)


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@needs_warp
def test_steps_follow_plain_mujoco(engine, robot, model, physics, physics_input):
    stepped, failed = engine.step(physics, physics_input, SUBSTEPS)
    assert not failed.any()
    expected = run_plain_loop(model, robot.base, physics, physics_input)
    np.testing.assert_allclose(stepped.qpos, expected, atol=2e-5)


@needs_warp
def test_each_environment_has_its_own_variation(engine, robot, model, physics, physics_input):
    factors = np.tile(np.float32([0, 1, 1]), (NUM_ENVS, 1))
    factors[[0, 1, 2], [0, 1, 2]] = 0.3
    factors[3:] = np.random.default_rng(1).uniform(
        [0, 0.3, 0.5], [0.3, 1.5, 1.2], (NUM_ENVS - 3, 3)
    )
    varied = physics_input._replace(variation=Variation(*factors.T))
    expected = run_plain_loop(model, robot.base, physics, varied)
    nominal = run_plain_loop(model, robot.base, physics, physics_input)
    assert np.abs(expected - nominal).max(axis=1).min() > 2e-4
    np.testing.assert_allclose(engine.step(physics, varied, SUBSTEPS)[0].qpos, expected, atol=2e-5)


@needs_warp
def test_a_force_changes_momentum_by_its_impulse(engine, robot, model, physics, physics_input):
    physics.qpos[:, 2] += 1
    physics.qvel[:] = 0
    physics_input.force_w[:, 1] = np.linspace(0, 100, NUM_ENVS)
    stepped = to_host(engine.step(physics, physics_input, SUBSTEPS)[0])
    data = mujoco.MjData(model)
    for index in range(NUM_ENVS):
        data.qpos[:], data.qvel[:] = stepped.qpos[index], stepped.qvel[index]
        mujoco.mj_forward(model, data)
        mujoco.mj_subtreeVel(model, data)
        impulse = physics_input.force_w[index, :2] * SUBSTEPS * model.opt.timestep
        momentum = robot.mass * data.subtree_linvel[robot.base, :2]
        np.testing.assert_allclose(momentum, impulse, atol=0.02)


@needs_warp
def test_diverged_environments_are_flagged_and_leave_the_others_alone(
    engine, physics, physics_input, capfd
):
    expected, capacity = engine.step(physics, physics_input, SUBSTEPS)[0], engine.capacity
    physics.qpos[0] = np.nan
    physics.qvel[1, 0] = 1e11
    physics.qvel[2, 3:] = 1e8
    physics.qpos[3], physics_input.is_active[3] = np.nan, False
    stepped, failed = engine.step(physics, physics_input, SUBSTEPS)
    assert np.flatnonzero(failed).tolist() == [0, 1, 2]
    np.testing.assert_array_equal(stepped.qpos[4:], expected.qpos[4:])
    assert engine.capacity == capacity
    assert not capfd.readouterr().out


@needs_warp
def test_full_buffers_grow_and_the_step_is_redone(robot, model, physics, physics_input, capfd):
    from recaudit.engines.warp import WarpEngine

    engine = WarpEngine(model, robot.base, SMALL_CAPACITY)
    stepped, failed = engine.step(physics, physics_input, SUBSTEPS)
    assert np.greater(engine.capacity, SMALL_CAPACITY).all()
    assert not failed.any()
    expected = run_plain_loop(model, robot.base, physics, physics_input)
    np.testing.assert_allclose(stepped.qpos, expected, atol=2e-5)
    assert not capfd.readouterr().out


@needs_warp
def test_buffers_that_cannot_grow_fail_the_run(robot, model, physics, physics_input, monkeypatch):
    from recaudit.engines import warp

    monkeypatch.setattr(warp, "_MAX_CAPACITY", SMALL_CAPACITY)
    with pytest.raises(RecauditError, match=r"overflows Warp's capacity.*--engine mujoco"):
        warp.WarpEngine(model, robot.base, SMALL_CAPACITY).step(physics, physics_input, SUBSTEPS)


@needs_warp
def test_the_runner_gives_the_same_episode_on_warp_and_mujoco(walker, model):
    policy = copy.copy(walker)
    policy.robot = copy.copy(walker.robot)
    policy.robot.model = model
    ends = []
    for name in ("warp", "mujoco"):
        runner = HostRunner.from_policy(policy, Compute(engine=name, lanes=NUM_ENVS))
        states = set_push(runner.reset_envs(np.zeros((2, 3))), PUSH, [[1.0, 0.0], [1e12, 0.0]], 1)
        ends.append(runner.run(states.with_end_step(4)))
    assert ends[0].status.tolist() == ends[1].status.tolist() == [Status.UP, Status.DIVERGED]
    assert ends[0].physics.qpos[0, 0] > 0.03
    np.testing.assert_allclose(ends[0].physics.qpos, ends[1].physics.qpos, atol=1e-3)


def test_capacity_covers_a_prone_robot():
    beads = "".join(f'<geom size="0.06" pos="0 0 {0.02 * i}"/>' for i in range(40))
    post = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><geom type="plane" size="1 1 1"/>'
        f'<body pos="0 0 0.059"><freejoint/>{beads}</body></worldbody></mujoco>'
    )
    assert estimate_capacity(post, 1) == BufferCapacity(
        contacts=48, rows=176
    )  # 40 contacts of 4 rows


SHARDED = """
import json, jax, numpy as np, recaudit, warp
from recaudit.arrays import repeat_row
from recaudit.engines.base import PhysicsInput, PhysicsState
from recaudit.engines.warp import WarpEngine

warp.config.optimization_level = 0
robot = recaudit.load_policy().robot
model = robot.model
model.opt.iterations, model.opt.ls_iterations = 100, 50
engine = WarpEngine(model, robot.base)
row = PhysicsState(robot.start_qpos, np.zeros(model.nv), np.zeros(model.na), np.zeros(model.nv))
physics = repeat_row(jax.tree.map(np.float32, row), 8)
drive = repeat_row(PhysicsInput(np.float32(robot.default_pose), np.zeros(3, np.float32), True), 8)
drive.force_w[:, 0] = 20 * np.arange(8)
whole, _ = engine.step(physics, drive, 10)
mesh = jax.sharding.Mesh(jax.devices(), "envs")
batch = jax.device_put((physics, drive), jax.NamedSharding(mesh, jax.P("envs")))
divided, _ = engine.step(*batch, 10)
rows = [len(shard.data) for shard in divided.qpos.addressable_shards]
print(json.dumps([rows, float(np.abs(np.asarray(divided.qpos) - np.asarray(whole.qpos)).max())]))
"""


@needs_warp
def test_devices_step_their_own_environments_and_stdout_stays_clean():
    done = run_python(SHARDED, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[4, 4], 0.0]


def test_a_missing_extra_is_named_before_a_run_is_begun(tmp_path, monkeypatch):
    import recaudit.engines.mjx  # noqa: F401  MJX remembers whether it found Warp

    monkeypatch.setitem(sys.modules, "warp", None)
    monkeypatch.delitem(sys.modules, "recaudit.engines.warp", raising=False)
    outcome = cli("audit", "--engine", "warp", "--json", "--out", tmp_path / "audit")
    assert (outcome.code, outcome.stdout) == (2, "")
    assert "pip install '.[warp]'" in " ".join(outcome.stderr.split())
    assert not (tmp_path / "audit").exists()


@needs_warp
def test_a_scene_that_warp_cannot_run_is_refused():
    dense = mujoco.MjModel.from_xml_string(
        '<mujoco><option jacobian="dense"/><worldbody>'
        + '<body><freejoint/><geom size="0.1" contype="0"/></body>' * 20
        + "</worldbody></mujoco>"
    )
    with pytest.raises(RecauditError, match=r"Warp cannot run.*Dense.*--engine mujoco"):
        factory.resolve_compute(Compute(engine="warp"), dense)


@needs_warp
@pytest.mark.parametrize(
    ("backend", "cuda", "expected"),
    [("cpu", True, "mujoco"), ("gpu", True, "warp"), ("gpu", False, "mjx"), ("tpu", True, "mjx")],
)
def test_auto_takes_warp_only_on_an_nvidia_gpu(model, monkeypatch, backend, cuda, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr("warp.is_cuda_available", lambda: cuda)
    assert factory.resolve_compute(Compute(), model).engine == expected
