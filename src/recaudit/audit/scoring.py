"""Fork snapshots into probed branches, and simulate their outcomes."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array, concatenate_batches, select_rows, to_host
from recaudit.audit import tolerance
from recaudit.audit.config import AuditConfig
from recaudit.audit.merging import BranchOutcomes, run_merging
from recaudit.env.state import PROBE, EnvState, Pushes, Status
from recaudit.records.audit import UNDISTURBED, Part, Plan, Records, Snapshots
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios import sampling
from recaudit.scenarios.sampling import MERGE_PRIORITY_OFFSET, PILOT_OFFSET, Stream

_CHECK_EVERY_S = 0.16


@jax.jit
def fork_snapshots(snapshots: EnvState, probe_w: Float[Array, "snapshots branches 2"]) -> EnvState:
    """Return a batch with one copy of each snapshot per probe, with that probe due next step."""

    def make_branch(snapshot: EnvState, probe: Float[Array, "2"]) -> EnvState:
        step, vector_w = snapshot.pushes
        pushes = Pushes(step.at[PROBE].set(snapshot.step), vector_w.at[PROBE].set(probe))
        return snapshot._replace(pushes=pushes)

    branches = jax.vmap(jax.vmap(make_branch, (None, 0)))(snapshots, probe_w)
    return jax.tree.map(lambda x: x.reshape(probe_w.size // 2, *x.shape[2:]), branches)


@dataclass(frozen=True)
class Scorer:
    """Simulates the branches of an audit, with checkpoints."""

    runner: HostRunner
    checkpointer: RolloutCheckpointer
    config: AuditConfig
    plan: Plan

    def score_chunk(self, part: Part, numbers: range, snapshots: Snapshots) -> Records:
        """Run each snapshot's branches, and the unprobed rollout that decides if it is doomed."""
        per_episode, branches = len(part.delays), part.branches
        horizon = self.runner.robot.to_steps(self.config.horizon_s)
        states = snapshots.env_state.with_end_step(snapshots.env_state.step + horizon)
        rows = np.arange(len(states.step))
        # Parts differ in snapshots per episode, so each has a disjoint range of snapshot ids.
        first = (part.first_episode << 32) + (numbers.start - part.first_episode) * per_episode
        ids = range(first, first + len(rows))

        # A snapshot with fewer distinct probes repeats them, and only the first of each is run.
        distinct = self._allocate_probes(f"{numbers.start}-pilot", states, ids, branches)
        original = np.arange(branches) % distinct[:, None]
        probe_w = self._sample_probes(ids, distinct, branches)
        is_run = (original == np.arange(branches)).ravel()

        # An episode's pushed snapshots lie on one trajectory, so only the last runs unprobed.
        last = rows - rows % per_episode + per_episode - 1
        last = np.where(snapshots.delay == UNDISTURBED, rows, last)
        unprobed, unprobed_index = np.unique(last, return_inverse=True)
        # Training snapshots have one branch each, so they merge within their episode.
        group = rows // per_episode if part.teaches else rows
        priorities = self._sample_priorities(Stream.PROBES, ids, branches)
        forks = select_rows(to_host(fork_snapshots(states, probe_w)), is_run)
        outcomes = self._run_branches(
            f"{numbers.start}-branches",
            concatenate_batches([select_rows(states, unprobed), forks]),
            np.concatenate([-1 - unprobed, np.repeat(group, branches)[is_run]]),
            np.concatenate([np.zeros(len(unprobed)), priorities[is_run]]),
        )

        fell_at = states.step[last] + outcomes.steps[unprobed_index]
        doomed = (outcomes.status[unprobed_index] != Status.UP) & (fell_at <= states.end_step)
        offsets = len(unprobed) + np.cumsum(distinct) - distinct
        status, steps, merged = select_rows(outcomes, offsets[:, None] + original)
        posture = self.runner.compute_postures(states)[:3]
        return Records(snapshots, doomed, *posture, probe_w, status.astype(np.int8), steps, merged)

    def _sample_priorities(self, stream: int, ids: range, count: int) -> np.ndarray:
        stream += MERGE_PRIORITY_OFFSET
        return sampling.sample_uniform(self.config.seed, stream, ids, count).ravel()

    def _sample_probes(self, ids: range, distinct: np.ndarray, branches: int) -> np.ndarray:
        """Return each snapshot's `distinct` probes, tiled to shape (snapshots, branches, 2)."""
        config, points = self.config, np.empty((len(ids), branches, 2))
        for count in np.unique(distinct):
            sampled = sampling.sample_probe_points(config.seed, ids, int(count), config.sampling)
            rows = distinct == count
            points[rows] = np.tile(sampled[rows], (1, branches // count, 1))
        return sampling.make_push_vectors(points, self.plan.probe)

    def _allocate_probes(
        self, name: str, states: EnvState, ids: range, branches: int
    ) -> np.ndarray:
        """Return each snapshot's count of distinct probes, from a pilot if there is a tolerance."""
        config, pilots, stream = self.config, tolerance.PILOT_PROBES, Stream.PROBES + PILOT_OFFSET
        # With few branches, a pilot costs more than it saves.
        if config.tolerance is None or branches < 4 * pilots:
            return np.full(len(ids), branches)
        points = sampling.sample_probe_points(config.seed, ids, pilots, "lattice", stream)
        forks = to_host(fork_snapshots(states, sampling.make_push_vectors(points, self.plan.probe)))
        group = np.repeat(np.arange(len(ids)), pilots)
        ended = self._run_branches(name, forks, group, self._sample_priorities(stream, ids, pilots))
        counts = [
            tolerance.allocate_probes(n, branches, config.tolerance, config.has_lattice_gain)
            for n in range(pilots + 1)
        ]
        return np.array(counts)[(ended.status == Status.UP).reshape(-1, pilots).sum(axis=1)]

    def _run_branches(
        self, name: str, branches: EnvState, group: np.ndarray, priorities: np.ndarray
    ) -> BranchOutcomes:
        """Return the outcome of each branch. Merging starts after the probe has ended."""
        robot, config, checkpointer = self.runner.robot, self.config, self.checkpointer
        bounds = None if config.full_horizon else self.plan.steady_state
        kick_s = config.conditions.get_range("kick_s")[1] if config.conditions else 0.0
        interval, horizon = robot.to_steps(_CHECK_EVERY_S), robot.to_steps(config.horizon_s)
        start = interval + round((config.kind.duration_s or kick_s) / robot.control_s)
        checks = range(start, horizon - interval, interval) if bounds else range(0)
        report = checkpointer.report

        def run_segment(states: EnvState, index: int) -> EnvState:
            if checks:  # estimate the remaining work from the remaining branches
                remaining = len(states.step) * (1 - index / len(checks) / 2) / len(group)
                checkpointer.report = lambda _: report(1 - remaining)
            is_last = index == len(checks)
            return checkpointer.run(f"{name}-{index}", self.runner, states, outcomes_only=is_last)

        def is_steady(states: EnvState) -> np.ndarray:
            assert bounds is not None
            return bounds.contains_posture(self.runner.compute_postures(states))

        outcomes = run_merging(branches, group, priorities, checks, run_segment, is_steady)
        checkpointer.report = report
        return outcomes
