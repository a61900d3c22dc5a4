"""The JAX interpreter of ONNX, against ONNX Runtime."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from test_description import make_humanoid_table, write_policy_directory

from recaudit import Compute, RecauditError, load_policy
from recaudit.networks.network import Network, read_onnx
from recaudit.networks.write import build_mlp_model
from recaudit.rollout.runner import HostRunner

OBS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
DENSE = {"w": (4, 3), "b": (3,)}


def graph(body, weights, opset=17, state="", ports="float[1,4] obs) => (float[1,3] actions"):
    """Parse a model from ONNX's text form, and add random weights of the given shapes."""
    inputs, outputs = ports.split(") => (")
    for name in state:
        inputs, outputs = f"{inputs}, float[1,1,3] {name}_in", f"float[1,1,3] {name}_out, {outputs}"
    header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    rng = np.random.default_rng(1)
    for name, shape in weights.items():
        values = rng.normal(size=shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def run_in_onnxruntime(model, obs=OBS):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    state = {port.name: np.zeros(port.shape, np.float32) for port in session.get_inputs()[1:]}
    names, actions = ["actions", *(name.replace("_in", "_out") for name in state)], []
    for row in obs:
        action, *parts = session.run(names, {"obs": row[None], **state})
        state = dict(zip(state, parts, strict=True))
        actions.append(action.ravel())
    return np.array(actions)


def make_recurrent_model(layer, gates, state):
    """Return a model as PyTorch exports a recurrent actor, and its trainable names."""
    ins, outs = (", ".join(f"{name}_{end}" for name in state) for end in ("in", "out"))
    body = f"""zero = Constant<value = int64[1] {{0}}>()  one = Constant<value = int64[1] {{1}}>()
        x = Unsqueeze(obs, zero)  y, {outs} = {layer}(x, w, r, b, "", {ins})
        frames = Squeeze(y, one)  actions = Squeeze(frames, zero)"""
    weights = {"w": (1, 3 * gates, 4), "r": (1, 3 * gates, 3), "b": (1, 6 * gates)}
    return graph(body, weights, state=state), {"w", "r", "b"}


GRAPHS = {
    "torch: normalizer, Gemm, Elu and a clamp": (
        graph(
            """centred = Sub(obs, mean)  eps = Constant<value = float {0.01}>()
            square = Mul(std, std)  root = Sqrt(square)  spread = Add(root, eps)
            x = Div(centred, spread)  y = Gemm<alpha = 1.0, beta = 1.0, transB = 1>(x, w, b)
            z = Elu<alpha = 1.0>(y)  top = Constant<value = float {2}>()
            actions = Clip(z, "", top)""",
            {"mean": (1, 4), "std": (1, 4), "w": (3, 4), "b": (3,)},
        ),
        {"w", "b"},
    ),
    "torch: unfolded weights and a computed view": (
        graph(
            """shape = Shape(obs)  first = Constant<value_int = 0>()  rows = Gather(shape, first)
            axes = Constant<value_ints = [0]>()  head = Unsqueeze(rows, axes)
            rest = Constant<value_ints = [-1]>()  sizes = Concat<axis = 0>(head, rest)
            x = Reshape(obs, sizes)  kernel = Transpose<perm = [1, 0]>(w)  bias = Identity(b)
            y = MatMul(x, kernel)  actions = Add(bias, y)""",
            {"w": (3, 4), "b": (3,)},
        ),
        {"w", "b"},
    ),
    "torch: expand, concatenated with the observation": (
        graph(
            """requested = Constant<value_ints = [1, -1]>()  rank = Shape(requested)
            ones = ConstantOfShape<value = int64[1] {1}>(rank)  minus = Neg(ones)
            keep = Equal(requested, minus)  sizes = Where(keep, ones, requested)  e = Expand(extra, sizes)
            x = Concat<axis = -1>(obs, e)  y = Gemm(x, w)  actions = Softsign(y)""",
            {"extra": (2,), "w": (6, 3)},
        ),
        {"w"},
    ),
    "torch: layer norm, batch norm and Mish": (
        graph(
            """x = LayerNormalization<axis = -1, epsilon = 0.001>(obs, gain, shift)
            y = Gemm(x, w, b)  variance = Abs(v)  z = BatchNormalization(y, s, t, m, variance)
            actions = Mish(z)""",
            DENSE | {"gain": (4,), "shift": (4,)} | dict.fromkeys("stmv", (3,)),
            opset=18,
        ),
        {"w", "b", "gain", "shift"},
    ),
    "tf2onnx: swish, then the tanh of half the outputs": (
        graph(
            """centred = Sub(obs, mean)  x = Mul(centred, inverse)  y = MatMul(x, w)  z = Add(y, b)
            gate = Sigmoid(z)  swish = Mul(z, gate)  loc, scale = Split<axis = -1>(swish)
            actions = Tanh(loc)""",
            {"mean": (4,), "inverse": (4,), "w": (4, 6), "b": (6,)},
            opset=11,
        ),
        {"w", "b"},
    ),
    "opset 9: attributes in place of inputs": (
        graph(
            """x = Clip<min = -1.0, max = 1.0>(obs)  mean = ReduceMean<axes = [-1]>(x)
            y = Sub(x, mean)  z = Slice<axes = [1], starts = [1], ends = [99]>(y)
            actions = LeakyRelu<alpha = 0.2>(z)""",
            {},
            opset=9,
        ),
        set(),
    ),
    "a value head that JAX cannot run, beside the actions": (
        graph(
            "actions = Gemm(obs, w, b)  v = MatMul(obs, critic)  value = Hardmax(v)",
            DENSE | {"critic": (4, 1)},
            ports="float[1,4] obs) => (float[1,1] value, float[1,3] actions",
        ),
        {"w", "b"},
    ),
    "LSTM": make_recurrent_model("LSTM<hidden_size = 3>", 4, "hc"),
    "LSTM with its defaults written out": make_recurrent_model(
        'LSTM<hidden_size = 3, input_forget = 0, activations = ["Sigmoid", "Tanh", "Tanh"]>',
        4,
        "hc",
    ),
    "GRU": make_recurrent_model("GRU<hidden_size = 3>", 3, "h"),
    "GRU, linear before reset": make_recurrent_model(
        "GRU<hidden_size = 3, linear_before_reset = 1>", 3, "h"
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_runs_in_jax_as_in_onnx_runtime(name):
    model, learned = GRAPHS[name]
    network = Network(model)
    assert (network.unsupported, set(network.weights)) == (None, learned)
    np.testing.assert_allclose(network.run_sequence(OBS), run_in_onnxruntime(model), atol=1e-5)


@pytest.mark.parametrize("activation", ["elu", "leaky_relu", "relu", "selu", "swish", "tanh"])
def test_a_written_mlp_equals_the_same_layers_in_jax(activation):
    rng = np.random.default_rng(2)
    (w1, b1), (w2, b2) = layers = [(rng.normal(size=(4, 4)), rng.normal(size=4)) for _ in range(2)]
    model = build_mlp_model(layers, activation=activation, normalizer=(b2, b1**2 + 1))
    expected = getattr(jax.nn, activation)((OBS - b2) / (b1**2 + 1) @ w1 + b1) @ w2 + b2
    np.testing.assert_allclose(run_in_onnxruntime(model), expected, atol=1e-5)
    np.testing.assert_allclose(Network(model).predict(OBS), expected, atol=1e-5)


def test_a_batch_fixed_at_one_runs_many_rows_with_changed_weights():
    network = Network(GRAPHS["torch: unfolded weights and a computed view"][0])
    changed = network.with_weights({name: 2 * value for name, value in network.weights.items()})
    np.testing.assert_allclose(2 * network.predict(OBS), run_in_onnxruntime(changed), atol=1e-5)


def test_an_unhandled_attribute_sends_a_recurrent_network_to_onnx_runtime():
    model, _ = make_recurrent_model("LSTM<hidden_size = 3, clip = 0.5>", 4, "hc")
    network = Network(model)
    assert network.unsupported == "LSTM"
    np.testing.assert_allclose(network.run_sequence(OBS), run_in_onnxruntime(model), atol=1e-6)
    np.testing.assert_allclose(
        network.run_sequence_in_runtime(OBS), run_in_onnxruntime(model), atol=1e-6
    )


def test_a_network_that_jax_cannot_run_still_drives_a_simulator(tmp_path):
    ports = "float[1,50] obs) => (float[1,12] actions"
    model = graph("y = MatMul(obs, w)  actions = Asinh(y)", {"w": (50, 12)}, ports=ports)
    onnx.save(model, write_policy_directory(tmp_path, make_humanoid_table(), 50) / "policy.onnx")
    policy = load_policy(tmp_path)
    runner = HostRunner.from_policy(policy, Compute(engine="mujoco", threads=1))
    before = runner.run(runner.reset_envs(OBS[:, :3]).with_end_step(2))
    after = runner.run(before.with_end_step(3))
    assert policy.network.unsupported == "Asinh"
    np.testing.assert_allclose(
        after.actions[:, 0], run_in_onnxruntime(model, before.obs), atol=1e-6
    )


@pytest.mark.parametrize(
    ("body", "inputs", "message"),
    [
        ("actions = Gemm(obs, w, b)", "float[1,5] obs", "does not run"),
        ("y = Gemm(obs, w, b)", "float[1,4] obs", "never computes 'actions'"),
    ],
)
def test_a_graph_that_is_no_policy_is_rejected(body, inputs, message):
    with pytest.raises(RecauditError, match=message):
        Network(graph(body, DENSE, ports=f"{inputs}) => (float[1,3] actions"))


def test_a_file_truncated_at_any_byte_is_rejected(tmp_path):
    data = graph("actions = Gemm(obs, w, b)", DENSE).SerializeToString()
    for length in range(len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(RecauditError, match="truncated"):
            read_onnx(tmp_path / "cut.onnx")


def test_external_weights_are_loaded(tmp_path):
    path, model = tmp_path / "policy.onnx", graph("actions = Gemm(obs, w, b)", DENSE)
    expected = run_in_onnxruntime(model)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    loaded = read_onnx(path)
    (tmp_path / "weights").unlink()
    np.testing.assert_allclose(run_in_onnxruntime(loaded), expected)
    with pytest.raises(RecauditError, match="weights"):
        read_onnx(path)
