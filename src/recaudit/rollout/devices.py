"""Shard a batch over this process's devices, in contiguous blocks of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from recaudit.arrays import Array, count_rows

_AXIS = "envs"
_BY_ROW, _REPLICATED = PartitionSpec(_AXIS), PartitionSpec()


def make_mesh(tiles: int, devices: int) -> Mesh | None:
    """Return the largest mesh of up to `devices` that divides `tiles`, or None for one device."""
    count = max(n for n in range(1, devices + 1) if tiles % n == 0)
    return Mesh(np.array(jax.local_devices()[:count]), (_AXIS,)) if count > 1 else None


def scatter_batch[Tree](batch: Tree, mesh: Mesh | None) -> Tree:
    return batch if mesh is None else jax.device_put(batch, NamedSharding(mesh, _BY_ROW))


def replicate_tree[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    return tree if mesh is None else jax.device_put(tree, NamedSharding(mesh, _REPLICATED))


def gather_batch[Tree](batch: Tree, mesh: Mesh | None) -> Tree:
    """Move a sharded batch to the first device."""
    return batch if mesh is None else jax.device_put(batch, mesh.devices[0])


def map_devices(
    function: Callable[[Any, Any, Array], Any], mesh: Mesh | None
) -> Callable[[Any, Any, Array], Any]:
    """Run `function(shared, batch, rows)` on each device's shard of the batch.

    `rows` counts the valid leading rows. XLA could partition the work itself, but the devices would
    then synchronize in every iteration of the physics solver.
    """
    if mesh is None:
        return function

    def map_shard(shared: Any, batch: Any, rows: Array) -> Any:
        before = jax.lax.axis_index(_AXIS) * count_rows(batch)
        return function(shared, batch, jnp.maximum(rows - before, 0))

    # MJX starts loops from constants, which the check for values that vary by device refuses.
    return jax.shard_map(
        map_shard,
        mesh=mesh,
        in_specs=(_REPLICATED, _BY_ROW, _REPLICATED),
        out_specs=_BY_ROW,
        check_vma=False,
    )
