"""ONNX operators in JAX, after the ONNX operator specification.

Each takes the node's inputs by position and its attributes by keyword, so an attribute that is
not handled here raises `TypeError` and is never ignored. Shapes and axes stay NumPy values.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from recaudit.arrays import Array
from recaudit.networks.array_operators import ARRAY_OPERATORS

_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64}


class UnsupportedOperatorError(Exception):
    """A node that cannot run in JAX."""


def run_node(node: onnx.NodeProto, values: Mapping[str, Any]) -> dict[str, Array]:
    """Return the outputs of `node` by name, given the `values` computed so far."""
    if node.domain not in ("", "ai.onnx") or node.op_type not in OPERATORS:
        raise UnsupportedOperatorError(node.op_type)
    options = {item.name: _read_attribute(item) for item in node.attribute}
    if node.op_type == "Split":
        options.setdefault("num_outputs", len(node.output))
    try:
        inputs = [values[name] if name else None for name in node.input]
        result = OPERATORS[node.op_type](*inputs, **options)
        results = result if isinstance(result, list) else [result]
        return {name: results[index] for index, name in enumerate(node.output) if name}
    except (TypeError, ValueError, LookupError, ArithmeticError, NotImplementedError) as error:
        raise UnsupportedOperatorError(node.op_type) from error


def _read_attribute(item: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(item)
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _get_module(*values: Any) -> Any:
    """Return NumPy for constants, so that computed shapes stay static under tracing."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def _wrap_numpy(name: str) -> Callable[..., Array]:
    return lambda *values: getattr(_get_module(*values), name)(*values)


def _to_ints(values: Any) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(values)))


def _run_gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = alpha * jnp.matmul(a.T if transA else a, b.T if transB else b)
    return product if c is None else product + beta * c


def _run_div(a: Array, b: Array) -> Array:
    quotient = _get_module(a, b).divide(a, b)
    return quotient.astype(a.dtype) if np.issubdtype(a.dtype, np.integer) else quotient


def _run_reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = _to_ints(shape)
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes)])


def _run_split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else _to_ints(split)
    return jnp.split(x, np.cumsum(sizes)[:-1].tolist(), axis=axis)


def _run_slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(_to_ints(starts), _to_ints(ends), strict=True)):
        axis = i if axes is None else _to_ints(axes)[i]
        index[axis] = slice(start, end, 1 if steps is None else _to_ints(steps)[i])
    return x[tuple(index)]


def _run_layer_norm(
    x: Array, scale: Array, bias: Array = 0.0, *, axis: int = -1, epsilon: float = 1e-5
) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(axes, keepdims=True) + epsilon) * scale + bias


def _run_batch_norm(
    x: Array, *parts: Array, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Array:
    if training_mode:
        raise NotImplementedError
    scale, bias, mean, variance = (part.reshape(-1, *[1] * (x.ndim - 2)) for part in parts)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon) * scale + bias


def _make_reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def run_reduction(
        x: Array, axes: Any = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        axes = () if axes is None else _to_ints(axes)
        return reduce(x, axes if axes or noop_with_empty_axes else None, keepdims=bool(keepdims))

    return run_reduction


def _run_constant(**attribute: Any) -> np.ndarray:
    ((key, value),) = attribute.items()
    return value if key == "value" else np.array(value, _CONSTANT_TYPES[key.removesuffix("s")])


def _run_cast(x: Array, *, to: int, saturate: int = 1) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    return x.astype(dtype if _get_module(x) is np else jax.dtypes.canonicalize_dtype(dtype))


def _run_softmax(x: Array, *, axis: int | None = None) -> Array:
    # Opset 13 changed the default axis and the meaning of every axis but the last.
    if (1 if axis is None else axis) % x.ndim != x.ndim - 1:
        raise NotImplementedError
    return jax.nn.softmax(x)


def _make_recurrent(
    gates: int, defaults: list[bytes], cell: Callable[..., tuple[Array, ...]]
) -> Callable[..., list[Array]]:
    """Return a forward recurrent operator that iterates `cell`, for the activations `defaults`."""

    def run_layer(
        x: Array,
        w: Array,
        r: Array,
        b: Array = None,
        lengths: Array = None,
        *state: Array,
        hidden_size: int,
        direction: bytes = b"forward",
        layout: int = 0,
        activations: list[bytes] = defaults,
        input_forget: int = 0,
        **options: int,
    ) -> list[Array]:
        is_padded = lengths is not None and set(_to_ints(lengths)) != {len(x)}
        if (
            (direction, activations) != (b"forward", defaults)
            or layout
            or input_forget
            or is_padded
        ):
            raise NotImplementedError
        bias = jnp.zeros((2, gates * hidden_size)) if b is None else b.reshape(2, -1)
        zeros = jnp.zeros((x.shape[1], hidden_size))
        carry: Sequence[Array] = [zeros if part is None else part[0] for part in state] or [zeros]
        outputs = []
        for frame in x:
            carry = cell(frame @ w[0].T + bias[0], r[0], bias[1], *carry, **options)
            outputs.append(carry[0][None])
        return [jnp.stack(outputs), *(part[None] for part in carry)]

    return run_layer


def _step_lstm(x: Array, r: Array, bias: Array, h: Array, c: Array = 0.0) -> tuple[Array, ...]:
    input_gate, output_gate, forget_gate, candidate = jnp.split(x + h @ r.T + bias, 4, axis=-1)
    c = jax.nn.sigmoid(forget_gate) * c + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(c), c


def _step_gru(
    x: Array, r: Array, bias: Array, h: Array, *, linear_before_reset: int = 0
) -> tuple[Array, ...]:
    x_update, x_reset, x_new = jnp.split(x, 3, axis=-1)
    h_update, h_reset, h_new = jnp.split(h @ r.T + bias, 3, axis=-1)
    update, reset = jax.nn.sigmoid(x_update + h_update), jax.nn.sigmoid(x_reset + h_reset)
    r_new, bias_new = r[-h.shape[-1] :], bias[-h.shape[-1] :]
    recurrent = reset * h_new if linear_before_reset else (reset * h) @ r_new.T + bias_new
    return ((1 - update) * jnp.tanh(x_new + recurrent) + update * h,)


OPERATORS: dict[str, Callable[..., Any]] = {
    **ARRAY_OPERATORS,
    "Abs": _wrap_numpy("abs"),
    "Acos": jnp.arccos,
    "Add": _wrap_numpy("add"),
    "And": _wrap_numpy("logical_and"),
    "Asin": jnp.arcsin,
    "Atan": jnp.arctan,
    "BatchNormalization": _run_batch_norm,
    "Cast": _run_cast,
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Concat": lambda *values, axis: _get_module(*values).concatenate(values, axis),
    "Constant": _run_constant,
    "ConstantOfShape": lambda shape, *, value=(0.0,): np.full(_to_ints(shape), value[0]),
    "Cos": jnp.cos,
    "Div": _run_div,
    "Dropout": lambda x, *_, ratio=0.5, seed=0: x,  # `check_deterministic` rejects training mode
    "Elu": lambda x, *, alpha=1.0: jax.nn.elu(x, alpha),
    "Equal": _wrap_numpy("equal"),
    "Erf": jax.scipy.special.erf,
    "Exp": jnp.exp,
    "Expand": lambda x, shape: x * np.ones(_to_ints(shape), x.dtype),
    "Flatten": lambda x, *, axis=1: x.reshape(int(np.prod(x.shape[:axis])), -1),
    "Floor": _wrap_numpy("floor"),
    "Gather": lambda x, index, *, axis=0: _get_module(x, index).take(x, index, axis),
    "Gelu": lambda x, *, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": _run_gemm,
    "Greater": _wrap_numpy("greater"),
    "GreaterOrEqual": _wrap_numpy("greater_equal"),
    "GRU": _make_recurrent(3, [b"Sigmoid", b"Tanh"], _step_gru),
    "Identity": lambda x: x,
    "IsNaN": _wrap_numpy("isnan"),
    "LayerNormalization": lambda *values, stash_type=1, **kw: _run_layer_norm(*values, **kw),
    "LeakyRelu": lambda x, *, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Less": _wrap_numpy("less"),
    "LessOrEqual": _wrap_numpy("less_equal"),
    "Log": jnp.log,
    "LSTM": _make_recurrent(4, [b"Sigmoid", b"Tanh", b"Tanh"], _step_lstm),
    "MatMul": jnp.matmul,
    "Max": lambda *values: functools.reduce(_wrap_numpy("maximum"), values),
    "Min": lambda *values: functools.reduce(_wrap_numpy("minimum"), values),
    "Mish": jax.nn.mish,
    "Mul": _wrap_numpy("multiply"),
    "Neg": _wrap_numpy("negative"),
    "Not": _wrap_numpy("logical_not"),
    "Or": _wrap_numpy("logical_or"),
    "Pow": _wrap_numpy("power"),
    "PRelu": lambda x, slope: jnp.where(x < 0, slope * x, x),
    "Reciprocal": jnp.reciprocal,
    "ReduceL2": lambda x, *args, **kw: jnp.sqrt(_make_reduction(jnp.sum)(x**2, *args, **kw)),
    "ReduceMax": _make_reduction(jnp.max),
    "ReduceMean": _make_reduction(jnp.mean),
    "ReduceMin": _make_reduction(jnp.min),
    "ReduceSum": _make_reduction(jnp.sum),
    "Relu": jax.nn.relu,
    "Reshape": _run_reshape,
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * jax.nn.elu(x, alpha),
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": jax.nn.sigmoid,
    "Sign": _wrap_numpy("sign"),
    "Sin": jnp.sin,
    "Slice": _run_slice,
    "Softmax": _run_softmax,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Split": _run_split,
    "Sqrt": _wrap_numpy("sqrt"),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else _to_ints(axes)),
    "Sub": _wrap_numpy("subtract"),
    "Sum": lambda *values: functools.reduce(_wrap_numpy("add"), values),
    "Tanh": jnp.tanh,
    "Tile": lambda x, repeats: _get_module(x).tile(x, _to_ints(repeats)),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: _get_module(x).expand_dims(x, _to_ints(axes)),
    "Where": _wrap_numpy("where"),
}
