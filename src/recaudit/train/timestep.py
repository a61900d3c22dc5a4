"""Select a longer physics timestep for training, if it preserves the policy's push outcomes.

Physics dominates the cost of fine-tuning, and many scenes step at 2 ms. Audits, evaluations and
the training summary always use the scene's own timestep.
"""

import copy
import functools
import math
from collections.abc import Iterator

import mujoco
import numpy as np

from recaudit.engines.config import Compute
from recaudit.env.protocol import PushKind
from recaudit.env.state import Status
from recaudit.policy.directory import Policy
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import schedule_push
from recaudit.scenarios.sampling import Stream, sample_episodes

_CANDIDATES = ((0.005, False), (0.005, True), (0.004, False))
"""Timesteps in seconds, longest first, and whether damping is implicit, as light joints may need.
Isaac Lab, legged-gym and mjlab train at 5 ms."""
_EPISODE_COUNT, _WALK_S, _HORIZON_S = 192, 0.6, 1.6
_MAX_DISAGREEMENT = 0.125
"""Fraction of pushes whose outcome may differ. Any model change flips the marginal ones."""


def select_training_timestep(
    policy: Policy, compute: Compute, kind: PushKind, max_push: float
) -> Policy:
    """Return `policy` at the longest timestep that preserves its outcomes, or else unchanged."""
    robot = policy.robot
    episodes = sample_episodes(policy, 0, Stream.TUNING, range(_EPISODE_COUNT))
    episodes = episodes._replace(push_step=robot.to_steps(_WALK_S) + episodes.push_step % 32)
    sizes, end_step = (max_push / 2, max_push), episodes.push_step + robot.to_steps(_HORIZON_S)

    @functools.cache
    def compute_statuses(candidate: Policy) -> np.ndarray:
        runner = HostRunner.from_policy(candidate, compute, kind)
        states = schedule_push(runner.reset_envs(episodes.command), episodes, sizes)
        return runner.run(states.with_end_step(end_step)).status

    def has_same_outcomes(coarse: Policy) -> bool:
        disagreement = np.mean(compute_statuses(coarse) != compute_statuses(policy))
        return disagreement <= _MAX_DISAGREEMENT and Status.DIVERGED not in compute_statuses(coarse)

    return next(filter(has_same_outcomes, _make_candidates(policy)), policy)


def _make_candidates(policy: Policy) -> Iterator[Policy]:
    for physics_s, implicit in _CANDIDATES:
        coarse, robot = copy.copy(policy), copy.copy(policy.robot)
        substeps = math.ceil(robot.control_s / physics_s - 1e-6)
        if 1.5 * substeps <= robot.substeps and not robot.actuators.explicit:
            coarse.robot, robot.substeps, robot.model = robot, substeps, copy.copy(robot.model)
            robot.model.opt.timestep = robot.control_s / substeps
            if implicit:
                robot.model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
            yield coarse
