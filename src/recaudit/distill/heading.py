"""Remove the heading from a monitor's input.

Audited episodes start at one heading, and a deployed robot can face any direction.
"""

import numpy as np
import onnx
from onnx import compose

from recaudit.networks.write import OPSET, GraphBuilder
from recaudit.policy.observer import Observer

_W, _X, _Y, _Z = range(4)
_YAW = 2
_UP_AXIS_PRODUCTS = (
    {(_X, _Z): 2, (_W, _Y): -2},
    {(_Y, _Z): 2, (_W, _X): 2},
    {(_W, _W): 1, (_X, _X): -1, (_Y, _Y): -1, (_Z, _Z): 1},
)
"""Each component of the world's z axis in the local frame, as a quadratic form of the quaternion."""


def build_heading_filter(observer: Observer, frame_count: int) -> onnx.ModelProto | None:
    """Return a graph that replaces each quaternion by its up axis, and each yaw angle by 0.

    It reads `frame_count` concatenated observations. Return None if they hold no heading.
    """
    width = frame_count * observer.size
    keep, products = np.ones(width), []
    for layout in observer.slots:
        frames = np.concatenate([layout.index + i * observer.size for i in range(frame_count)])
        if layout.term.kind == "euler":
            keep[frames[:, layout.select == _YAW]] = 0
        elif layout.term.kind == "orientation" and sorted(layout.select) == [_W, _X, _Y, _Z]:
            order = np.argsort(layout.select)
            keep[frames], signs = 0, np.sign(layout.scale[order])
            products += [
                (index[a], index[b], index[axis], factor * signs[a] * signs[b])
                for index in frames[:, order]
                for axis, form in enumerate(_UP_AXIS_PRODUCTS)
                for (a, b), factor in form.items()
            ]
    if keep.all():
        return None
    graph = GraphBuilder()
    value = graph.add("Mul", "obs", keep=keep)
    if products:
        left, right, columns, factors = map(np.array, zip(*products, strict=True))
        matrix = np.zeros((len(products), width))
        matrix[np.arange(len(products)), columns] = factors
        pair = [graph.add("Gather", "obs", attributes={"axis": 1}, index=i) for i in (left, right)]
        graph.add("Add", value, graph.add("MatMul", graph.add("Mul", *pair), matrix=matrix))
    graph.nodes[-1].output[0] = "features"
    return graph.model({"obs": width}, {"features": width}, "batch", OPSET)


def prepend_filter(
    model: onnx.ModelProto, heading_filter: onnx.ModelProto | None
) -> onnx.ModelProto:
    """Return a graph from `obs` to `score` that applies `heading_filter`, if any, before `model`."""
    if heading_filter is None:
        return model
    model = compose.add_prefix(model, "mlp/", rename_outputs=False, rename_edges=True)
    model.graph.node[-1].output[0] = model.graph.output[0].name = "score"
    return compose.merge_models(heading_filter, model, [("features", model.graph.input[0].name)])
