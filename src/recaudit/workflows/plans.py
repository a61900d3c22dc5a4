"""Size each stage to a time budget, from how fast the policy simulates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from recaudit.env.conditions import STRESSES
from recaudit.errors import RecauditError
from recaudit.evaluate.stress import STRESS_EPISODES
from recaudit.policy.directory import Policy
from recaudit.scenarios.walking import get_command_count
from recaudit.workflows.budget import USABLE_FRACTION
from recaudit.workflows.config import MAX_BUDGET_MINUTES, RunConfig

MAX_TRAINING_STEPS = 40_000_000
"""`run` stops training here even if budget remains."""
MAX_TEACHER_STEPS, MAX_STUDENT_STEPS = 20_000_000, 4_000_000
"""The limits of one round of `harden`. Any budget that then remains goes to another round."""
TEACHER_FRACTION = 0.7
"""Of the training time of a round that trains its teacher."""
_MIN_ROUND_STEPS = 5_000_000
"""With time for fewer training steps, no further round starts."""

# Costs in control steps at 50 Hz, as measured on the bundled walker and published policies.
_WALK, _BRANCH, _TRAINING_SNAPSHOT, _TRACKING = 210, 60, 105, 200
_EPISODE = _WALK + 165
_CALIBRATION, _TAU_TUNING, _UNPERTURBED_ROLLOUTS = 200_000, 650_000, 100_000
_TRAINING_OVERHEAD = 80_000
"""Selecting the physics timestep, and the walk test."""
_SWEEP_EPISODE = 2 * len(STRESSES) * _EPISODE
"""One episode under every condition, in both configurations."""

_AUDIT_SPEED, _GUARD_SPEED, _LEARNING_SPEED = 0.85, 0.7, 0.6
"""The throughput of each kind of work, as a fraction of that of plain walking."""
_COMPILE_S, _DISTILL_S, _REPORT_S = 5.0, 10.0, 5.0
_MIN_TRAINING_S = 15.0
_MAX_SWEEP_FRACTION = 0.13
"""The sweep over conditions is skipped if it needs this fraction of the budget or more."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The stage sizes of a workflow, and their estimated durations."""

    steps_per_second: float
    snapshots: int
    training_snapshots: int
    episodes: int
    across_conditions: bool
    seconds: dict[str, float]
    """By stage. For `harden`, `train` is all learning, and the others are one round's fixed costs."""
    learning_s: float
    """The part of the training stage in which the policy learns."""


class _Allocation(NamedTuple):
    """A `fraction` of the budget for items that each take `cost` control steps."""

    fraction: float
    cost: int
    min_count: int
    max_count: int

    def get_count(self, budget_steps: float) -> int:
        """Return the number of items that fit, rounded down to a multiple of 10 and clipped."""
        count = int(self.fraction * budget_steps / self.cost // 10 * 10)
        return min(max(count, self.min_count), self.max_count)


class _Costs(NamedTuple):
    """The control steps of the parts whose size depends on the budget."""

    snapshots: int
    training_set: int
    episodes: int
    sweep: int


type _Scheduler = Callable[[Plan, _Costs, float, float], tuple[dict[str, float], float]]
"""Maps a sized plan, its costs, the budget in seconds and the 50 Hz steps per second to
`Plan.seconds` and `Plan.learning_s`."""


def plan_run(policy: Policy, config: RunConfig, steps_per_second: float) -> Plan:
    """Return a plan that spends about a third of the budget on measurement, the rest on training."""
    allocations = (
        _Allocation(0.04, _WALK + 50 * _BRANCH, 10, 100),
        _Allocation(0.15, _TRAINING_SNAPSHOT, 1000, 120_000),
        _Allocation(0.05, 2 * _EPISODE, 100, 1000),
    )
    return _fit_plan(policy, config, steps_per_second, allocations, _schedule_run)


def plan_harden(
    policy: Policy, config: RunConfig, steps_per_second: float, has_guard: bool = False
) -> Plan:
    """Return a plan that spends most of the budget on training. `has_guard` skips the teacher."""
    allocations = (
        _Allocation(0.02, _EPISODE + 2 * _BRANCH, 100, 1000),
        _Allocation(0.1, _TRAINING_SNAPSHOT, 1000, 60_000),
        _Allocation(0.08, 2 * _EPISODE, 100, 2000),
    )
    schedule = partial(_schedule_harden, has_guard=has_guard)
    return _fit_plan(policy, config, steps_per_second, allocations, schedule)


def estimate_min_round_s(plan: Plan) -> float:
    """Return the time that a further round of `harden` and the final comparison need."""
    stages = ("training set", "teacher", "student", "audit", "judge")
    learning_s = _MIN_ROUND_STEPS / (_LEARNING_SPEED * plan.steps_per_second)
    return learning_s + sum(plan.seconds[stage] for stage in stages)


def _fit_plan(
    policy: Policy,
    config: RunConfig,
    steps_per_second: float,
    allocations: tuple[_Allocation, ...],
    schedule: _Scheduler,
) -> Plan:
    """Return the plan for `config.budget_minutes`, or raise an error with a sufficient budget.

    `allocations` are for snapshots, training snapshots and episodes, in that order.
    """
    rate = steps_per_second * policy.robot.control_s / 0.02

    def build_plan(minutes: float) -> Plan:
        budget_s = 60 * USABLE_FRACTION * minutes
        counts = [each.get_count(rate * budget_s) for each in allocations]
        snapshots, training_snapshots, episodes = counts
        sweep = min(episodes, STRESS_EPISODES) * _SWEEP_EPISODE
        plan = Plan(
            steps_per_second=steps_per_second,
            snapshots=snapshots,
            training_snapshots=training_snapshots,
            episodes=episodes,
            across_conditions=sweep < _MAX_SWEEP_FRACTION * (rate * budget_s),
            seconds={},
            learning_s=0.0,
        )
        steps = [count * each.cost for count, each in zip(counts, allocations, strict=True)]
        costs = _Costs._make([*steps, sweep * plan.across_conditions])
        seconds, learning_s = schedule(plan, costs, budget_s, rate)
        return replace(plan, seconds=seconds, learning_s=learning_s)

    # A fast machine completes all the training steps in less than `_MIN_TRAINING_S`.
    min_learning_s = min(_MIN_TRAINING_S, _estimate_max_learning_s(steps_per_second))
    if (plan := build_plan(config.budget_minutes)).learning_s >= min_learning_s:
        return plan
    # A downward scan, since `learning_s` is not monotonic: a larger budget can add the sweep.
    # The margin allows for a slightly different timing in the next run.
    sufficient_minutes, minutes = None, float(MAX_BUDGET_MINUTES)
    while (
        minutes > config.budget_minutes and build_plan(minutes / 1.2).learning_s >= min_learning_s
    ):
        sufficient_minutes, minutes = math.ceil(minutes), minutes / 1.02
    fix = (
        f"Give --budget {sufficient_minutes} or more."
        if sufficient_minutes
        else f"Use a faster machine or --engine: the maximum is {MAX_BUDGET_MINUTES:,} minutes."
    )
    raise RecauditError(
        f"A budget of {config.budget_minutes:g} minutes is too short for '{policy.name}' on this "
        f"machine, at {steps_per_second:,.0f} steps a second. {fix}"
    )


def _estimate_max_learning_s(steps_per_second: float) -> float:
    return MAX_TRAINING_STEPS / (_LEARNING_SPEED * steps_per_second)


def _estimate_distill_s(plan: Plan) -> float:
    return _DISTILL_S * min(1 + plan.training_snapshots / 20_000, 3)


def _schedule_run(
    plan: Plan, costs: _Costs, budget_s: float, rate: float
) -> tuple[dict[str, float], float]:
    evaluation_steps = _TAU_TUNING + _UNPERTURBED_ROLLOUTS + costs.episodes + costs.sweep
    seconds = {
        "check": _COMPILE_S,
        "audit": _COMPILE_S + (_CALIBRATION + costs.snapshots) / (_AUDIT_SPEED * rate),
        "training set": _COMPILE_S + costs.training_set / (_AUDIT_SPEED * rate),
        "distill": _estimate_distill_s(plan),
        "train recovery": 3 * _COMPILE_S + _TRAINING_OVERHEAD / rate,
        "switch-eval": 2 * _COMPILE_S + evaluation_steps / (_GUARD_SPEED * rate),
        "export and report": _REPORT_S,
    }
    remaining_s = budget_s - sum(seconds.values())
    learning_s = min(remaining_s, _estimate_max_learning_s(plan.steps_per_second))
    seconds["train recovery"] += learning_s
    return seconds, learning_s


def _schedule_harden(
    plan: Plan, costs: _Costs, budget_s: float, rate: float, has_guard: bool
) -> tuple[dict[str, float], float]:
    tracking_steps = 2 * get_command_count(plan.episodes) * _TRACKING
    audit_s = _COMPILE_S + (costs.snapshots + tracking_steps) / (_AUDIT_SPEED * rate)
    judge_steps = costs.episodes + tracking_steps + costs.sweep
    teacher = {
        "training set": _COMPILE_S + costs.training_set / (_AUDIT_SPEED * rate),
        "monitor": _estimate_distill_s(plan),
        "teacher": 3 * _COMPILE_S + _TRAINING_OVERHEAD / rate,
    }
    seconds = {
        "baseline": _COMPILE_S + _CALIBRATION / rate + audit_s,
        **teacher,
        "student": 2 * _COMPILE_S + (_TRAINING_OVERHEAD + tracking_steps) / rate,
        "audit": audit_s,
        "judge": 2 * _COMPILE_S + judge_steps / (_AUDIT_SPEED * rate) + _REPORT_S,
    }
    learning_s = budget_s - sum(seconds.values()) + has_guard * sum(teacher.values())
    return seconds | {"train": learning_s}, learning_s
