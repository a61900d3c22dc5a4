"""Classify a mismatch of computed and recorded signals: order, sign, scale, offset, lag or clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from recaudit.text import format_names

type Signals = Float[np.ndarray, "steps columns"]

OBS_TOLERANCE = 1e-4
CTRL_TOLERANCE = 1e-3

_MIN_STD_TOLERANCES = 20
"""A column with a standard deviation below this many tolerances is treated as constant."""


@dataclass(frozen=True)
class Difference:
    """A mismatch between a trace and the policy directory."""

    where: str
    """The observation term, `action` or `ctrl`."""
    cause: str
    """One of order, scale, sign, frame, history, default pose, offset, clip, clock, gains,
    control, filter, command, network and unknown."""
    detail: str


type Explanation = tuple[str, str]
"""The `cause` and `detail` of a `Difference`."""


class _Fit(NamedTuple):
    """A recorded column as `factor * computed[source] + shift`."""

    source: int
    factor: float
    shift: float


def find_differing_columns(
    computed: Signals, recorded: Signals, tolerance: float = OBS_TOLERANCE
) -> Bool[np.ndarray, " columns"]:
    """Return the mask of columns that contain NaN or an error above `tolerance`."""
    return ~(np.abs(computed - recorded) <= tolerance).all(axis=0)


def all_close(computed: Signals, recorded: Signals, tolerance: float = OBS_TOLERANCE) -> bool:
    """Return whether every error is within `tolerance`."""
    return not find_differing_columns(computed, recorded, tolerance).any()


def format_values(values: np.ndarray) -> str:
    """Format `values` as a list with four decimals."""
    return f"[{', '.join(f'{round(float(value), 4):zg}' for value in values)}]"


def describe_first_mismatch(
    computed: Signals, recorded: Signals, names: Sequence[str], tolerance: float
) -> str:
    """Describe the earliest error above `tolerance`."""
    step, column = np.argwhere(~(np.abs(computed - recorded) <= tolerance))[0].tolist()
    return (
        f"{names[column]} first differs at step {step}: the trace has "
        f"{recorded[step, column]:.5g} and the policy gives {computed[step, column]:.5g}."
    )


def explain_mismatch(
    computed: Signals,
    recorded: Signals,
    names: Sequence[str],
    tolerance: float,
    pose: np.ndarray | None = None,
) -> Explanation | None:
    """Return the simplest relation that explains every differing column, or None.

    If `pose` gives the default angle of each column, an offset is reported as a wrong pose.
    """
    mismatched = np.flatnonzero(find_differing_columns(computed, recorded, tolerance)).tolist()
    if not np.isfinite(computed).all():
        return None
    for lag in (1, 2, 3):
        for age, early, late in (("older", computed, recorded), ("newer", recorded, computed)):
            if all_close(early[:-lag], late[lag:], tolerance):
                return "history", f"The trace's values are {lag} control step(s) {age}."
    found = {column: _fit_column(computed, recorded, column, tolerance) for column in mismatched}
    fits = {column: fit for column, fit in found.items() if fit is not None}
    if len(fits) < len(mismatched):
        return _explain_clip(computed, recorded, tolerance)
    if permuted := [(names[i], names[fit.source]) for i, fit in fits.items() if fit.source != i]:
        if len(permuted) == 2 and permuted[0] == permuted[1][::-1]:
            return "order", f"{permuted[0][0]} and {permuted[0][1]} are swapped."
        substitutions = format_names(f"{source} in place of {name}" for name, source in permuted)
        return "order", f"The trace has {substitutions}."
    spans = np.ptp(computed, axis=0) + (np.ptp(computed, axis=0) < tolerance)
    if scaled := [i for i, fit in fits.items() if abs(fit.factor - 1) * spans[i] > tolerance]:
        factors = np.array([fits[i].factor for i in scaled])
        return _explain_scale([names[i] for i in scaled], factors)
    if pose is None:
        shifts = [f"{fit.shift:+.4g} in {names[column]}" for column, fit in fits.items()]
        return "offset", f"The trace is offset by {format_names(shifts)}."
    angles = [
        f"{names[i]} at {round(pose[i] + fit.shift, 4):zg}, not {pose[i]:z.4g}"
        for i, fit in fits.items()
    ]
    return "default pose", f"The trace's default pose has {format_names(angles, '; ')}."


def _fit_column(computed: Signals, recorded: Signals, column: int, tolerance: float) -> _Fit | None:
    expected = recorded[:, column]
    mismatched = np.flatnonzero(find_differing_columns(computed, recorded, tolerance)).tolist()
    if expected.std() < _MIN_STD_TOLERANCES * tolerance:
        # A nearly constant column, such as a command, is identified by its value.
        for source in mismatched:
            if all_close(computed[:, source], expected, tolerance):
                return _Fit(source, 1.0, 0.0)
        own = computed[:, column]
        shift, factor = (expected - own).mean(), (expected @ own) / max(own @ own, 1e-12)
        if np.abs(expected).max() > tolerance and all_close(factor * own, expected, tolerance):
            return _Fit(column, factor, 0.0)
        return _Fit(column, 1.0, shift) if all_close(own + shift, expected, tolerance) else None
    centred = computed - computed.mean(axis=0)
    factors = (expected @ centred) / np.maximum((centred**2).sum(axis=0), 1e-12)
    shifts = expected.mean() - factors * computed.mean(axis=0)
    fitting = ~find_differing_columns(factors * computed + shifts, expected[:, None], tolerance)
    for source in (column, *mismatched, *range(computed.shape[1])):
        if fitting[source]:
            return _Fit(source, factors[source], shifts[source])
    return None


def _explain_scale(names: list[str], factors: np.ndarray) -> Explanation:
    if np.allclose(factors, -1, atol=1e-3):
        return "sign", f"The trace has the opposite sign in {format_names(names)}."
    if np.allclose(factors, factors[0], rtol=2e-3):
        product = f"{np.median(factors):.4g} times the computed values"
        return "scale", f"The trace has {product} in {format_names(names)}."
    products = [f"{factor:.4g} times {name}" for name, factor in zip(names, factors, strict=True)]
    return "scale", f"The trace has {format_names(products)}."


def _explain_clip(computed: Signals, recorded: Signals, tolerance: float) -> Explanation | None:
    for side, unclipped, clipped in (("trace", computed, recorded), ("policy", recorded, computed)):
        low, high = clipped.min(axis=0), clipped.max(axis=0)
        if (high > low).any() and all_close(np.clip(unclipped, low, high), clipped, tolerance):
            is_clipped = find_differing_columns(unclipped, clipped, tolerance)
            value_range = format_values(np.array([low[is_clipped].min(), high[is_clipped].max()]))
            return "clip", f"Only the {side} clips these values; they stay in {value_range}."
    return None
