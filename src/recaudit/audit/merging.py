"""Stop simulating branches that have returned to steady state, without biasing any score.

At each check, the steady branches of a group form pairs. One of each pair stopped and inherits the
other's outcome. A branch continues with probability proportional to its weight, which preserves the
expected survivor count: Monte Carlo Russian roulette, with integer weights of constant sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from recaudit.arrays import select_rows
from recaudit.env.state import EnvState

_MAX_MERGE_WEIGHT = 16
"""Maximum branches that one represents, which bounds the effect of a late fall on a score."""


class BranchOutcomes(NamedTuple):
    status: Int[np.ndarray, " branches"]
    steps: Int[np.ndarray, " branches"]
    """From the start to the fall or the horizon."""
    merged: Bool[np.ndarray, " branches"]
    """Whether the outcome was inherited from another branch."""


def run_merging(
    env_states: EnvState,
    group: Int[np.ndarray, " branches"],
    merge_priorities: Float[np.ndarray, " branches"],
    checks: range,
    advance: Callable[[EnvState, int], EnvState],
    is_steady: Callable[[EnvState], Bool[np.ndarray, " rows"]],
) -> BranchOutcomes:
    """Run a batch to its end, merging steady-state branches.

    Args:
        env_states: The branches, all with the same index of remaining steps.
        group: Only branches of the same group merge.
        merge_priorities: Independent uniform samples. The lower of a pair continues, so a branch
            of weight w holds the minimum of w samples and continues in proportion to w.
        checks: Step counts after which to merge.
        advance: Runs a batch to its `end_step`, given the index of the check.
        is_steady: Returns the mask of rows in steady state.
    """
    first, last = np.array(env_states.step), np.array(env_states.end_step)
    status, steps = np.array(env_states.status), np.zeros_like(first)
    leader, weight = np.arange(len(first)), np.ones(len(first), int)
    rows = np.flatnonzero(env_states.is_active)
    env_states = select_rows(env_states, rows)
    for index, check in enumerate([*checks, int((last - first).max())]):
        if not len(rows):
            break
        env_states = advance(env_states.with_end_step(first[rows] + check), index)
        status[rows], steps[rows] = env_states.status, env_states.step - first[rows]
        is_running = np.array(env_states.is_up)
        if index < len(checks):
            can_merge = is_running & (2 * weight[rows] <= _MAX_MERGE_WEIGHT)
            steady = rows[can_merge & is_steady(env_states)]
            kept, stopped = _make_pairs(steady, group, weight, merge_priorities)
            leader[stopped] = kept
            weight[kept] += weight[stopped]
            is_running &= leader[rows] == rows
        rows, env_states = rows[is_running], select_rows(env_states, is_running)
    while (leader != leader[leader]).any():
        leader = leader[leader]
    return BranchOutcomes(status[leader], steps[leader], leader != np.arange(len(leader)))


def _make_pairs(
    rows: np.ndarray, group: np.ndarray, weight: np.ndarray, merge_priorities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair `rows` by weight within each group. Return the kept rows and the stopped rows."""
    rows = rows[np.lexsort((weight[rows], group[rows]))]
    rank = np.arange(len(rows)) - np.searchsorted(group[rows], group[rows])
    second = np.flatnonzero(rank % 2)
    a, b = rows[second - 1], rows[second]
    is_lower = merge_priorities[a] < merge_priorities[b]
    return np.where(is_lower, a, b), np.where(is_lower, b, a)
