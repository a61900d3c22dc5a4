"""Operations on batches: pytrees whose arrays share a leading axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = Any
"""A NumPy array on the host or a JAX array on a device; the same pytrees hold either."""


def count_rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def to_host[Tree](batch: Tree) -> Tree:
    """Return a writable NumPy copy."""
    return jax.tree.map(np.array, batch)


def select_rows[Tree](batch: Tree, rows: Any) -> Tree:
    return jax.tree.map(lambda array: array[rows], batch)


def set_rows[Tree](batch: Tree, rows: Any, values: Tree) -> None:
    """Overwrite `rows` of a NumPy batch in place."""
    for array, value in zip(jax.tree.leaves(batch), jax.tree.leaves(values), strict=True):
        array[rows] = value


def repeat_row[Tree](row: Tree, count: int) -> Tree:
    """Return a NumPy batch of `count` copies of `row`."""
    return jax.tree.map(lambda value: np.repeat(np.asarray(value)[None], count, axis=0), row)


def concatenate_batches[Tree](batches: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def select_tree[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Select one of two pytrees by a traced scalar `condition`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
