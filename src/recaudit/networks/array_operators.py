"""ONNX's convolution, pooling, padding and scatter operators in JAX, in the form of `operators`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recaudit.arrays import Array

_AUTO_PADDING = {b"VALID": "VALID", b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER"}


def _pair_pads(pads: Any, rank: int) -> list[tuple[int, int]]:
    """Convert ONNX's (all begins, then all ends) to a (begin, end) pair per axis."""
    return [(0, 0)] * rank if pads is None else [*map(tuple, np.reshape(pads, (2, -1)).T.tolist())]


def _run_conv(
    x: Array,
    kernel: Array,
    bias: Array = None,
    *,
    auto_pad: bytes = b"NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    rank = x.ndim - 2
    padding = _pair_pads(pads, rank) if auto_pad == b"NOTSET" else _AUTO_PADDING[auto_pad]
    result = jax.lax.conv_general_dilated(
        x, kernel, strides or [1] * rank, padding, None, dilations, feature_group_count=group
    )
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _reduce_windows(
    x: Array,
    initial: float,
    reduce: Callable[..., Array],
    *,
    kernel_shape: Sequence[int],
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Array:
    if auto_pad != b"NOTSET" or ceil_mode or set(dilations) - {1}:
        raise NotImplementedError
    rank = len(kernel_shape)
    window, steps = (1, 1, *kernel_shape), (1, 1, *(strides or [1] * rank))
    padding = [(0, 0), (0, 0), *_pair_pads(pads, rank)]
    return jax.lax.reduce_window(x, initial, reduce, window, steps, padding)


def _run_average_pool(x: Array, *, count_include_pad: int = 0, **window: Any) -> Array:
    total, count = (_reduce_windows(v, 0.0, jax.lax.add, **window) for v in (x, jnp.ones_like(x)))
    return total / (int(np.prod(window["kernel_shape"])) if count_include_pad else count)


def _run_pad(
    x: Array, pads: Any, value: Array = None, axes: Any = None, *, mode: bytes = b"constant"
) -> Array:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = _pair_pads(pads, x.ndim)
    options = {} if value is None or mode != b"constant" else {"constant_values": value}
    return jnp.pad(x, widths, mode.decode(), **options)


def _run_scatter_nd(x: Array, index: Array, updates: Array, *, reduction: bytes = b"none") -> Array:
    elements = jnp.asarray(x).at[tuple(index[..., axis] for axis in range(index.shape[-1]))]
    return getattr(elements, {b"none": "set", b"add": "add"}[reduction])(updates)


ARRAY_OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _run_average_pool,
    "Conv": _run_conv,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "MaxPool": lambda x, **window: _reduce_windows(x, -np.inf, jax.lax.max, **window),
    "Pad": _run_pad,
    "ScatterND": _run_scatter_nd,
}
