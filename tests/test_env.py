"""`Env` as a pure function, and audits with parts that are defined outside the package."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recaudit import AuditConfig, AuditFolder, CommandGenerator, EnvParts, RecauditError, run_audit
from recaudit.arrays import select_rows
from recaudit.audit.stage import rescore_audit
from recaudit.env.controller import InferenceActor
from recaudit.env.env import Env, make_initial_states
from recaudit.env.state import Status

CONFIG = AuditConfig(snapshots=4, branches=2, push=(0, 0), probe=(0, 0), horizon_s=1.0)


class RampCommand(CommandGenerator):
    def get_command(self, robot, state):
        return jnp.array([0.001, 0, 0]) * state.step


@dataclass(frozen=True)
class SidewaysLimit:
    max_y: float

    def compute_margin(self, robot, state):
        return self.max_y - state.physics.qpos[robot.base_qpos + 1]


class LateKick:
    """Kicks the robot along +y ten steps after the probe."""

    def compute_push(self, robot, state):
        return jnp.array([0.0, 9.0]) * (state.step == state.pushes.step[1] + 10), jnp.zeros(2)


def test_an_audit_runs_with_custom_commands_termination_and_disturbance(walker, tmp_path):
    parts = EnvParts(
        commands=RampCommand(), termination=SidewaysLimit(2), disturbances=(LateKick(),)
    )
    audit = run_audit(walker, CONFIG, parts=parts, out=tmp_path)
    [records] = AuditFolder.open(tmp_path).records()
    state = records.snapshots.env_state
    np.testing.assert_allclose(state.command[:, 0], 0.001 * state.step, rtol=1e-6)
    # No branch is probed, so only the kick carries it 2 m sideways, at no more than 9 m/s.
    assert audit.mean_recoverability == 0
    assert (records.steps > 10 + 1.5 / 9 / 0.02).all()

    for other in (EnvParts(), EnvParts(commands=RampCommand(), termination=SidewaysLimit(3))):
        with pytest.raises(RecauditError, match="other settings: parts"):
            run_audit(walker, CONFIG, parts=other, out=tmp_path)
    with pytest.raises(RecauditError, match="custom environment parts"):
        rescore_audit(tmp_path, out=tmp_path / "again")


def test_reset_and_step_can_be_scanned_with_pure_physics(walker):
    env = Env(walker, InferenceActor(walker.network))

    def simulate_descent(physics, physics_input):
        return physics._replace(qpos=physics.qpos.at[2].add(-0.1)), jnp.array(False)

    def scan_step(state, _):
        state = env.step(env.controller.params, state, simulate_descent)
        return state, state.status

    initial = select_rows(make_initial_states(walker, np.zeros(0), 1).with_end_step(6), 0)
    end, status = jax.jit(lambda s: jax.lax.scan(scan_step, env.reset(s), length=6))(initial)
    # From 0.732 m, the fourth descent passes half the start height, and the fall latches.
    assert status.tolist() == [Status.UP] * 3 + [Status.FELL] * 3
    assert end.step == 4
