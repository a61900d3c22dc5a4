"""Random outputs are rejected, and a further input is recurrent state only if that is provable."""

import textwrap

import numpy as np
import onnx
import pytest
from test_networks import DENSE, OBS, graph, run_in_onnxruntime

from recaudit import RecauditError
from recaudit.networks.network import Network

TRUE, FALSE = (f"mode = Constant<value = bool {{{value}}}>()" for value in (1, 0))
RANDOM_BODIES = {
    "RandomNormal": "noise = RandomNormal<shape = [1, 3]>()",
    "RandomNormalLike": "noise = RandomNormalLike(mu)",
    "RandomUniform": "noise = RandomUniform<shape = [1, 3]>()",
    "RandomUniformLike": "noise = RandomUniformLike<seed = 1.0>(mu)",
    "Bernoulli": "p = Sigmoid(mu)  noise = Bernoulli(p)",
    "Multinomial": "noise = Multinomial<sample_size = 3>(mu)",
    "Dropout": f'{TRUE}  noise = Dropout(mu, "", mode)',
}


def wrap_in_branch(body):
    return f"""condition = Constant<value = bool {{1}}>()  extra = If(condition) <
        then_branch = a () => (float[1,3] noise) {{ {body} }},
        else_branch = b () => (float[1,3] same) {{ same = Identity(mu) }}>"""


@pytest.mark.parametrize("operator", RANDOM_BODIES)
@pytest.mark.parametrize("location", ["graph", "subgraph", "captured", "function"])
def test_a_random_action_is_rejected_by_node(operator, location):
    sampling = RANDOM_BODIES[operator]
    body = {
        "graph": f"{sampling}  extra = Identity(noise)",
        "subgraph": wrap_in_branch(sampling),
        "captured": sampling.replace("noise", "outer") + wrap_in_branch("noise = Identity(outer)"),
        "function": "extra = local.Sample(mu)",
    }[location]
    model = graph(f"mu = Gemm(obs, w, b)  {body}  actions = Add(mu, extra)", DENSE)
    if location == "function":
        header = '<domain: "local", opset_import: ["" : 17]>'
        function = onnx.parser.parse_function(f"{header} Sample (mu) => (noise) {{ {sampling} }}")
        model.functions.append(function)
        model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    with pytest.raises(RecauditError, match=f"'actions' is random: it depends on {operator} node"):
        Network(model)


def test_the_code_in_the_error_gives_the_mean_action(tmp_path, monkeypatch):
    body = """mu = Gemm(obs, w, b)  noise = RandomNormalLike(mu)  std = Exp(b)
        scaled = Mul(noise, std)  sample = Add(scaled, mu)  actions = Tanh(sample)"""
    monkeypatch.chdir(tmp_path)
    onnx.save(model := graph(body, DENSE), "policy.onnx")
    with pytest.raises(RecauditError) as error_info:
        Network(model)
    exec(textwrap.dedent(str(error_info.value).split("\n", 1)[1]))
    expected = run_in_onnxruntime(graph("mu = Gemm(obs, w, b)  actions = Tanh(mu)", DENSE))
    np.testing.assert_allclose(Network(onnx.load("mean.onnx")).predict(OBS), expected, atol=1e-5)


def test_inactive_dropout_and_an_unused_sample_are_accepted():
    body = f"""y = Gemm(obs, w, b)  {FALSE}  mu = Dropout(y, "", mode)
        noise = RandomNormalLike(mu)  actions = Add(mu, noise)"""
    ports = "float[1,4] obs) => (float[1,3] actions, float[1,3] mu"
    network = Network(graph(body, DENSE, ports=ports), output_name="mu")
    assert network.unsupported is None
    expected = run_in_onnxruntime(graph("actions = Gemm(obs, w, b)", DENSE))
    np.testing.assert_allclose(network.predict(OBS), expected, atol=1e-5)


def build_network(body, inputs, outputs):
    """Return a network whose further ports have width 3, and in which `x` is a layer of `obs`."""
    inputs, outputs = ("".join(f", float[1,3] {n}" for n in s.split()) for s in (inputs, outputs))
    weights = DENSE | {"u": (3, 3), "lw": (1, 12, 3), "lr": (1, 12, 3)}
    ports = f"float[1,4] obs{inputs}) => (float[1,3] actions{outputs}"
    return Network(graph(f"x = Gemm(obs, w, b)  {body}", weights, ports=ports))


@pytest.mark.parametrize(
    ("body", "name", "output"),
    [
        ("actions = Add(x, history)  log_std = Exp(x)", "history", "log_std"),
        ("actions = Add(x, command)  value = MatMul(actions, u)", "command", "value"),
        ("y = Gemm(scan, u, x)  latent = Tanh(y)  actions = MatMul(latent, u)", "scan", "latent"),
        ("y = Add(x, scan)  g = Sigmoid(y)  z = Mul(y, g)  actions = MatMul(z, u)", "scan", "z"),
        ("actions = Add(x, goal_in)  goal_out = Identity(goal_in)", "goal_in", "goal_out"),
        ("actions = Add(x, speed)  next_speed = Exp(x)", "speed", "next_speed"),
    ],
)
def test_an_input_that_only_matches_an_output_in_shape_is_not_state(body, name, output):
    assert [port.name for port in build_network(body, name, output).inputs] == ["obs", name]


@pytest.mark.parametrize(
    ("name", "output"),
    [("h_in", "h_out"), ("hidden", "next_hidden"), ("h0", "hn"), ("inState", "outState")],
)
def test_names_declare_the_state_of_any_cell(name, output):
    body = f"y = Gemm({name}, u, x)  {output} = Tanh(y)  actions = MatMul({output}, u)"
    assert build_network(body, name, output).memory_size == 3


CELLS = {
    "LSTM node": """axes = Constant<value_ints = [0]>()  frames = Unsqueeze(x, axes)
        h = Unsqueeze(first, axes)  c = Unsqueeze(second, axes)
        y, hy, cy = LSTM<hidden_size = 3>(frames, lw, lr, "", "", h, c)
        p = Squeeze(hy, axes)  q = Squeeze(cy, axes)""",
    "LSTM cell": """y = Gemm(first, u, x)  gate = Sigmoid(y)  candidate = Tanh(y)
        kept = Mul(gate, second)  added = Mul(gate, candidate)  q = Add(kept, added)
        squashed = Tanh(q)  p = Mul(gate, squashed)""",
    "two GRU cells": """y = Gemm(first, u, x)  z = Sigmoid(y)  n = Tanh(y)  d = Sub(first, n)
        e = Mul(d, z)  p = Add(e, n)  y2 = Gemm(p, u, b)  r2 = Gemm(second, u, y2)  z2 = Sigmoid(r2)
        n2 = Tanh(r2)  d2 = Sub(second, n2)  e2 = Mul(d2, z2)  q = Add(e2, n2)""",
}


@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_pairs_unnamed_ports_in_any_order(cell):
    body = f"{CELLS[cell]}  actions = Add(p, q)  value = MatMul(p, u)"
    pairs = build_network(body, "first second", "value q p").memory_ports
    assert [(port.name, output.name) for port, output in pairs] == [("first", "p"), ("second", "q")]
    body = body.replace("Add(p, q)", "Sum(p, q, command)")
    network = build_network(body, "first second command", "value q p")
    assert [port.name for port in network.inputs] == ["obs", "command"]
