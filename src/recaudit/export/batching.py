"""Declare an exported graph's batch size: 1, or a free axis."""

import numpy as np
import onnx
from onnx import helper

from recaudit.errors import RecauditError
from recaudit.networks.network import Network, create_session
from recaudit.networks.ports import Port, read_port

BATCH_AXIS = "batch"
_TEST_ROW_COUNT = 3


def get_state_batch_axis(port: Port) -> int:
    """Return the batch axis of a recurrent input: 1 in PyTorch's (layers, batch, width), else 0."""
    return int(len(port.shape) == 3 and port.shape[1] == 1)


def declare_batch_size(network: Network, *, dynamic_batch: bool) -> onnx.ModelProto:
    """Return a copy of the network's model with the action as its first output.

    Every axis of every port has a fixed length, except the batch axis with `dynamic_batch`.
    unitree_rl_lab's runner sizes its buffers from the declared shapes, and reads the first output.

    Raises:
        RecauditError: With `dynamic_batch`, if a batch does not give the results of its rows.
    """
    model = network.with_weights({})
    graph = model.graph
    graph.output.sort(key=lambda item: item.name != network.output.name)
    batch_axes = dict.fromkeys(network.obs_indices, 0) | {
        port.name: get_state_batch_axis(port) for port, _ in network.memory_ports
    }
    inputs = {read_port(item): item for item in graph.input if item.name in batch_axes}
    rng = np.random.default_rng(0)
    rows = [
        {port.name: rng.normal(0, 0.1, port.shape).astype(port.dtype) for port in inputs}
        for _ in range(_TEST_ROW_COUNT)
    ]
    session = create_session(model)
    row_outputs = [session.run(None, row) for row in rows]
    del graph.value_info[:]  # inferred shapes hold the previous batch size
    for port, item in inputs.items():
        _declare_shape(item, port.shape, batch_axes[port.name] if dynamic_batch else None)
    output_axes: list[int | None] = [None] * len(graph.output)
    if dynamic_batch:
        for item in graph.output:
            item.type.tensor_type.ClearField("shape")
        output_axes = _find_output_batch_axes(model, batch_axes, rows, row_outputs)
    for item, value, axis in zip(graph.output, row_outputs[0], output_axes, strict=True):
        _declare_shape(item, value.shape, axis)
    return model


def _find_output_batch_axes(
    model: onnx.ModelProto,
    batch_axes: dict[str, int],
    rows: list[dict[str, np.ndarray]],
    row_outputs: list[list[np.ndarray]],
) -> list[int | None]:
    """Run `rows` as one batch, and return the axis along which each output holds `row_outputs`."""
    message = (
        f"The network does not compute a batch of {len(rows)} rows as it does each row alone. Omit "
        "--dynamic-batch, or export the network from its framework with a free batch axis."
    )
    feeds = {
        name: np.concatenate([row[name] for row in rows], axis) for name, axis in batch_axes.items()
    }
    try:
        outputs = create_session(model).run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise RecauditError(f"{message} ONNX Runtime reports: {error}") from error
    axes = []
    for output, parts in zip(outputs, zip(*row_outputs, strict=True), strict=True):
        candidates: dict[int | None, np.ndarray] = {
            axis: np.concatenate(parts, axis) for axis in range(parts[0].ndim)
        }
        if all(np.array_equal(part, parts[0]) for part in parts):  # a constant needs no batch axis
            candidates[None] = parts[0]
        matches = [
            axis
            for axis, expected in candidates.items()
            if expected.shape == output.shape and np.allclose(output, expected, 1e-3, 1e-4)
        ]
        if not matches:
            raise RecauditError(message)
        axes.append(matches[0])
    return axes


def _declare_shape(
    item: onnx.ValueInfoProto, shape: tuple[int, ...], free_axis: int | None
) -> None:
    lengths = [BATCH_AXIS if axis == free_axis else length for axis, length in enumerate(shape)]
    item.type.CopyFrom(helper.make_tensor_type_proto(item.type.tensor_type.elem_type, lengths))
