"""Read the floating-point tensors of a `.safetensors` file."""

import json
from pathlib import Path

import numpy as np

from recaudit.errors import RecauditError
from recaudit.store.files import read_bytes

_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_LENGTH_BYTES = 8
"""The file starts with the length of its JSON header, which the tensor data follows."""


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors in `path` by name."""
    content = read_bytes(path)
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    try:
        header, data = json.loads(content[_LENGTH_BYTES:start]), content[start:]
        return {
            name: np.frombuffer(data[slice(*item["data_offsets"])], _DTYPES[item["dtype"]]).reshape(
                item["shape"]
            )
            for name, item in header.items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise RecauditError(
            f"{path} is not a safetensors file of {', '.join(_DTYPES)} tensors ({error!r:.100}). "
            "Copy it again; a Git LFS pointer needs `git lfs pull`."
        ) from error
