"""The `warp` engine: MJX's Warp back end, whose buffers grow until every contact fits."""

import copy
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Bool, Int

from recaudit.arrays import Array
from recaudit.engines.base import Engine, PhysicsInput, PhysicsState
from recaudit.engines.capacity import BufferCapacity, estimate_capacity
from recaudit.engines.mjx_step import MjxStepper, mjx
from recaudit.errors import RecauditError

try:
    import warp
    from mujoco.mjx.third_party.mujoco_warp import OverflowType
except (ImportError, RuntimeError) as error:
    raise RecauditError(
        f"The warp engine needs NVIDIA Warp ({error}). Install it with pip install '.[warp]', "
        "or use --engine mujoco."
    ) from error

_CONTACTS_FULL = OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD
_ROWS_FULL = OverflowType.NEFC | OverflowType.NJMAX_NNZ
_FIXED_BUFFERS = {
    OverflowType.HFIELD: "a geom covers too many cells of a height field. Make the cells larger",
    OverflowType.EPA_HORIZON: "the overlap of two convex geoms is too intricate. Simplify them",
}
"""The flags in none of these sets are the solver's iteration limits, sensors and divergence."""

_MAX_CAPACITY = BufferCapacity(contacts=4096, rows=16384)
"""Far beyond any one robot. Doubling without end would only exhaust the memory."""


class WarpEngine:
    """Steps every environment in float32 on an NVIDIA GPU or, slowly, on the CPU."""

    def __init__(
        self, model: mujoco.MjModel, pushed_body: int, capacity: BufferCapacity | None = None
    ) -> None:
        if warp.config.log_level == warp.LOG_INFO:
            warp.config.log_level = warp.LOG_WARNING  # its banner and timings go to stdout
        backend = jax.default_backend()
        if backend != "cpu" and not (backend == "gpu" and warp.is_cuda_available()):
            raise RecauditError(
                f"JAX runs on a {backend.upper()} that Warp cannot use. It needs an NVIDIA GPU with "
                "a recent driver. Use --engine mjx or --engine mujoco."
            )
        # Warp never resets a diverged robot, and refuses the flag that tells MuJoCo not to.
        model = copy.copy(model)
        model.opt.disableflags &= ~int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        try:
            on_warp = mjx.put_model(model, impl="warp")
        except (NotImplementedError, ValueError, OverflowError) as error:
            raise RecauditError(
                f"Warp cannot run this scene as written: {str(error).rstrip('.')}. "
                "Use --engine mujoco."
            ) from error
        # Kernels would print to stdout. They set their flags all the same.
        on_warp = on_warp.tree_replace({"opt._impl.warn_overflow": 0})
        # MJX passes these bit masks as int32, which the contact and frame acceleration sensor
        # types overflow. Those bits matter only with sensor delays or sleeping bodies.
        for mask in ("sensor_plain_types", "sensor_maybe_plain_types"):
            on_warp = on_warp.tree_replace({f"_impl.{mask}": getattr(on_warp._impl, mask) % 2**31})
        self.capacity = capacity or estimate_capacity(model, pushed_body)
        self._scene, self._stepper = model, MjxStepper(model, on_warp, pushed_body)
        self._buffers: dict[tuple[int, NamedSharding | None], mjx.Data] = {}
        self._step = jax.jit(self._step_batch, static_argnums=(3, 4))

    def step(
        self, physics: PhysicsState, physics_input: PhysicsInput, substeps: int
    ) -> tuple[PhysicsState, Bool[Array, " envs"]]:
        sharding = _get_env_sharding(physics.qpos)
        while True:
            initial_data = self._get_buffers(len(physics.qpos), sharding)
            stepped, failed, flags = self._step(
                initial_data, physics, physics_input, substeps, sharding
            )
            overflow = OverflowType(int(flags))
            if not overflow & (_CONTACTS_FULL | _ROWS_FULL):
                break
            self._grow_capacity(overflow)
        for flag, cause_and_fix in _FIXED_BUFFERS.items():
            if overflow & flag:
                raise RecauditError(
                    f"Warp dropped a contact because {cause_and_fix}, or use --engine mujoco."
                )
        return stepped, failed

    def split_threads(self) -> list[Engine]:
        return [self]

    def _grow_capacity(self, overflow: OverflowType) -> None:
        capacity = BufferCapacity(
            self.capacity.contacts * (2 if overflow & _CONTACTS_FULL else 1),
            self.capacity.rows * (2 if overflow & _ROWS_FULL else 1),
        )
        if np.greater(capacity, _MAX_CAPACITY).any():
            raise RecauditError(
                f"The scene overflows Warp's capacity of {self.capacity.contacts:,} contacts and "
                f"{self.capacity.rows:,} constraint rows per robot, and dropping some would change the "
                "result. Let fewer geoms collide, or use --engine mujoco."
            )
        self.capacity = capacity
        self._buffers.clear()

    def _get_buffers(self, num_envs: int, sharding: NamedSharding | None) -> mjx.Data:
        """Return empty buffers for one device's shard of `num_envs`, replicated on each device."""
        if (num_envs, sharding) not in self._buffers:
            (shard_size,) = sharding.shard_shape((num_envs,)) if sharding else (num_envs,)
            initial_data = mjx.make_data(
                self._scene,
                impl="warp",
                naconmax=shard_size * self.capacity.contacts,
                njmax=self.capacity.rows,
            )
            if sharding:
                initial_data = jax.device_put(
                    initial_data, NamedSharding(sharding.mesh, PartitionSpec())
                )
            self._buffers[num_envs, sharding] = initial_data
        return self._buffers[num_envs, sharding]

    def _step_batch(
        self,
        initial_data: mjx.Data,
        physics: PhysicsState,
        physics_input: PhysicsInput,
        substeps: int,
        sharding: NamedSharding | None,
    ) -> tuple[PhysicsState, Bool[Array, " envs"], Int[Array, ""]]:
        """Step a batch, and also return the union of its overflow flags over all substeps."""
        one = partial(
            self._stepper.step, substeps=substeps, read_flags=lambda data: data._impl.overflow
        )
        many: Any = jax.vmap(one, (None, 0, 0))
        if sharding:
            # XLA cannot divide a foreign call among devices: each would step every environment.
            specs = PartitionSpec(), sharding.spec, sharding.spec
            many = jax.shard_map(
                many, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False
            )
        physics, failed, flags = many(initial_data, physics, physics_input)
        # A diverged environment counts as a fall, and must not end the run for the others.
        flags = jnp.where(failed[:, None], flags & int(_CONTACTS_FULL | _ROWS_FULL), flags)
        bits = np.array(list(OverflowType), np.int32)  # not every back end can reduce with `or`
        return physics, failed, (flags[..., None] & bits).max(axis=(0, 1)).sum()


def _get_env_sharding(column: Array) -> NamedSharding | None:
    """Return the sharding of the leading axis of `column`, or None if it is not sharded."""
    sharding = getattr(column, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.is_fully_replicated:
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
