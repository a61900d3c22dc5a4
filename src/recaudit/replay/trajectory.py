"""Record the state of environments at every control step."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import select_rows, to_host
from recaudit.engines.config import Compute
from recaudit.env.state import PROBE, EnvState, Pushes, Status
from recaudit.guard.controller import GuardState
from recaudit.rollout.batching import TILE
from recaudit.rollout.runner import HostRunner

LEAD_IN_S = 1.2
"""Duration recorded before the first push."""


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One environment up to its termination or horizon. Time 0 is the probe."""

    qpos: Float[np.ndarray, "frames nq"]
    last_step: int
    control_s: float
    status: Status
    pushes: Pushes
    score: Float[np.ndarray, " frames"] | None = None
    """Monitor score, if a guard ran."""
    red: Bool[np.ndarray, " frames"] | None = None

    @property
    def steps(self) -> int:
        """Control steps from the probe to the last frame."""
        return self.last_step - int(self.pushes.step[PROBE])

    @property
    def end_s(self) -> float:
        return self.steps * self.control_s

    @property
    def start_s(self) -> float:
        return self.end_s - (len(self.qpos) - 1) * self.control_s

    def get_push_time(self, slot: int) -> float | None:
        """Return the time of push `slot` in seconds, or None if the trajectory ends before it."""
        offset = int(self.pushes.step[slot]) - self.last_step
        return None if offset >= 0 else (offset + self.steps) * self.control_s

    def get_push_size(self, slot: int) -> float:
        return float(np.hypot(*self.pushes.vector_w[slot]))

    def get_frame_index(self, time_s: float) -> int:
        return int(np.clip(round((time_s - self.start_s) / self.control_s), 0, len(self.qpos) - 1))

    def get_qpos(self, time_s: float) -> np.ndarray:
        return self.qpos[self.get_frame_index(time_s)]

    def has_ended(self, time_s: float) -> bool:
        return time_s > self.end_s - self.control_s / 2

    def has_failed(self, time_s: float) -> bool:
        return self.status != Status.UP and self.has_ended(time_s)

    def describe_outcome(self) -> str:
        verbs = {Status.UP: "stays up", Status.FELL: "falls", Status.DIVERGED: "diverges"}
        return verbs[self.status]


def make_compute(engine: str) -> Compute:
    """Return settings for a small batch. Only `mujoco` results are independent of batch width."""
    return Compute(engine=engine, threads=1, lanes=TILE if engine == "mujoco" else None)


def skip_to_lead_in(runner: HostRunner, env_states: EnvState) -> EnvState:
    """Run `env_states` without recording until `LEAD_IN_S` before their first push."""
    start_step = env_states.pushes.step.min(axis=1) - runner.robot.to_steps(LEAD_IN_S)
    return runner.run(env_states.with_end_step(start_step)).with_end_step(env_states.end_step)


def record_trajectories(runner: HostRunner, env_states: EnvState) -> list[Trajectory]:
    """Run each environment to its termination or `end_step`, and record every step."""
    history = [to_host(env_states)]
    while (last := history[-1]).is_active.any():
        stepped = runner.run(last.with_end_step(np.minimum(last.step + 1, last.end_step)))
        history.append(stepped.with_end_step(last.end_step))
    qpos = np.stack([batch.physics.qpos for batch in history], axis=1)
    trajectories = []
    for row, steps in enumerate(last.step - history[0].step):
        trajectory = Trajectory(
            qpos=qpos[row, : steps + 1],
            last_step=int(last.step[row]),
            control_s=runner.robot.control_s,
            status=Status(last.status[row]),
            pushes=select_rows(last.pushes, row),
        )
        if isinstance(last.memory, GuardState):
            # The guard evaluates a frame during the following step.
            guard = [history[min(frame + 1, steps)].memory for frame in range(steps + 1)]
            score = np.array([1 - state.signal[row] for state in guard])
            trajectory = replace(trajectory, score=score, red=np.array([g.red[row] for g in guard]))
        trajectories.append(trajectory)
    return trajectories
