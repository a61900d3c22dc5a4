"""Pack named arrays into bytes, so that a controller's state fits in one row of a batch.

The bytes keep every dtype and shape exactly, and decoding them runs no code.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from recaudit.errors import RecauditError

_LENGTH_BYTES = 4


def encode_arrays(items: Iterable[tuple[str, Any]]) -> bytes:
    """Return a JSON header of names, dtypes and shapes, followed by the arrays' data."""
    header, arrays = [], []
    for name, value in items:
        try:
            array = np.asarray(value)
        except ValueError:  # a ragged list
            array = np.array(None)
        if array.dtype.kind not in "biufU" or not isinstance(name, str):
            raise RecauditError(
                f"get_state returned {type(value).__name__} under the key {name!r}; expected a "
                "string key and a NumPy array of numbers or strings."
            )
        header.append((name, array.dtype.str, array.shape))
        arrays.append(array.tobytes())
    text = json.dumps(header, separators=(",", ":")).encode()
    return b"".join([len(text).to_bytes(_LENGTH_BYTES), text, *arrays])


def decode_arrays(memory: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Invert `encode_arrays`. Trailing padding is ignored, and each array is a writable copy."""
    data = memory.tobytes()
    offset = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
    items = []
    for name, dtype, shape in json.loads(data[_LENGTH_BYTES:offset]):
        array = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()
        items.append((name, array))
        offset += array.nbytes
    return items
