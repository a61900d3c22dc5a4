"""An rsl_rl checkpoint, loaded as tensors only."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from recaudit.errors import RecauditError
from recaudit.importer.draft import Draft
from recaudit.importer.weights.advice import make_module_error
from recaudit.networks.write import build_mlp_model

_EPSILON = 1e-2
"""rsl_rl adds it to the standard deviation. Checkpoints do not store it."""

_LAYER = re.compile(r"(?:actor|mlp)\.(\d+)\.(weight|bias)")
_NORMALIZER = re.compile(r"(?:actor_)?obs_normalizer\.(\w+)")
_UNUSED = re.compile(r"(critic|memory_c|distribution\.).*|(log_?)?std")
"""The value network and the exploration noise."""


def read_rsl_rl(path: Path, draft: Draft) -> onnx.ModelProto:
    """Return the deterministic actor of the checkpoint `path`, with its normalizer."""
    try:
        import torch
    except ImportError as error:
        raise RecauditError(
            f"{path} is a PyTorch checkpoint, and reading it needs PyTorch: "
            "pip install torch. Or give the ONNX file that rsl_rl's play script exports."
        ) from error
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "holds objects besides tensors, and loading those runs code"
        raise make_module_error(path, problem) from error
    except (RuntimeError, EOFError) as error:
        raise RecauditError(f"{path} is a damaged PyTorch checkpoint. Copy it again.") from error
    draft.assume("rsl_rl's default; checkpoints do not hold it", {"weights.activation": "elu"})
    return build_actor_model(checkpoint, draft.get("weights.activation"), path)


def build_actor_model(checkpoint: Any, activation: str, path: Path) -> onnx.ModelProto:
    """Return the actor in `checkpoint`, a `torch.load` result of any rsl_rl version."""
    state = checkpoint if isinstance(checkpoint, Mapping) else {}
    moments = dict(state.get("obs_norm_state_dict") or {})
    state_keys = ("actor_state_dict", "model_state_dict", "model")
    state = next((state[k] for k in state_keys if isinstance(state.get(k), Mapping)), state)
    layers: dict[int, dict[str, np.ndarray]] = {}
    others = []
    for name, tensor in state.items():
        if layer := _LAYER.fullmatch(str(name)):
            layers.setdefault(int(layer[1]), {})[layer[2]] = np.asarray(tensor)
        elif moment := _NORMALIZER.fullmatch(str(name)):
            moments[moment[1]] = tensor
        elif not _UNUSED.fullmatch(str(name)):
            others.append(str(name))
    dense = all(len(part) == 2 and part["weight"].ndim == 2 for part in layers.values())
    # Linear layers alternate with activations. Any other module would shift their numbers.
    if others or not layers or not dense or sorted(layers) != list(range(0, 2 * len(layers), 2)):
        found = f" (it has {', '.join(others[:3])})" if others else ""
        raise make_module_error(path, f"does not hold a plain MLP actor of rsl_rl{found}")
    normalizer = None
    if moments:
        if not {"_mean", "_std"} <= moments.keys():
            raise make_module_error(path, "has a normalizer that is not rsl_rl's")
        mean, deviation = (np.asarray(moments[key]).ravel() for key in ("_mean", "_std"))
        normalizer = (mean, deviation + _EPSILON)
    return build_mlp_model(
        [(layers[index]["weight"].T, layers[index]["bias"]) for index in sorted(layers)],
        activation={"lrelu": "leaky_relu", "silu": "swish"}.get(activation, activation),
        normalizer=normalizer,
    )
