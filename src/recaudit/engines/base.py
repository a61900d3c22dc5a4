"""The inputs, outputs and protocol of every engine."""

from typing import NamedTuple, Protocol

from jaxtyping import Bool, Float

from recaudit.arrays import Array
from recaudit.engines.variation import Variation

NET_FORCE_REDUCTION = 3
"""`reduce="netforce"` in the `intprm` of a contact sensor."""


class PhysicsState(NamedTuple):
    """MuJoCo's integration state. It is float32 between steps, so a stored copy continues exactly."""

    qpos: Float[Array, "*envs nq"]
    qvel: Float[Array, "*envs nv"]
    act: Float[Array, "*envs na"]
    warmstart: Float[Array, "*envs nv"]
    sensordata: Float[Array, "*envs sensordata"] | None = None
    """An output of the last physics step. An engine updates it unless it is None."""


class PhysicsInput(NamedTuple):
    """The controls and external force during a physics step."""

    ctrl: Float[Array, "*envs nu"]
    force_w: Float[Array, "*envs 3"]
    """On the pushed body's centre of mass, N."""
    is_active: Bool[Array, "*envs"]
    """An engine may skip inactive environments, since their results are discarded."""
    variation: Variation | None = None
    """None selects the scene as written."""


class Engine(Protocol):
    """Steps a batch of states of one model."""

    def step(
        self, physics: PhysicsState, physics_input: PhysicsInput, substeps: int
    ) -> tuple[PhysicsState, Bool[Array, " envs"]]:
        """Return the states after `substeps` physics steps, and a mask of solver failures."""
        ...

    def split_threads(self) -> list["Engine"]:
        """Return engines that divide this one's hardware, one per calling thread."""
        ...
