"""Networks with several inputs, initial state and in-graph actions, against ONNX Runtime."""

from pathlib import Path

import jax
import mujoco
import numpy as np
import onnx
import pytest
from test_description import make_humanoid_table
from test_networks import GRAPHS, OBS, graph

from recaudit import RecauditError
from recaudit.arrays import select_rows
from recaudit.check.trace import read_trace
from recaudit.distill.heading import build_heading_filter, prepend_filter
from recaudit.env.env import make_initial_states
from recaudit.export.guard_graph import build_guard_model
from recaudit.guard.controller import GuardController, Signal
from recaudit.guard.rule import SwitchingRule
from recaudit.networks.action_state import find_shared_state
from recaudit.networks.network import Network, create_session
from recaudit.networks.write import build_mlp_model
from recaudit.policy.default_action import get_previous_action
from recaudit.policy.description import parse_description
from recaudit.policy.directory import Policy
from recaudit.robot.scene import read_scene
from recaudit.store.paths import get_bundled_path

GRAVITY, COMMAND = {"kind": "gravity"}, {"kind": "command", "select": [0]}
INITIAL_STATE = {"last_in": np.linspace(-1, 1, 12).tolist(), "old_in": [0.1, 0.2, 0.3]}


def make_policy(model, **sections):
    description = parse_description(make_humanoid_table(**sections), Path("policy.toml"))
    return Policy(description, read_scene(get_bundled_path("humanoid.xml")), model, Path("test"))


def make_two_input_model(first_shape, second_shape):
    body = """x = Flatten(first)  y = Flatten(second)  z = Concat<axis = 1>(x, y)
        actions = MatMul(z, w)"""
    ports = f"float{first_shape} first, float{second_shape} second) => (float[1,12] actions"
    return graph(body, {"w": (np.prod(first_shape) + np.prod(second_shape), 12)}, ports=ports)


def make_target_model():
    """Return a graph from raw readings to targets, with its last action and a reading as state."""
    body = """x = Concat<axis = 1>(gravity, speed, last_in, old_in)  y = MatMul(x, w)
        last_out = MatMul(y, u)  squashed = Tanh(last_out)  targets = Sub(squashed, pose)
        old_out = Neg(gravity)  gains = Abs(pose)"""
    ports = (
        "float[1,12] last_in, float[1,1] speed, float[1,3] old_in, float[1,3] gravity) => ("
        "float[1,12] targets, float[1,12] last_out, float[1,3] old_out, float[1,12] gains"
    )
    model = graph(body, {"w": (19, 4), "u": (4, 12), "pose": (1, 12)}, ports=ports)
    network = Network(model, "speed")
    return network.with_weights({name: 0.2 * value for name, value in network.weights.items()})


def make_target_policy(model=None, **network):
    return make_policy(
        model or make_target_model(),
        observation={"terms": [GRAVITY | {"input": "gravity"}, COMMAND | {"input": "speed"}]},
        network={"initial_state": INITIAL_STATE, **network},
        action={"scale": 1.0, "offset": 0.0},
    )


@pytest.mark.parametrize(
    ("node", "weights"),
    [
        ("Conv(x, w, b)", {"w": (3, 4, 2), "b": (3,)}),
        ("Conv<group = 2, pads = [2, 1], strides = [2], dilations = [2]>(x, w)", {"w": (6, 2, 3)}),
        ('Conv<auto_pad = "SAME_LOWER">(x, w)', {"w": (3, 4, 2)}),
        ("MaxPool<kernel_shape = [3], pads = [1, 0], strides = [2]>(x)", {}),
        ("AveragePool<kernel_shape = [3], pads = [1, 2]>(x)", {}),
        ("GlobalAveragePool(x)", {}),
        ("Pad(x, pads)", {}),
        ('Pad<mode = "reflect">(x, pads)', {}),
        ("ScatterND(x, index, w)", {"w": (2, 7)}),
        ("Softmax<axis = -1>(x)", {}),
    ],
)
def test_an_array_operator_agrees_with_onnx_runtime(node, weights):
    body = f"""pads = Constant<value_ints = [0, 0, 2, 0, 1, 0]>()
        index = Constant<value = int64[2,2] {{0, -1, 0, 1}}>()  y = {node}  actions = Flatten(y)"""
    network = Network(graph(body, weights, ports="float[1,4,7] x) => (float[1,N] actions"))
    obs = np.random.default_rng(0).normal(size=(2, 28)).astype(np.float32)
    assert network.unsupported is None
    assert set(network.weights) == (set(weights) if "Conv" in node else set())
    np.testing.assert_allclose(
        network.predict(obs), network.run_sequence_in_runtime(obs), atol=1e-5
    )


def test_each_input_stacks_the_frames_of_its_own_terms():
    history = {"input": "first", "history": 2}
    terms = [GRAVITY | history, GRAVITY | {"input": "second"}, COMMAND | history]
    observation = {"terms": terms, "stacking": "frame"}
    policy = make_policy(make_two_input_model([1, 8], [1, 3]), observation=observation)
    indices = [layout.index.tolist() for layout in policy.observer.slots]
    assert indices == [[[4, 5, 6], [0, 1, 2]], [[8, 9, 10]], [[7], [3]]]
    assert policy.network.obs_indices["second"].tolist() == [8, 9, 10]
    assert not policy.input_findings


@pytest.mark.parametrize(
    ("shape", "expected"),
    [([1, 8], range(8)), ([1, 2, 4], range(8)), ([1, 4, 2], [0, 4, 1, 5, 2, 6, 3, 7])],
)
def test_a_frame_and_a_history_are_assigned_by_size(shape, expected):
    model = make_two_input_model(shape, [1, 4])
    observation = {"terms": [GRAVITY, COMMAND], "history": 2, "stacking": "frame"}
    policy = make_policy(model, observation=observation)
    obs = np.arange(8, dtype=np.float32)
    feeds = {"first": np.float32(expected).reshape(shape), "second": obs[None, 4:]}
    [actions] = create_session(model).run(None, feeds)
    np.testing.assert_allclose(policy.network.predict(obs[None]), actions, atol=1e-5)
    assert "'second' takes the newest frame" in policy.input_findings[0]


@pytest.mark.parametrize(
    ("shape", "history", "stacking"),
    [([1, 4, 4], 4, "frame"), ([1, 2, 4], 2, "term"), ([1, 4], 1, "frame"), ([1, 12], 2, "frame")],
)
def test_ambiguous_inputs_are_refused(shape, history, stacking):
    observation = {"terms": [GRAVITY, COMMAND], "history": history, "stacking": stacking}
    with pytest.raises(RecauditError, match=r'further inputs \(second\).*input = "NAME"'):
        make_policy(make_two_input_model(shape, [1, 4]), observation=observation)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"initial_state": {"old_in": [1.0]}}, "1 values for 'old_in'; expected 3"),
        ({"initial_state": {"old": [1.0]}}, "Did you mean 'old_in'"),
        ({"state": {"old_in": "gains"}}, "of 3 values, from 'gains', of 12"),
    ],
)
def test_invalid_state_settings_are_refused(network, message):
    with pytest.raises(RecauditError, match=message):
        make_target_policy(**network)


def test_a_trace_has_one_array_per_input(tmp_path):
    policy, obs = make_target_policy(), np.arange(40.0).reshape(10, 4)
    model = policy.robot.model
    arrays = {"qpos": np.zeros((10, model.nq)), "qvel": np.zeros((10, model.nv))}
    arrays |= {"action": np.zeros((10, 12)), "gravity": obs[:, None, :3], "obs": np.zeros((10, 19))}
    np.savez(tmp_path / "trace.npz", **arrays)
    with pytest.raises(RecauditError, match="lacks speed"):
        read_trace(tmp_path / "trace.npz", policy)
    np.savez(tmp_path / "trace.npz", **arrays, speed=obs[:, None, 3:])
    np.testing.assert_array_equal(read_trace(tmp_path / "trace.npz", policy).obs, obs)


def run_episode(sessions, choices, state):
    """Return each step's outputs by name, from the session that `choices` selects."""
    rows = []
    for obs, choice in zip(OBS, choices, strict=True):
        session, feeds = sessions[int(choice)], {"gravity": obs[None, :3], "speed": obs[None, 3:]}
        names = [port.name for port in session.get_outputs()]
        rows.append(dict(zip(names, session.run(None, feeds | state), strict=True)))
        state = {name: rows[-1][name.replace("_in", "_out")] for name in state}
    return rows


def test_both_policies_of_a_guard_continue_from_the_applied_action():
    walker = make_target_policy()
    weights = {name: -0.8 * value for name, value in walker.network.weights.items()}
    recovery = make_target_policy(walker.network.with_weights(weights))
    layer = np.float32([[0], [50], [0], [0]]), np.zeros(1)
    monitor = Network(build_mlp_model([layer], activation="relu", final="sigmoid", output="score"))
    is_red, rule = OBS[:, 1] < 0, SwitchingRule(tau=0.5, hold_steps=0)
    assert np.diff(is_red).sum() >= 2
    state = {name: np.float32([values]) for name, values in INITIAL_STATE.items()}
    sessions = [create_session(policy.network.model) for policy in (walker, recovery)]
    expected = run_episode(sessions, is_red, state)

    model = build_guard_model(
        walker.network, recovery.network, monitor, rule, np.zeros(12), stateful=True
    )
    onnx.checker.check_model(model, full_check=True)
    assert model.graph.input[:-1] == list(walker.network.model.graph.input)
    assert model.graph.output[:-3] == list(walker.network.model.graph.output)
    state["state_in"] = np.zeros((1, 18), np.float32)
    exported = run_episode([create_session(model)], 0 * is_red, state)

    controller = GuardController(walker, recovery, Signal.from_monitor(monitor))
    env_state = select_rows(make_initial_states(walker, controller.initial_state, 1), 0)
    act, params = jax.jit(controller.act), controller.make_params(rule)
    for obs, actual, outputs in zip(OBS, exported, expected, strict=True):
        for name, value in outputs.items():
            np.testing.assert_allclose(actual[name], value, atol=1e-5)
        env_state = env_state._replace(obs=obs)
        action, memory = act(params, env_state, env_state)
        env_state = env_state._replace(memory=memory)
        np.testing.assert_allclose(action, outputs["targets"][0], atol=1e-5)


@pytest.mark.parametrize("dynamic_batch", [False, True])
def test_a_green_guard_equals_a_walker_whose_state_has_a_declared_source(dynamic_batch):
    body = "x = MatMul(obs, w)  actions = Add(x, state_in)  score = MatMul(actions, u)"
    ports = "float[N,4] obs, float[N,3] state_in) => (float[N,1] score, float[N,3] actions"
    model = graph(body, {"w": (4, 3), "u": (3, 1)}, ports=ports)
    walker = Network(model, state={"state_in": "actions"}, initial_state={"state_in": [1, 2, 3]})
    layer = np.zeros((4, 1)), np.ones(1)
    monitor = Network(build_mlp_model([layer], activation="relu", output="score"))
    options = {"stateful": True, "dynamic_batch": dynamic_batch}
    guard = build_guard_model(walker, walker, monitor, SwitchingRule(), np.zeros(3), **options)
    names = [item.name for item in guard.graph.output]
    assert names == ["actions", "score", "guard_state_out", "guard_score", "guard_red"]
    guard = Network(guard, state={"state_in": "actions"}, initial_state={"state_in": [1, 2, 3]})
    expected = np.cumsum(OBS @ np.asarray(walker.weights["w"]), axis=0) + np.array([1, 2, 3])
    for network in (walker, guard):
        np.testing.assert_allclose(network.run_sequence_in_runtime(OBS), expected, atol=1e-5)


def test_only_state_that_holds_actions_is_shared():
    lstm, target = Network(GRAPHS["LSTM"][0]), make_target_policy().network
    assert not find_shared_state(lstm, lstm).any()
    assert find_shared_state(target, target).tolist() == [True] * 12 + [False] * 3
    with pytest.raises(RecauditError, match=r"last action in its own state \(last_in\)"):
        find_shared_state(target, lstm)


def test_the_target_before_the_first_step_is_the_default_pose():
    robot = make_target_policy().robot
    assert robot.default_pose.any()
    np.testing.assert_allclose(
        get_previous_action(robot, np.zeros(12), 0), robot.default_pose, 1e-6
    )
    assert not get_previous_action(robot, np.zeros(12), 1).any()


def test_a_monitor_reads_the_tilt_and_not_the_heading():
    terms = [{"kind": "orientation", "select": [1, 2, 3, 0]}, {"kind": "euler"}]
    model = build_mlp_model([(np.ones((7, 12)), np.zeros(12))], activation="relu")
    observer = make_policy(model, observation={"terms": terms}).observer
    quat, rotation = np.float64([0.7, 0.1, -0.5, 0.5]), np.zeros(9)
    mujoco.mju_quat2Mat(rotation, quat)
    obs = np.float32([[*quat[[1, 2, 3, 0]], 0.1, 0.2, 0.3] * 2])
    mlp = build_mlp_model([(np.eye(14), np.zeros(14))], activation="relu", output="score")
    monitor = prepend_filter(mlp, build_heading_filter(observer, 2))
    [features] = create_session(monitor).run(["score"], {"obs": obs})
    expected = [rotation[7], rotation[8], 0, rotation[6], 0.1, 0.2, 0] * 2
    np.testing.assert_allclose(features[0], expected, atol=1e-6)
