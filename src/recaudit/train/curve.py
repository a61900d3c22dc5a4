"""Write the training curve as CSV and PNG."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from recaudit.store.files import atomic_file, write_csv

type Curve = dict[str, np.ndarray]
"""A value per finished iteration, for each metric."""

_PANELS = {
    "reward": "Reward per second",
    "loss": "Imitation loss",
    "falls_per_minute": "Falls per minute",
    "strength": "Push strength",
}


def append_curve_row(curve: Curve, row: Mapping[str, float]) -> Curve:
    return {name: np.append(curve.get(name, []), row[name]) for name in sorted(row)}


def extract_curve(arrays: Mapping[str, np.ndarray]) -> Curve:
    """Return the curve from the `arrays` of a checkpoint."""
    return {key.removeprefix("curve."): arrays[key] for key in arrays if key.startswith("curve.")}


def write_curve(directory: Path, curve: Curve) -> None:
    """Write `curve.csv` with every logged value, and `curve.png` with the main ones."""
    write_csv(directory / "curve.csv", curve)
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = {key: title for key, title in _PANELS.items() if key in curve}
    for axes, (key, title) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.plot([steps / 1e6 for steps in curve["steps"]], curve[key])
        axes.set(title=title, xlabel="Million steps")
    with atomic_file(directory / "curve.png") as stream:
        figure.savefig(stream, format="png")
