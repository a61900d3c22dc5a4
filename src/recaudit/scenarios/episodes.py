"""Run episodes up to their push, and schedule pushes."""

import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array, select_rows, to_host
from recaudit.env.protocol import Sizes
from recaudit.env.state import PUSH, EnvState, Pushes
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.sampling import Episodes, make_push_vectors


def walk_to_push(
    checkpointer: RolloutCheckpointer, name: str, runner: HostRunner, episodes: Episodes
) -> EnvState:
    """Return the state of each episode just before its push.

    Nominal episodes with the same command and push time are identical, so they share a rollout.
    """
    row_ids = np.arange(len(episodes.command)) * (episodes.domain_params is not None)
    keys = np.column_stack([episodes.command, episodes.push_step, row_ids])
    _, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    distinct = select_rows(episodes, first)
    initial = runner.reset_envs(distinct.command, domain_params=distinct.domain_params)
    walks = initial.with_end_step(distinct.push_step)
    return select_rows(checkpointer.run(name, runner, walks), inverse.ravel())


def schedule_push(env_states: EnvState, episodes: Episodes, sizes: Sizes) -> EnvState:
    """Return the NumPy batch with each episode's push or push sequence, scaled to `sizes`."""
    count, earlier, _ = episodes.earlier.shape
    pushes, slots = Pushes.make_empty(count, 2 + earlier), [*range(2, 2 + earlier), PUSH]
    offsets = np.outer(episodes.push_gap, np.arange(earlier + 1))
    pushes.step[:, slots] = episodes.push_step[:, None] + offsets
    points = np.concatenate([episodes.earlier, episodes.push[:, None]], axis=1)
    pushes.vector_w[:, slots] = make_push_vectors(points, sizes)
    return env_states._replace(pushes=pushes)


def set_push(
    env_states: EnvState, slot: int, vector_w: Float[Array, "rows 2"], after_steps: Array = 0
) -> EnvState:
    """Return the NumPy batch with `vector_w` scheduled in `slot`, `after_steps` from now."""
    pushes = to_host(env_states.pushes)
    pushes.step[:, slot], pushes.vector_w[:, slot] = env_states.step + after_steps, vector_w
    return env_states._replace(pushes=pushes)
