"""Take the snapshots of a chunk of episodes: walk, push and wait."""

import numpy as np

from recaudit.arrays import concatenate_batches, select_rows
from recaudit.audit.config import AuditConfig
from recaudit.env.state import PUSH, EnvState, Pushes
from recaudit.records.audit import UNDISTURBED, Part, Snapshots
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import schedule_push, walk_to_push
from recaudit.scenarios.sampling import Episodes, Stream, get_command_ranges, sample_episodes

_UNSETTLED_S = 0.7
"""Duration of the transient after a command change."""


def take_snapshots(
    runner: HostRunner,
    checkpointer: RolloutCheckpointer,
    config: AuditConfig,
    part: Part,
    numbers: range,
) -> Snapshots:
    """Return the state of each episode in `numbers` at each of `part.delays`."""
    spec, name = runner.env_spec, f"{numbers.start}-walk"
    ranges = get_command_ranges(spec, config.command, config.command_values)
    episodes = sample_episodes(spec, config.seed, Stream.AUDIT, numbers, ranges, config.conditions)
    if part.unsettled:
        earlier = sample_episodes(spec, config.seed, Stream.TUNING, numbers, ranges).command
        walking, episodes = _walk_with_transients(
            runner, checkpointer, name, episodes, earlier, part.is_unsettled(numbers)
        )
    else:
        walking = walk_to_push(checkpointer, name, runner, episodes)
    env_states, batches = schedule_push(walking, episodes, part.push), []
    walking = env_states._replace(pushes=Pushes.make_empty(*env_states.pushes.step.shape))
    for delay in part.delays:
        if delay != UNDISTURBED:
            env_states = env_states.with_end_step(env_states.pushes.step[:, PUSH] + delay)
            env_states = checkpointer.run(f"{numbers.start}-delay-{delay}", runner, env_states)
        batches.append(walking if delay == UNDISTURBED else env_states)
    by_episode = np.arange(len(batches) * len(numbers)).reshape(len(batches), -1).T.ravel()
    episode, delays = np.repeat(np.array(numbers), len(batches)), np.tile(part.delays, len(numbers))
    return Snapshots(episode, delays, select_rows(concatenate_batches(batches), by_episode))


def _walk_with_transients(
    runner: HostRunner,
    checkpointer: RolloutCheckpointer,
    name: str,
    episodes: Episodes,
    earlier_command: np.ndarray,
    unsettled: np.ndarray,
) -> tuple[EnvState, Episodes]:
    """Walk to the push, which in `unsettled` rows shortly follows a new command or a start.

    A monitor trained only on steady-state walking would classify those transients as pushes.
    """
    elapsed = np.where(unsettled, episodes.gap * runner.robot.to_steps(_UNSETTLED_S), 0).astype(int)
    from_rest = unsettled & (episodes.push_step % 4 == 0)
    changed_at = np.where(from_rest, 0, episodes.push_step // 2)
    command = np.where(unsettled[:, None], earlier_command, episodes.command)
    before = episodes._replace(command=command, push_step=changed_at)
    env_states = walk_to_push(checkpointer, f"{name}-before", runner, before)
    episodes = episodes._replace(push_step=changed_at + elapsed)
    env_states = env_states._replace(command=episodes.command).with_end_step(episodes.push_step)
    return checkpointer.run(f"{name}-after", runner, env_states), episodes
