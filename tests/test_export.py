"""Exports, run in ONNX Runtime and plain MuJoCo."""

import subprocess
import sys
from pathlib import Path

import jax
import mujoco
import numpy as np
import onnx
import onnxruntime
import pytest
from support import cli, edited_copy
from test_networks import DENSE, GRAPHS, graph

from recaudit import AuditFolder, Compute, RecauditError, export_runs, load_policy
from recaudit.export.batching import declare_batch_size
from recaudit.export.guard_graph import build_guard_model
from recaudit.guard.controller import GuardController, Signal
from recaudit.guard.monitor import Monitor
from recaudit.guard.rule import HOLD_STEPS, SwitchingRule
from recaudit.networks.network import Network, read_onnx
from recaudit.networks.write import build_mlp_model
from recaudit.rollout.runner import HostRunner
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import begin_run


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export_runs(out=tmp_path_factory.mktemp("export")).path


@pytest.mark.parametrize(("form", "hold_steps"), [("guard", HOLD_STEPS), ("guard-stateless", 0)])
def test_the_exported_guard_acts_as_the_evaluated_one(walker, exported, form, hold_steps):
    onnx.checker.check_model(exported / form / "policy.onnx", full_check=True)
    network = load_policy(exported / form).network
    guard = GuardController(
        walker,
        load_policy(get_bundled_path("recovery")),
        Signal.from_monitor(Monitor(get_bundled_path("monitor")).network),
    )
    runner = HostRunner(walker, guard, Compute())
    runner = runner.with_params(
        guard.make_params(SwitchingRule(tau=float(network.metadata["tau"]), hold_steps=hold_steps))
    )
    env_state, observations, applied = runner.reset_envs(np.zeros((1, 3))), [], []
    for step in range(150):
        env_state.physics.qvel[0, 1] += 2.6 * (step == 30)
        observations.append(env_state.obs[0].copy())
        env_state = runner.run(env_state.with_end_step(step + 1))
        applied.append(env_state.actions[0, 0])
    assert env_state.memory.alarms[0] and not env_state.memory.red[0]
    np.testing.assert_allclose(
        network.run_sequence_in_runtime(np.array(observations)), applied, atol=1e-4
    )
    assert network.unsupported is None
    np.testing.assert_allclose(network.run_sequence(np.array(observations)), applied, atol=1e-4)


def test_the_stateless_guard_takes_only_observations(walker, exported):
    session = onnxruntime.InferenceSession(exported / "guard-stateless" / "policy.onnx")
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == [
        "obs",
        "actions",
    ]
    for file in ("guard/policy.onnx", "monitor.onnx"):
        metadata = onnxruntime.InferenceSession(exported / file).get_modelmeta().custom_metadata_map
        assert metadata["joint_names"].split(",") == walker.robot.joint_names
        assert metadata["joint_stiffness"].startswith("100.0,100.0,100.0,150.0,40.0")
        assert metadata["observation_widths"] == "3,3,3,3,12,12,12,2"


def test_an_exported_network_imports_with_its_action_offset(tmp_path):
    shifted = edited_copy(
        tmp_path / "shifted", "policy.toml", "[action]", "[action]\noffset = 0.01"
    )
    assert cli("export", shifted, "--out", tmp_path / "export").code == 0
    [network] = (tmp_path / "export").rglob("*.onnx")
    clock = ("--set", "terms.clock.frequency_hz=1")
    run = cli("import", network, shifted / "scene.xml", *clock, "--out", tmp_path / "imported")
    assert run.code == 0, run.stderr
    np.testing.assert_allclose(load_policy(tmp_path / "imported").robot.action_offset, 0.01)


@pytest.mark.parametrize("name", ["rlgym_h1", "playground_go1"])
def test_a_guard_carries_recurrent_state_and_past_observations(zoo, name):
    """The monitor is red if the first value is below that of two steps earlier."""
    walker = Network(read_onnx(zoo / name / "policy.onnx"))
    recovery = Network(
        walker.with_weights({key: 0.9 * value for key, value in walker.weights.items()})
    )
    width = walker.input.size
    kernel = np.zeros((3 * width, 1))
    kernel[[0, 2 * width], 0] = 1, -1
    monitor = Network(
        build_mlp_model(
            [(kernel, np.full(1, 0.01))], activation="relu", final="sigmoid", output="score"
        )
    )
    rule, fallback = SwitchingRule(tau=0.5, hold_steps=0), np.zeros(walker.output.size)
    guard = Network(build_guard_model(walker, recovery, monitor, rule, fallback, stateful=True))
    obs = np.random.default_rng(0).normal(size=(30, width)).astype(np.float32)
    red = obs[:, 0] - obs[np.maximum(np.arange(30) - 2, 0), 0] + 0.01 < 0
    expected = np.where(
        red[:, None], recovery.run_sequence_in_runtime(obs), walker.run_sequence_in_runtime(obs)
    )
    np.testing.assert_allclose(guard.run_sequence_in_runtime(obs), expected, atol=1e-5)
    assert guard.unsupported is None
    np.testing.assert_allclose(guard.run_sequence(obs), expected, atol=1e-4)


@pytest.mark.parametrize(("options", "batch"), [((), 1), (("--dynamic-batch",), "batch")])
def test_every_port_declares_the_requested_batch_size(tmp_path, options, batch):
    assert cli("export", "--out", tmp_path / "a", "--stateless-flag", *options).code == 0
    assert cli("export", get_bundled_path("walker"), "--out", tmp_path / "b", *options).code == 0
    paths = list(tmp_path.rglob("*.onnx"))
    assert len(paths) == 4
    row_count = 1 if batch == 1 else 5
    for path in paths:
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        assert {port.shape[0] for port in (*session.get_inputs(), *session.get_outputs())} == {
            batch
        }
        feeds = {
            p.name: np.zeros((row_count, p.shape[1]), np.float32) for p in session.get_inputs()
        }
        assert session.run(None, feeds)[0].shape == (row_count, session.get_outputs()[0].shape[1])


def test_a_graph_that_mixes_rows_gets_no_free_batch_axis():
    body = "mean = ReduceMean(obs)  x = Sub(obs, mean)  actions = Gemm(x, w, b)"
    with pytest.raises(RecauditError, match="Omit --dynamic-batch"):
        declare_batch_size(Network(graph(body, DENSE)), dynamic_batch=True)


@pytest.mark.parametrize(
    "summary", [{}, {"configurations": {}}, {"configurations": {"switch": {"threshold": None}}}]
)
def test_an_evaluation_without_a_threshold_is_refused(tmp_path, summary):
    with begin_run(tmp_path / "run", "evaluation", {"check_at": None}, "walker") as run:
        run.write_summary(summary)
    with pytest.raises(RecauditError, match=r"summary\.json.*configurations"):
        export_runs([run.path], out=tmp_path / "out")


def test_the_action_becomes_the_first_output():
    model = declare_batch_size(Network(GRAPHS["LSTM"][0]), dynamic_batch=False)
    assert model.graph.output[0].name == "actions"


INVALID_VALUES = [np.nan, np.inf, -np.inf, 3e38, -1e20, 2e6]
FALLBACK = np.float32([0.25, -0.5, 0])


def build_small_guard(walker_model, **options):
    """Return a guard whose monitor reads one past frame and is green, with its recovery network."""
    walker = Network(walker_model)
    recovery = Network(walker.with_weights({k: 0.5 * v for k, v in walker.weights.items()}))
    layer = np.full((8, 1), 0.01), np.full(1, 3.0)
    monitor = Network(build_mlp_model([layer], activation="relu", final="sigmoid", output="score"))
    rule = SwitchingRule(tau=0.5, hold_steps=2)
    model = build_guard_model(walker, recovery, monitor, rule, FALLBACK, stateful=True, **options)
    return Network(model), recovery


def create_step_function(network):
    """Return a function that runs one step in ONNX Runtime and asserts that JAX agrees."""
    assert network.unsupported is None
    session = onnxruntime.InferenceSession(network.model.SerializeToString())
    apply = jax.jit(network.apply)

    def run_step(obs, state):
        outputs = [row[0] for row in session.run(None, {"obs": obs[None], "state_in": state[None]})]
        assert np.isfinite(np.concatenate(outputs)).all()
        for actual, expected in zip(apply(network.weights, obs, state), outputs, strict=False):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
        return outputs

    return run_step


@pytest.mark.parametrize("invalid", INVALID_VALUES)
def test_an_invalid_input_raises_the_flag_and_leaves_the_state_usable(invalid):
    guard, recovery = build_small_guard(GRAPHS["LSTM"][0])
    run_step, obs = create_step_function(guard), np.float32([0.3, -1, 0.5, 2])
    _, state, _, red = run_step(obs, np.zeros(guard.memory_size, np.float32))
    assert not red
    for index in range(len(obs)):
        action, next_state, score, red = run_step(replace_value(obs, index, invalid), state)
        assert (action.tolist(), score, red) == (FALLBACK.tolist(), 0, 1)
        np.testing.assert_array_equal(next_state[2:], state[2:])
    for index in range(len(state)):
        action, next_state, score, red = run_step(obs, replace_value(state, index, invalid))
        assert (score, red) == (0, 1)
        np.testing.assert_allclose(
            action, recovery.run_sequence_in_runtime(obs[None])[0], atol=1e-6
        )
        _, next_state, _, red = run_step(obs, next_state)
        assert red and not run_step(obs, next_state)[3]  # green after hold_steps = 2


def replace_value(values, index, value):
    return np.where(np.arange(len(values)) == index, np.float32(value), values)


def test_an_overflow_inside_a_network_gives_the_fallback_action():
    guard, _ = build_small_guard(graph("x = Exp(obs)  actions = Gemm(x, w, b)", DENSE))
    obs, state = np.float32([100, 0, 0, 0]), np.zeros(guard.memory_size, np.float32)
    action, state, score, red = create_step_function(guard)(obs, state)
    assert (action.tolist(), score, red) == (FALLBACK.tolist(), 0, 1)
    assert not state[1:].any()


def test_a_batched_recurrent_guard_keeps_an_invalid_row_separate():
    guard, _ = build_small_guard(GRAPHS["LSTM"][0], dynamic_batch=True)
    session = onnxruntime.InferenceSession(guard.model.SerializeToString())
    obs = np.random.default_rng(0).normal(size=(4, 3, 4)).astype(np.float32)
    obs[1, 0, 2] = np.nan
    state, actions = np.zeros((3, guard.memory_size), np.float32), []
    for batch in obs:
        action, state, *_ = session.run(None, {"obs": batch, "state_in": state})
        actions.append(action)
    single, _ = build_small_guard(GRAPHS["LSTM"][0])
    expected = np.stack([single.run_sequence_in_runtime(obs[:, row]) for row in range(3)], axis=1)
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_the_stateless_guard_commands_the_default_pose_for_an_invalid_observation(
    tmp_path, monkeypatch
):
    walker_path = edited_copy(
        tmp_path / "walker", "policy.toml", "[action]", "[action]\noffset = 0.1"
    )
    monkeypatch.setattr(
        "recaudit.export.stage.get_bundled_path",
        lambda name: walker_path if name == "walker" else get_bundled_path(name),
    )
    path = export_runs(out=tmp_path / "export", stateless_flag=True).path
    guard = onnxruntime.InferenceSession(path / "guard-stateless" / "policy.onnx")
    monitor = onnxruntime.InferenceSession(path / "monitor.onnx")
    robot = load_policy(walker_path).robot
    for invalid in INVALID_VALUES:
        feeds = {"obs": replace_value(np.zeros(50, np.float32), 7, invalid)[None]}
        actions, red = guard.run(None, feeds)
        np.testing.assert_allclose(
            0.1 + robot.action_scale * actions[0], robot.default_pose, atol=1e-6
        )
        assert (red.item(), monitor.run(None, feeds)[0].item()) == (1, 0)


def test_the_example_runs_without_recaudit(exported):
    example = Path(__file__).parents[1] / "examples" / "run_guard.py"
    assert "import recaudit" not in example.read_text()
    output = subprocess.check_output([sys.executable, example, exported / "guard"], text=True)
    assert "red" in output
    assert output.endswith("Still up.\n")


def test_fragile_states_rebuild_the_snapshot_in_plain_mujoco(walker, small_audit, tmp_path):
    assert cli("export", small_audit.path, "--out", tmp_path).code == 0
    states = np.load(tmp_path / "fragile-states.npz")
    assert (states["score"] < 0.75).all()
    model = mujoco.MjModel.from_xml_path(str(walker.path / "scene.xml"))
    data = mujoco.MjData(model)
    data.joint("root").qpos = np.hstack([states["base_pos_w"][0], states["base_quat_wxyz"][0]])
    data.joint("root").qvel = np.hstack([states["base_lin_vel_w"][0], states["base_ang_vel_b"][0]])
    for name, pos, vel in zip(
        states["joint_names"], states["joint_pos"][0], states["joint_vel"][0], strict=True
    ):
        data.joint(str(name)).qpos, data.joint(str(name)).qvel = pos, vel
    physics = next(AuditFolder.open(small_audit.path).records()).snapshots.env_state.physics
    np.testing.assert_array_equal(data.qpos, physics.qpos[states["snapshot"][0]])
    np.testing.assert_array_equal(data.qvel, physics.qvel[states["snapshot"][0]])
    again = cli("export", small_audit.path, "--out", tmp_path)
    assert again.code == 2
    assert "already exists" in again.stderr
