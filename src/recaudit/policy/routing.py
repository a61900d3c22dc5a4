"""Decide which values of the flat observation feed each input of a network."""

import numpy as np
import onnx

from recaudit.errors import RecauditError
from recaudit.networks.network import Network
from recaudit.networks.ports import Port
from recaudit.policy.description import Description
from recaudit.policy.observer import Observer, TermLayout

_UNFED_INPUT_FIX = (
    'Give each input its terms, with input = "NAME" in observation.terms. If one is recurrent '
    "state, map it to the output that is its next value in network.state."
)


def build_network(
    model: onnx.ModelProto, description: Description, observer: Observer
) -> tuple[Network, list[str]]:
    """Return `model` as a function of the flat observation, and findings on what was assumed.

    Raises:
        RecauditError: If an input has no terms, or terms of another size.
    """
    ports, groups = description.network, description.observation.groups
    named = [name for name in groups if name is not None]
    if None in groups and ports.input in named:
        raise RecauditError(
            f"Some terms name the input {ports.input!r}, and the others feed it as network.input. "
            "Set input on all of them, or on none."
        )
    network = Network(
        model,
        ports.input if None in groups else named[0],
        ports.output,
        further_inputs=named if None in groups else named[1:],
        state=ports.state,
        initial_state=ports.initial_state,
    )
    layouts = {
        name or network.input.name: [observer.slots[index] for index in indices]
        for name, indices in groups.items()
    }
    by_frame = description.observation.stacking == "frame"
    if unfed := [port for port in network.inputs if port.name not in layouts]:
        if named or not (assigned := _assign_by_size(network.inputs, observer.slots, by_frame)):
            shapes = ", ".join(f"{port.name} {list(port.shape)}" for port in network.inputs)
            raise RecauditError(
                f"The network has further inputs ({', '.join(port.name for port in unfed)}) that no "
                "term feeds and that are not provably recurrent state. Its inputs without state "
                f"are {shapes}, and the terms give {observer.size} values. {_UNFED_INPUT_FIX}"
            )
        frame, history = assigned
        indices = {
            frame.name: np.concatenate([layout.index[0] for layout in observer.slots]),
            history.name: _get_indices(history, observer.slots, by_frame),
        }
        finding = (
            f"No term names an input, so by size {frame.name!r} takes the newest frame and "
            f"{history.name!r} the whole history, that frame included. If that is wrong, set input "
            "on each term."
        )
        return network.with_obs_indices(indices), [finding]
    indices = {p.name: _get_indices(p, layouts[p.name], by_frame) for p in network.inputs}
    findings = [
        f"The input {port.name!r} has shape {list(port.shape)}, so it takes the history with time "
        "on its last axis."
        for port in network.inputs
        if (np.diff(indices[port.name]) < 0).any()
    ]
    return network.with_obs_indices(indices), findings


def _get_indices(port: Port, layouts: list[TermLayout], by_frame: bool) -> np.ndarray:
    """Return the observation index of each element of `port`, which takes all of `layouts`."""
    indices = np.sort(np.concatenate([layout.index.ravel() for layout in layouts]))
    if port.size != len(indices):
        sizes = ", ".join(f"{layout.label} {layout.index.size}" for layout in layouts)
        raise RecauditError(
            f"The network's input width is {port.size}, but the observation terms give "
            f"{len(indices)} values ({sizes}) for {port.name!r}. Correct the terms or their history."
        )
    frame_count, width = _get_history_shape(layouts)
    if by_frame and frame_count != width and _get_axes(port) == (width, frame_count):
        return indices.reshape(frame_count, width).T.ravel()
    return indices


def _assign_by_size(
    inputs: list[Port], layouts: list[TermLayout], by_frame: bool
) -> tuple[Port, Port] | None:
    """Return the input for the newest frame and that for the history, if shapes determine them."""
    frame_count, width = _get_history_shape(layouts)
    size = sum(layout.index.size for layout in layouts)
    history_shapes: list[tuple[int, ...]] = [(size,)]
    if by_frame and frame_count != width:
        history_shapes += [(frame_count, width), (width, frame_count)]
    frame, *_, history = sorted(inputs, key=lambda port: port.size)
    is_match = _get_axes(frame) == (width,) and _get_axes(history) in history_shapes
    return (frame, history) if is_match and len(inputs) == 2 and size > width else None


def _get_history_shape(layouts: list[TermLayout]) -> tuple[int, int]:
    return len(layouts[0].index), sum(len(layout.select) for layout in layouts)


def _get_axes(port: Port) -> tuple[int, ...]:
    return tuple(length for length in port.shape if length > 1)
