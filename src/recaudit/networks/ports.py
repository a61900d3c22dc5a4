"""The inputs and outputs of an ONNX graph."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from recaudit.errors import check_choice


class Port(NamedTuple):
    """An input or output of the graph, with its batch axis taken as 1."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype(np.float32)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_port(item: onnx.ValueInfoProto) -> Port:
    """Return the declared name, shape and type of `item`. Free axes have length 1."""
    tensor = item.type.tensor_type
    shape = tuple(max(axis.dim_value, 1) for axis in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return Port(item.name, shape, dtype)


def pop_port(ports: list[Port], requested: str | None, default: str, description: str) -> Port:
    """Remove and return the port named `requested`, else the one named `default`, else the first."""
    names = [port.name for port in ports]
    name = requested or (default if default in names or not names else names[0])
    check_choice(description, name, names)
    return ports.pop(names.index(name))
