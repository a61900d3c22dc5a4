"""Convert a TorchScript module to ONNX, with the attributes that it mutates as state ports.

Importing this module imports PyTorch, and loading a file runs the code in it.
"""

import copy
import io
import warnings
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._serialization import load as load_script  # no longer torch.jit.load in 2.16

from recaudit.errors import RecauditError
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.weights.advice import make_module_error

_VERIFICATION_STEPS = 64
_TOLERANCE = 1e-4
"""The maximum output error, relative to the largest output or to 1."""
_MAX_INPUT_SIZE = 4096
_FAILURES = (RuntimeError, IndexError, ValueError, torch.jit.Error)


def convert_torchscript(path: Path, draft: Draft) -> onnx.ModelProto:
    """Return `path` as an ONNX model that reproduces its outputs over a sequence of inputs."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        size = draft.get("weights.input_size") or _find_input_size(_load_module(path), path)
        inputs = np.random.default_rng(0).normal(size=(_VERIFICATION_STEPS, 1, size))
        observations = torch.tensor(inputs, dtype=torch.float32)
        try:
            expected, state = _run_sequence(_load_module(path), observations, path)
            model = _export_module(_load_module(path), observations[0], state)
        except _FAILURES as error:
            problem = f"with {size} inputs cannot be converted ({_get_cause(error)})"
            raise make_module_error(path, problem) from error
    ports = {f"{_get_port_name(name)}_in": value.numpy() for name, value in state.items()}
    _verify_model(model, observations.numpy(), ports, expected, path)
    initial = {name: value.ravel().tolist() for name, value in ports.items() if value.any()}
    draft.record(path.name, {"network.initial_state": initial or None}, Rank.EXPORTED)
    return model


def _load_module(path: Path) -> Any:
    try:
        module = load_script(path, map_location="cpu").eval()
    except _FAILURES as error:
        raise RecauditError(f"PyTorch cannot load {path}: {_get_cause(error)}") from error
    if not hasattr(module, "forward"):
        raise make_module_error(path, "has no forward method")
    schema = module.forward.schema
    arguments = [item.name for item in schema.arguments[1:] if not item.has_default_value()]
    if len(arguments) > 1 or str(schema.returns[0].type) != "Tensor":
        signature = f"({', '.join(arguments)}) -> {schema.returns[0].type}"
        raise make_module_error(path, f"has forward{signature}; expected (obs) -> Tensor")
    return module


def _get_cause(error: Exception) -> str:
    """Return the last line of `error`, which follows any TorchScript traceback."""
    return str(error).strip().rpartition("\n")[2][:200]


def _find_input_size(module: Any, path: Path) -> int:
    """Return the one observation size that `module` accepts. TorchScript does not store it."""

    def filter_accepted(sizes: Iterable[int]) -> list[int]:
        # A size of 1 would be broadcast against a normalizer.
        return [size for size in sorted(sizes) if size > 1 and _accepts_size(module, size)]

    dimensions = {size for tensor in module.state_dict().values() for size in tensor.shape}
    sizes = filter_accepted(dimensions) or filter_accepted(range(_MAX_INPUT_SIZE + 1))
    if len(sizes) != 1:
        found = f"the sizes {', '.join(map(str, sizes[:5]))}" if sizes else "no tested size"
        raise RecauditError(
            f"{path} accepts an input of shape [1, SIZE] with {found}. Give the size of its "
            "observation: --set weights.input_size=SIZE"
        )
    return sizes[0]


def _accepts_size(module: Any, size: int) -> bool:
    try:
        module(torch.zeros(1, size))
    except _FAILURES:
        return False
    return True


def _find_attribute_names(module: Any, operator: str) -> set[str]:
    graph = module.inlined_graph  # its nodes are valid only while it is referenced
    return {node.s("name") for node in graph.findAllNodes(f"prim::{operator}")}


def _get_attributes(module: Any) -> dict[str, Any]:
    """Return a copy of each data attribute that `forward` reads or assigns, by dotted name."""
    names = _find_attribute_names(module, "GetAttr") | _find_attribute_names(module, "SetAttr")
    return {
        f"{prefix}.{name}".removeprefix("."): copy.deepcopy(value)
        for prefix, owner in module.named_modules()
        for name in names
        if owner._c.hasattr(name)
        and isinstance(value := owner._c.getattr(name), torch.Tensor | float | int | list | tuple)
    }


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second, strict=True))
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def _run_sequence(
    module: Any, observations: torch.Tensor, path: Path
) -> tuple[np.ndarray, dict[str, torch.Tensor]]:
    """Return the outputs for `observations`, and the initial value of each mutated attribute."""
    initial, outputs = _get_attributes(module), []
    assigned = _find_attribute_names(module, "SetAttr")
    mutated = {name for name in initial if name.rpartition(".")[2] in assigned}
    for observation in observations:
        outputs.append(module(observation.clone()).clone())
        current = _get_attributes(module)
        mutated |= {name for name in initial if not _are_equal(initial[name], current.get(name))}
    state = {name: initial[name] for name in sorted(mutated)}
    if others := [n for n, v in state.items() if getattr(v, "dtype", None) != torch.float32]:
        problem = f"keeps state in {', '.join(others)}, and only float32 tensors can become ports"
        raise make_module_error(path, problem)
    return torch.stack(outputs).numpy(), state


def _get_port_name(attribute: str) -> str:
    return attribute.replace(".", "_")


def _export_module(
    module: Any, observation: torch.Tensor, state: dict[str, torch.Tensor]
) -> onnx.ModelProto:
    arguments, stream = (observation, *state.values()), io.BytesIO()
    torch.onnx.export(
        _make_state_explicit(module, list(state), arguments) if state else module,
        arguments,
        stream,
        input_names=["obs", *(f"{_get_port_name(name)}_in" for name in state)],
        output_names=["actions", *(f"{_get_port_name(name)}_out" for name in state)],
        opset_version=17,
        dynamo=False,
    )
    return onnx.load_from_string(stream.getvalue())


def _make_state_explicit(module: Any, names: list[str], arguments: tuple[Any, ...]) -> Any:
    """Trace `module` into a pure function that takes and returns the attributes `names`."""
    paths = [name.split(".") for name in names]
    slots = [(reduce(getattr, parts[:-1], module), parts[-1]) for parts in paths]

    def run_step(observation: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for (owner, name), value in zip(slots, state, strict=True):
            setattr(owner, name, value.clone())
        return module(observation.clone()), *(getattr(owner, name) for owner, name in slots)

    def scatter_slice(
        base: Any, source: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Any:
        start, end, _ = slice(start, end).indices(length := base.shape[dim])
        if step != 1:
            return NotImplemented
        parts = base.narrow(dim, 0, start), source, base.narrow(dim, end, length - end)
        return torch.cat([part for part in parts if part.numel()], dim)

    # The exporter lacks these operators, or emits scatters that do not run in JAX.
    decompositions: dict[Any, Any] = {
        torch.ops.aten.copy.default: lambda target, source, *_: source.expand(target.shape),
        torch.ops.aten._unsafe_view.default: lambda tensor, shape: tensor.view(shape),
        torch.ops.aten.slice_scatter.default: scatter_slice,
        torch.ops.aten.select_scatter.default: lambda base, source, dim, index: scatter_slice(
            base, source.unsqueeze(dim), dim, index, index + 1 or None
        ),
    }
    # Fused kernels, oneDNN's and the JIT's, have no ONNX equivalent.
    with torch.backends.mkldnn.flags(enabled=False), torch.jit.optimized_execution(False):
        traced = make_fx(run_step)(*arguments)
        return make_fx(torch.func.functionalize(traced), decompositions)(*arguments)


def _verify_model(
    model: onnx.ModelProto,
    observations: np.ndarray,
    state: dict[str, np.ndarray],
    expected: np.ndarray,
    path: Path,
) -> None:
    """Refuse a `model` whose outputs in ONNX Runtime differ from the `expected` sequence."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ports = {item.name for item in session.get_inputs()}
    if unused := [name for name in state if name not in ports]:
        raise make_module_error(path, f"assigns the state {', '.join(unused)} without reading it")
    tolerance = _TOLERANCE * max(1.0, float(np.abs(expected).max()))
    for step, observation in enumerate(observations):
        output, *values = session.run(None, {"obs": observation, **state})
        state = dict(zip(state, values, strict=True))
        if not (error := float(np.abs(output - expected[step]).max())) <= tolerance:
            problem = f"differs from its ONNX conversion by {error:.3g} at step {step}"
            raise make_module_error(path, f"{problem}; expected at most {tolerance:.3g}")
