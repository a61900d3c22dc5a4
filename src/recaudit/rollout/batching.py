"""Compile a function of one environment for a batch, in shapes that keep results reproducible."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from recaudit.arrays import Array, count_rows, select_rows
from recaudit.env.state import NEVER
from recaudit.rollout.devices import (
    map_devices,
)

TILE = 64
CPU_WIDTH = 4 * TILE
"""On a CPU, XLA's rounding depends on the shapes, which can flip a branch. So every batch is
padded to this width and computed in tiles, and empty tiles are skipped."""


def vmap_envs(function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
    """Compile `function` of one environment for a batch.

    The first `shared` arguments have no batch axis. The result takes two keywords: `rows`, beyond
    which its output may be zeros, and `mesh`, the devices that the batch is sharded over.
    """

    def map_batch(constants: Any, batch: Any) -> Any:
        return jax.vmap(lambda row: function(*constants, *row))(batch)

    return map_tiles(map_batch, shared)


def map_tiles(function: Callable[[Any, Any], Any], shared: int = 0) -> Callable[..., Any]:
    """Compile `function(shared_arguments, batch)` as `vmap_envs` does."""

    def map_on_device(constants: Any, batch: Any, rows: Array) -> Any:
        if jax.default_backend() != "cpu":
            return function(constants, batch)
        tiles = count_rows(batch) // TILE
        batch = jax.tree.map(lambda x: x.reshape(tiles, TILE, *x.shape[1:]), batch)
        # Jitted so that it is traced once for its shapes and its values.
        map_tile = jax.jit(partial(function, constants))
        shapes = jax.eval_shape(map_tile, select_rows(batch, 0))

        def fill_tile(index: Array, result: Any) -> Any:
            return jax.tree.map(
                lambda x, y: x.at[index].set(y), result, map_tile(select_rows(batch, index))
            )

        zeros = jax.tree.map(lambda x: jnp.zeros((tiles, *x.shape), x.dtype), shapes)
        result = jax.lax.fori_loop(0, jnp.minimum(-(-rows // TILE), tiles), fill_tile, zeros)
        return jax.tree.map(lambda x: x.reshape(tiles * TILE, *x.shape[2:]), result)

    def call_batched(*args: Any, rows: int = NEVER, mesh: Mesh | None = None) -> Any:
        return map_devices(map_on_device, mesh)(args[:shared], args[shared:], rows)

    return jax.jit(call_batched, static_argnames="mesh")


def map_rows(compiled: Callable[..., Any], batch: Any, width: int = CPU_WIDTH) -> Any:
    """Apply a function from `vmap_envs` to a NumPy batch of any length, `width` rows at a time."""
    count = count_rows(batch)
    results = [
        compiled(select_rows(batch, np.minimum(np.arange(start, start + width), count - 1)))
        for start in range(0, count, width)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
