"""The controller of DAgger: the student acts, and a guard labels each state that it visits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array
from recaudit.env.state import EnvState
from recaudit.guard.monitor import predict_score
from recaudit.networks.action_state import find_shared_state
from recaudit.networks.network import Network, Weights
from recaudit.policy.directory import Policy

_BLEND_WIDTH = 0.04
"""The fragility scale of the sigmoid. A hard switch would give discontinuous labels."""
_RECOVERY_WINDOW_S = 2.0
"""Later than this after a push, the label is the walker's action, whatever the monitor predicts.
The student therefore does not learn the false alarms that sensor noise causes."""


class LabelingState(NamedTuple):
    """The three recurrent states of one environment, and the sample of its last step."""

    student: Float[Array, " memory"]
    walker: Float[Array, " memory"]
    recovery: Float[Array, " memory"]
    obs: Float[Array, " obs"]
    """The student's input, which includes that step's kick."""
    label: Float[Array, " actions"]
    fragility: Float[Array, ""]
    is_disturbed: Bool[Array, ""]
    """Whether a push began within `_RECOVERY_WINDOW_S`."""


class LabelingActor:
    """Runs the student, which has the graph of `walker`, and records the teacher's action.

    The label is `b * recovery + (1 - b) * walker`, where `b` is a sigmoid of the fragility.
    """

    def __init__(self, walker: Policy, recovery: Network, monitor: Network) -> None:
        self._walker, self._recovery, self._monitor = walker.network, recovery, monitor
        self._window_steps = walker.robot.to_steps(_RECOVERY_WINDOW_S)
        self.action_state_indices = np.flatnonzero(find_shared_state(walker.network, recovery))
        """The elements of the recurrent state that hold past actions."""
        self.params = self.make_params(walker.network.weights, 1.0)
        self.initial_state = LabelingState(
            student=walker.network.initial_memory,
            walker=walker.network.initial_memory,
            recovery=recovery.initial_memory,
            obs=np.zeros(walker.observer.size, np.float32),
            label=np.zeros(walker.network.output.size, np.float32),
            fragility=np.float32(0),
            is_disturbed=np.False_,
        )

    def make_params(self, student: Weights, threshold: float) -> Any:
        """Return the parameters for the `student` weights. At `threshold`, `b` is 0.5."""
        teacher = self._walker.weights, self._recovery.weights, self._monitor.weights
        return student, *teacher, jnp.float32(threshold)

    def act(
        self, params: Any, env_state: EnvState, unkicked: EnvState
    ) -> tuple[Float[Array, " actions"], LabelingState]:
        student_weights, walker_weights, recovery_weights, monitor_weights, threshold = params
        state, obs, indices = env_state.memory, env_state.obs, self.action_state_indices
        action, student = self._walker.apply(student_weights, obs, state.student)
        walking, walker = self._walker.apply(walker_weights, obs, state.walker)
        recovering, recovery = self._recovery.apply(recovery_weights, obs, state.recovery)
        # The teacher's networks must see the applied action, not their own.
        walker, recovery = (each.at[indices].set(student[indices]) for each in (walker, recovery))
        fragility = 1 - predict_score(self._monitor, monitor_weights, obs, env_state.past_obs)
        elapsed = env_state.step - env_state.pushes.step
        is_disturbed = jnp.any((elapsed >= 0) & (elapsed < self._window_steps))
        blend = is_disturbed * jax.nn.sigmoid((fragility - threshold) / _BLEND_WIDTH)
        label = blend * recovering + (1 - blend) * walking
        return action, LabelingState(student, walker, recovery, obs, label, fragility, is_disturbed)
