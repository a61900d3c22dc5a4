"""An ONNX network as a JAX function of one observation."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from jaxtyping import Float
from onnx import numpy_helper

from recaudit.arrays import Array
from recaudit.errors import RecauditError, check_choice
from recaudit.networks.dataflow import REARRANGING_OPERATORS, select_required_nodes
from recaudit.networks.operators import UnsupportedOperatorError, run_node
from recaudit.networks.ports import Port, pop_port, read_port
from recaudit.networks.randomness import check_deterministic
from recaudit.networks.recurrence import pair_state_ports, read_declared_pairs
from recaudit.store.files import read_bytes

type Weights = Mapping[str, Array]

_LAYERS = {"Conv", "Gemm", "MatMul", "LSTM", "GRU", "LayerNormalization"}


class Network:
    """A graph from an observation and recurrent state to an output and the next state.

    It runs in JAX where its operators allow, and otherwise through ONNX Runtime. The observation
    and the recurrent state are each one flat vector. The state of a feed-forward network is empty.

    Args:
        model: The graph. Every input that is not recurrent state takes part of the observation.
        input_name: The first observation input. Default: `obs`, or else the first one.
        output_name: Default: `actions`, or else the first output.
        further_inputs: Other inputs that are known not to be recurrent state.
        state: The output that feeds a recurrent input, where the graph does not show it.
        initial_state: The flat initial value of a recurrent input. Default: zeros.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        input_name: str | None = None,
        output_name: str | None = None,
        *,
        further_inputs: Sequence[str] = (),
        state: Mapping[str, str] = {},
        initial_state: Mapping[str, Sequence[float]] = {},
    ) -> None:
        self.model = model
        graph = model.graph
        try:
            self._constants = {item.name: numpy_helper.to_array(item) for item in graph.initializer}
        except (TypeError, ValueError, KeyError) as error:
            raise RecauditError(f"The network is corrupt: {error}. Export it again.") from error
        inputs = [read_port(item) for item in graph.input if item.name not in self._constants]
        outputs = [read_port(item) for item in graph.output]
        further = [pop_port(inputs, name, name, "network input") for name in further_inputs]
        candidates = [port for port in inputs if port.name not in {*state, *initial_state}]
        self.input = pop_port(candidates, input_name, "obs", "network input")
        inputs.remove(self.input)
        declared = read_declared_pairs(state, inputs, outputs)
        self.output = pop_port(outputs, output_name, "actions", "network output")
        known = [self.input, *further]
        self.memory_ports = pair_state_ports(graph, known, inputs, outputs, declared)
        """Each recurrent input, with the output that is its next value."""
        self._state_inputs = [port for port, _ in self.memory_ports]
        self.inputs = known + [port for port in inputs if port not in self._state_inputs]
        """The observation inputs, starting with `input`."""
        self.obs_size = sum(port.size for port in self.inputs)
        self.obs_indices = _split_by_port(np.arange(self.obs_size), self.inputs)
        """For each of `inputs`, the observation index of each element. Default: concatenated."""
        self._inputs = [*self.inputs, *self._state_inputs]
        self._output_names = [self.output.name, *(port.name for _, port in self.memory_ports)]
        self.memory_size = sum(port.size for port, _ in self.memory_ports)
        self.initial_memory = _join_initial_state(self._state_inputs, initial_state)
        check_deterministic(model, self._output_names)
        self._nodes = select_required_nodes(graph, self._output_names)
        self.weights: Weights = {
            name: jnp.asarray(self._constants[name]) for name in self._trainable_names
        }
        """The trainable parameters: the layers, without the input normalizer."""
        self.unsupported: str | None = None
        """The first operator that cannot run in JAX, if any."""
        try:
            shapes = jax.eval_shape(self._evaluate_graph, self.weights, self._make_zero_feeds())
        except UnsupportedOperatorError as error:
            self.unsupported = str(error)
            shapes = self._run_session(self._make_zero_feeds())
        self.output = Port(self.output.name, shapes[0].shape)

    def apply(
        self, weights: Weights, obs: Float[Array, " obs"], memory: Float[Array, " memory"]
    ) -> tuple[Float[Array, " output"], Float[Array, " memory"]]:
        """Return the output and next recurrent state for one `obs`. Batch it with `jax.vmap`."""
        parts = self._split_obs(obs) | _split_by_port(memory, self._state_inputs)
        feeds = {port.name: parts[port.name].reshape(port.shape) for port in self._inputs}
        if self.unsupported is None:
            with jax.default_matmul_precision("highest"):  # GPUs would otherwise round to TF32
                output, *state = self._evaluate_graph(weights, feeds)
        else:
            ports = [self.output, *self._state_inputs]
            types = [jax.ShapeDtypeStruct((port.size,), "float32") for port in ports]
            output, *state = jax.pure_callback(
                self._run_session, types, feeds, vmap_method="sequential"
            )
        return output.ravel(), jnp.concatenate([memory[:0], *(part.ravel() for part in state)])

    def predict(self, obs: Float[Array, "rows obs"]) -> Float[np.ndarray, "rows output"]:
        """Return the output for each row of `obs`, with the initial recurrent state."""
        batched = jax.jit(jax.vmap(self.apply, (None, 0, None)))
        return np.asarray(batched(self.weights, obs, self.initial_memory)[0])

    def run_sequence(self, obs: Float[Array, "steps obs"]) -> Float[np.ndarray, "steps output"]:
        """Return the outputs of one episode, from the initial recurrent state."""

        def apply_step(memory: Array, row: Array) -> tuple[Array, Array]:
            return self.apply(self.weights, row, memory)[::-1]

        initial = jnp.asarray(self.initial_memory)
        return np.asarray(jax.lax.scan(apply_step, initial, jnp.asarray(obs, jnp.float32))[1])

    def run_sequence_in_runtime(
        self, obs: Float[Array, "steps obs"]
    ) -> Float[np.ndarray, "steps output"]:
        """Compute `run_sequence` with ONNX Runtime only."""
        feeds, outputs = _split_by_port(self.initial_memory, self._state_inputs), []
        for row in obs:
            output, *state = self._run_session(feeds | self._split_obs(row))
            feeds = {port.name: part for port, part in zip(self._state_inputs, state, strict=True)}
            outputs.append(output)
        return np.array(outputs)

    def with_obs_indices(self, indices: Mapping[str, np.ndarray]) -> Network:
        """Return a copy with `indices` as its `obs_indices`. They must cover the observation."""
        result = copy.copy(self)
        result.obs_indices = {port.name: indices[port.name] for port in self.inputs}
        result.obs_size = 1 + max(int(index.max()) for index in indices.values())
        return result

    @property
    def takes_flat_obs(self) -> bool:
        """Whether one input takes the observation as it is."""
        return np.array_equal(self.obs_indices[self.input.name], np.arange(self.obs_size)) and (
            len(self.inputs) == 1
        )

    def with_weights(self, weights: Weights) -> onnx.ModelProto:
        """Return a copy of the model with `weights` replaced."""
        model = copy.deepcopy(self.model)
        for item in model.graph.initializer:
            if item.name in weights:
                value = np.asarray(weights[item.name], self._constants[item.name].dtype)
                item.CopyFrom(numpy_helper.from_array(value, item.name))
        return model

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model.metadata_props}

    @property
    def _trainable_names(self) -> list[str]:
        products = {node.output[0] for node in self._nodes if node.op_type == "MatMul"}
        producers = {name: node for node in self._nodes for name in node.output}

        def find_origins(name: str) -> list[str]:
            # Exporters that fold no constants leave such nodes between a weight and its layer.
            if name in producers and producers[name].op_type in REARRANGING_OPERATORS:
                return [source for part in producers[name].input for source in find_origins(part)]
            return [name]

        groups = [
            [item for item in find_origins(name) if item not in producers or producers[item].input]
            for node in self._nodes
            if node.op_type in _LAYERS or (node.op_type == "Add" and products & set(node.input))
            for name in node.input[:4]  # a recurrent layer's further inputs are its state
        ]
        # A constant that is concatenated with the observation is an input, not a weight.
        names = [name for group in groups if set(group) <= set(self._constants) for name in group]
        return [name for name in names if self._constants[name].dtype.kind == "f"]

    def _split_obs(self, obs: Array) -> dict[str, Array]:
        if self.takes_flat_obs:
            return {self.input.name: obs}
        return {name: obs[index] for name, index in self.obs_indices.items()}

    def _make_zero_feeds(self) -> dict[str, np.ndarray]:
        return {port.name: np.zeros(port.shape, np.float32) for port in self._inputs}

    def _evaluate_graph(self, weights: Weights, feeds: Mapping[str, Array]) -> list[Array]:
        values: dict[str, Any] = {**self._constants, **weights, **feeds}
        for node in self._nodes:
            values |= run_node(node, values)
        if missing := set(self._output_names) - set(values):
            raise RecauditError(f"The network never computes '{min(missing)}'. Export it again.")
        return [jnp.asarray(values[name], jnp.float32) for name in self._output_names]

    @cached_property
    def _session(self) -> Any:
        return create_session(self.model)

    def _run_session(self, feeds: Mapping[str, Array]) -> list[np.ndarray]:
        try:
            arrays = {
                port.name: np.asarray(feeds[port.name], port.dtype).reshape(port.shape)
                for port in self._inputs
            }
            results = self._session.run(self._output_names, arrays)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            raise RecauditError(f"The network does not run: {error}. Export it again.") from error
        return [np.asarray(result, np.float32).ravel() for result in results]


def _split_by_port(values: Array, ports: list[Port]) -> dict[str, Array]:
    ends = np.cumsum([port.size for port in ports]).tolist()
    return {p.name: values[end - p.size : end] for p, end in zip(ports, ends, strict=True)}


def _join_initial_state(ports: list[Port], values: Mapping[str, Sequence[float]]) -> np.ndarray:
    memory = np.zeros(sum(port.size for port in ports), np.float32)
    views = _split_by_port(memory, ports)
    for name, initial in values.items():
        check_choice("recurrent input in network.initial_state", name, views)
        if len(initial) != len(views[name]):
            raise RecauditError(
                f"network.initial_state has {len(initial)} values for {name!r}; expected "
                f"{len(views[name])}. Give one flat list, in row-major order."
            )
        views[name][:] = initial
    return memory


def read_onnx(path: Path) -> onnx.ModelProto:
    """Read an ONNX file, with any weights in external data files."""
    try:
        model = onnx.load_model_from_string(read_bytes(path))
        onnx.load_external_data_for_model(model, str(path.parent))
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise RecauditError(
            f"{path} is truncated or is not an ONNX model ({error}). Copy or export it again."
        ) from error
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise RecauditError(f"{path} is truncated or holds no graph. Copy or export it again.")
    return model


def create_session(model: onnx.ModelProto) -> Any:
    """Return a single-threaded ONNX Runtime session of `model` on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the physics engine uses the other cores
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
