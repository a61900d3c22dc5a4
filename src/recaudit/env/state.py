"""The state of one environment. It is complete, so a snapshot is a stored `EnvState`."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from recaudit.arrays import Array
from recaudit.engines.base import PhysicsState
from recaudit.env.randomization import DomainParams

NEVER = 2**30
"""A step that no episode reaches."""
PUSH, PROBE = 0, 1
"""Indices into `Pushes`. Any earlier pushes of the episode follow them."""


class Status(IntEnum):
    """Any value but `UP` latches, terminates the environment and counts as a fall."""

    UP = 0
    FELL = 1
    DIVERGED = 2


class Pushes(NamedTuple):
    """The scheduled pushes of an episode."""

    step: Int[Array, "*envs pushes"]
    vector_w: Float[Array, "*envs pushes 2"]
    """Horizontal, in m/s for a kick and N for a force."""

    @classmethod
    def make_empty(cls, num_envs: int, capacity: int = 2) -> Pushes:
        shape = num_envs, capacity
        return cls(np.full(shape, NEVER, np.int32), np.zeros((*shape, 2), np.float32))


class EnvState(NamedTuple):
    """One environment or, with a leading axis, a batch."""

    physics: PhysicsState
    step: Int[Array, "*envs"]
    """Completed control steps. It drives the gait clock, and stops at a fall."""
    end_step: Int[Array, "*envs"]
    status: Int[Array, "*envs"]
    command: Float[Array, "*envs commands"]
    pushes: Pushes
    obs: Float[Array, "*envs obs"]
    """The policy's next input, history included."""
    past_obs: Float[Array, "*envs frames obs"]
    """Earlier observations for the monitor, newest first."""
    actions: Float[Array, "*envs history actions"]
    """The applied actions, newest first."""
    target: Float[Array, "*envs joints"]
    odometer_b: Float[Array, "*envs 2"]
    """The time integral of the planar velocity in the upright frame, m."""
    memory: Any
    """The controller's state. For a plain policy it is the recurrent state."""
    domain_params: DomainParams | None = None
    """None selects the scene as written, with exact sensors and no latency."""

    @property
    def is_up(self) -> Bool[Array, "*envs"]:
        return self.status == Status.UP.value

    @property
    def is_active(self) -> Bool[Array, "*envs"]:
        """Whether the environment has neither terminated nor reached `end_step`."""
        return self.is_up & (self.step < self.end_step)

    def without_pushes(self) -> EnvState:
        """Drop `pushes` and `domain_params`, so that any two batches of one policy concatenate."""
        return self._replace(domain_params=None, pushes=Pushes.make_empty(len(self.step)))

    def with_end_step(self, end_step: Array) -> EnvState:
        """Return this NumPy batch with `end_step` replaced, broadcast to the shape of `step`."""
        return self._replace(end_step=np.broadcast_to(end_step, self.step.shape).astype(np.int32))
