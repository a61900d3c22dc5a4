"""Assemble observation terms, with their history, into the network's input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from recaudit.arrays import Array
from recaudit.errors import RecauditError
from recaudit.policy.description import Observation
from recaudit.policy.term_config import Term
from recaudit.policy.terms import Reading, TermFunction, build_term, expand_per_element
from recaudit.robot.robot import Robot


class Noise(NamedTuple):
    """Uniform noise on one frame's raw values, before they are clipped and scaled."""

    key: Array
    sizes: Mapping[str, Array]
    """The half-width of the distribution, by term kind."""


@dataclass(frozen=True)
class TermLayout:
    """One term, and its indices in the observation."""

    term: Term
    raw: TermFunction
    select: np.ndarray
    scale: np.ndarray
    index: Int[np.ndarray, "frames width"]
    """Indices into the observation, newest frame first."""

    @property
    def label(self) -> str:
        return getattr(self.term, "name", self.term.kind)

    def process_values(self, raw: Array, error: Array = None) -> Float[Array, " width"]:
        """Select from `raw`, add the sensor `error`, then clip and scale."""
        values, clip = raw[self.select], self.term.clip
        values = values if error is None else values + error
        return (values if clip is None else jnp.clip(values, *clip)) * self.scale


class Observer:
    """Builds observations. The previous observation is the only history that it needs."""

    def __init__(
        self, observation: Observation, robot: Robot, functions: Mapping[str, TermFunction]
    ) -> None:
        self._observation = observation
        parts = []
        for term in observation.terms:
            width, raw = build_term(term, robot, functions)
            select = np.array(term.select or range(width))
            if select.max() >= width:
                raise RecauditError(
                    f"The {term.kind} term has {width} values, so select must stay below {width}."
                )
            scale = expand_per_element(f"scale of the {term.kind} term", term.scale, len(select))
            parts.append((term, raw, select, scale))
        indices = compute_term_indices(observation, [len(select) for _, _, select, _ in parts])
        self.slots = [TermLayout(*part, index) for part, index in zip(parts, indices, strict=True)]
        self.size = sum(index.size for index in indices)

        # Each index copies a value of the new frame, or the next newer value in its history.
        self._from_frame = np.zeros(self.size, int)
        self._from_previous = np.full(self.size, -1)
        start = 0
        for index in indices:
            self._from_frame[index] = start + np.arange(index.shape[1])
            self._from_previous[index[1:]] = index[:-1]
            start += index.shape[1]

    def observe_initial(self, reading: Reading, noise: Noise | None = None) -> Float[Array, " obs"]:
        """Return the observation at the start of an episode."""
        copies = self._compute_frame(reading, noise)[self._from_frame]
        if self._observation.fill == "copies":
            return copies
        return jnp.where(self._from_previous < 0, copies, 0.0)

    def observe_next(
        self, previous: Float[Array, " obs"], reading: Reading, noise: Noise | None = None
    ) -> Float[Array, " obs"]:
        """Return the observation one control step after `previous`."""
        is_new = self._from_previous < 0
        source = np.where(is_new, self.size + self._from_frame, self._from_previous)
        return jnp.concatenate([previous, self._compute_frame(reading, noise)])[source]

    def refresh_frame(
        self, obs: Float[Array, " obs"], reading: Reading, noise: Noise | None = None
    ) -> Float[Array, " obs"]:
        """Return `obs` with its newest frame recomputed from `reading`."""
        frame = self._compute_frame(reading, noise)
        return jnp.where(self._from_previous < 0, frame[self._from_frame], obs)

    def _compute_frame(self, reading: Reading, noise: Noise | None) -> Array:
        errors = [None] * len(self.slots)
        if noise is not None:
            ends = np.cumsum([len(layout.select) for layout in self.slots])
            samples = jnp.split(jax.random.uniform(noise.key, (ends[-1],), minval=-1), ends[:-1])
            errors = [
                noise.sizes.get(layout.term.kind, 0.0) * sample
                for layout, sample in zip(self.slots, samples, strict=True)
            ]
        values = [
            layout.process_values(layout.raw(reading), error)
            for layout, error in zip(self.slots, errors, strict=True)
        ]
        frame = jnp.concatenate(values).astype(jnp.float32)
        return frame if self._observation.clip is None else jnp.clip(frame, *self._observation.clip)


def compute_term_indices(observation: Observation, widths: list[int]) -> list[np.ndarray]:
    """Return each term's `TermLayout.index`, given its width. Each input's terms are contiguous."""
    indices: dict[int, np.ndarray] = {}
    by_term = observation.stacking == "term"
    for group in observation.groups.values():
        start = sum(index.size for index in indices.values())
        for term_index in group:
            frames = observation.terms[term_index].history or observation.history
            width = widths[term_index]
            stride = width if by_term else sum(widths[member] for member in group)
            index = start + stride * np.arange(frames)[:, None] + np.arange(width)
            indices[term_index] = index[::-1] if observation.order == "oldest_first" else index
            start += frames * width if by_term else width
    return [indices[term_index] for term_index in range(len(widths))]
