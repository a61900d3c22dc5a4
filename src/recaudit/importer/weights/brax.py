"""Read a Brax PPO checkpoint: an Orbax directory of arrays and a network config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from recaudit.errors import RecauditError, check_choice
from recaudit.importer.config import read_config
from recaudit.importer.draft import Draft
from recaudit.networks.write import build_mlp_model, get_dense_layers

_MARKER = "_METADATA"
_CONFIGS = ("ppo_network_config.json", "config.json")


def read_brax(path: Path, draft: Draft) -> onnx.ModelProto:
    """Return the deterministic policy of the checkpoint `path`, or of the last step in it."""
    if not (path / _MARKER).is_file():
        steps = [step.parent for step in path.glob(f"*/{_MARKER}") if step.parent.name.isdecimal()]
        if not steps:
            raise RecauditError(
                f"{path} is a directory, but not a Brax checkpoint. Give the checkpoint of a step, or "
                "name the network, the MJCF and the config one by one."
            )
        path = max(steps, key=lambda step: int(step.name))
        draft.assume("the last of the checkpoints", {"network.file": path.name})
    options = _read_options(path, draft)
    try:
        normalizer, policy, *_ = _restore_checkpoint(path)
        normalized = options.pop("normalized", True)
        return build_brax_model(policy, normalizer if normalized else None, **options)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RecauditError(
            f"{path} does not hold the normalizer and MLP policy of Brax's PPO ({error!r:.200}). "
            "Copy it again, or export the policy to ONNX."
        ) from error


def build_brax_model(
    policy: Mapping[str, Any],
    normalizer: Mapping[str, Any] | None,
    *,
    activation: str = "swish",
    obs_key: str = "state",
) -> onnx.ModelProto:
    """Return the mode of a Brax PPO policy as an ONNX model.

    Args:
        policy: The policy network's parameters.
        normalizer: The running `mean` and `std` of observations, if training normalized them.
        activation: The hidden layers' activation.
        obs_key: The policy's part of an observation that is a dictionary.
    """
    params, final = policy["params"], None
    hidden = params.get("MLP_0", params)
    if others := [name for name in hidden if not name.startswith("hidden_")]:
        raise RecauditError(
            f"The Brax policy has layers that a plain MLP lacks ({', '.join(others)}). Export it "
            "to ONNX."
        )
    layers = get_dense_layers(hidden)
    if "MLP_0" in params:  # a normal distribution, with a head of its own for the mean
        layers.append((params["Dense_0"]["kernel"], params["Dense_0"]["bias"]))
    else:  # a tanh-normal one: the first half of the outputs is the mean
        kernel, bias = layers[-1]
        layers[-1], final = (kernel[:, : len(bias) // 2], bias[: len(bias) // 2]), "tanh"
    moments = None
    if normalizer is not None:
        mean, deviation = normalizer["mean"], normalizer["std"]
        if isinstance(mean, Mapping):
            check_choice("observation key", obs_key, mean)
            mean, deviation = mean[obs_key], deviation[obs_key]
        moments = (mean, deviation)
    activation = "swish" if activation == "silu" else activation
    return build_mlp_model(layers, activation=activation, normalizer=moments, final=final)


def _read_options(path: Path, draft: Draft) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for config in [read_config(path / name) for name in _CONFIGS if (path / name).is_file()][:1]:
        factory = config["network_factory_kwargs"]
        if factory["mean_clip_scale"]:
            raise factory["mean_clip_scale"].make_error("null. Export this policy to ONNX")
        draft.record(config.file, {"weights.activation": factory["activation"].value})
        options["normalized"] = config["normalize_observations"].to_bool(default=True)
        options["obs_key"] = factory["policy_obs_key"].value or "state"
    if not options:
        draft.warn(
            f"The checkpoint has no {_CONFIGS[0]}, so it is assumed to normalize its observations "
            "and to read the one called `state`."
        )
    draft.assume("Brax's default", {"weights.activation": "swish"})
    return options | {"activation": draft.get("weights.activation")}


def _restore_checkpoint(path: Path) -> Any:
    """Restore as NumPy arrays, since the devices that saved them may be unavailable."""
    import jax
    from orbax import checkpoint

    try:
        reader = checkpoint.PyTreeCheckpointer()
        shapes = reader.metadata(path.absolute()).item_metadata
        as_arrays = jax.tree.map(lambda _: checkpoint.RestoreArgs(restore_type=np.ndarray), shapes)
        arguments = checkpoint.args.PyTreeRestore(restore_args=as_arrays)
        return reader.restore(path.absolute(), arguments)
    except Exception as error:  # Orbax and TensorStore share no narrower base class
        raise RecauditError(
            f"{path} is not a complete Orbax checkpoint ({error!s:.200}). Copy it again."
        ) from error
