"""`recaudit compare`."""

import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from recaudit.engines.config import Compute
from recaudit.env.conditions import Conditions
from recaudit.env.protocol import Sizes, make_settings
from recaudit.env.state import Status
from recaudit.evaluate.comparison import (
    OUTDATED_RESULT,
    Comparison,
    Side,
    describe_narrowed_ranges,
    describe_physics_differences,
)
from recaudit.evaluate.config import CompareConfig
from recaudit.evaluate.matching import (
    apply_fall_rule,
    describe_fall_rule,
    find_narrowed_ranges,
    intersect_command_ranges,
    transfer_to_scene,
)
from recaudit.evaluate.physics import find_physics_differences
from recaudit.evaluate.runner import EvaluationAgent, EvaluationRunner
from recaudit.evaluate.stress import evaluate_conditions
from recaudit.evaluate.tracking import compare_tracking
from recaudit.policy.commands import VELOCITY_COMMANDS, fix_commands
from recaudit.policy.directory import Policy, PolicyLike, load_policy
from recaudit.progress import Progress, ignore_progress
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.calibration import load_or_calibrate
from recaudit.scenarios.episode_set import EpisodeSet, SharedClock, get_delay_steps
from recaudit.scenarios.sampling import select_command_ranges
from recaudit.scenarios.walking import (
    get_command_count,
    measure_velocity_errors,
    require_walking,
    run_walk_test,
    select_further_values,
)
from recaudit.stats import Paired, Rate
from recaudit.store.files import write_csv
from recaudit.store.runs import Run, begin_run


def compare_policies(
    a: PolicyLike,
    b: PolicyLike,
    config: CompareConfig = CompareConfig(),
    *,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> Comparison:
    """Run two policies through the same commands, push times and pushes, under one fall rule.

    Args:
        a: The reference. It sets the fall rule and the delay, and the push sizes unless `config`
            gives them.
        b: The candidate.
        config: The episodes.
        out: The result directory. The same call resumes an unfinished one.
        compute: The engine. Both policies run on the same one.
        progress: The progress callback.
    """
    policies = {"a": load_policy(a), "b": load_policy(b)}
    # `auto` falls back to the mujoco engine for both if their scenes resolve to different engines.
    if len({policy.resolve_compute(compute).engine for policy in policies.values()}) > 1:
        compute = replace(compute, engine="mujoco")
    compute = policies["a"].resolve_compute(compute)
    ranges = intersect_command_ranges(
        policies["a"], policies["b"], config.command, config.command_values
    )
    identities = {side: policy.identity for side, policy in policies.items()}
    settings = {**identities, **make_settings(config), "engine": compute.engine}
    if out is None:
        # The default directory is named by a hash of `settings`. This key keeps it apart from a
        # result that lacks the gate's measurements.
        settings["protocol"] = 2
    with begin_run(out, "comparison", settings, policies["b"].name) as run:
        if not run.finished:
            checkpointer = RolloutCheckpointer(run.path / "scratch")
            evaluator = EvaluationRunner(compute, config.kind, checkpointer, progress)
            run.write_summary(asdict(_run_comparison(run, policies, config, ranges, evaluator)))
            checkpointer.clear()
        result = run.read_result(Comparison)
    return result if result.tracking else replace(result, notes=(*result.notes, OUTDATED_RESULT))


def _run_comparison(
    run: Run,
    policies: dict[str, Policy],
    config: CompareConfig,
    ranges: dict[str, Sizes],
    evaluator: EvaluationRunner,
) -> Comparison:
    """Run the episodes. `ranges` is the overlap of the policies' command ranges."""
    start_time, first = time.monotonic(), policies["a"]
    second = apply_fall_rule(first, policies["b"])
    matched, clock = {"a": first, "b": second}, SharedClock.from_policies(first, second)
    physics_differences = find_physics_differences(first, second)
    narrowed_ranges = find_narrowed_ranges(first, second)
    compute, progress = evaluator.compute, evaluator.progress
    progress("Compiling")
    agents = {
        side: evaluator.create_agent(f"{side} {policy.fingerprint}", policy)
        for side, policy in matched.items()
    }
    require_walking(agents["a"].get_runner(), first.name, config.command_values)
    further_values = select_further_values(second, config.command_values)
    walk = run_walk_test(agents["b"].get_runner(), None, further_values)
    runner, given = HostRunner.from_policy(first, compute, config.kind), (config.push, config.probe)
    sizes = load_or_calibrate(first, runner, evaluator.checkpointer, progress, run.path, *given)
    episode_ranges = fix_commands(ranges, config.command, config.command_values)
    episode_set = EpisodeSet(
        episodes=config.episodes,
        push=sizes.push,
        probe=sizes.probe,
        seed=config.seed,
        commands=episode_ranges,
        conditions=config.conditions,
        clock=clock,
    )

    def measure_errors(agent: EvaluationAgent) -> np.ndarray:
        count, conditions = get_command_count(config.episodes), config.conditions
        own_ranges = select_command_ranges(agent.runner.env_spec, ranges)
        return measure_velocity_errors(
            agent.get_runner(), config.seed, conditions, count, own_ranges
        )

    sides, survived, errors = {}, {}, {}
    for side, agent in agents.items():
        evaluator.set_progress_label(f"Running {side.upper()}")
        end = evaluator.run_episodes(agent, episode_set).end
        survived[side] = end.is_up
        errors[side] = measure_errors(agent)
        sides[side] = Side(
            policy=policies[side].name,
            survival=Rate.from_outcomes(end.is_up),
            tracking_error=float(np.linalg.norm(errors[side][:, :2], axis=1).mean()),
            diverged_episodes=int(np.sum(end.status == Status.DIVERGED)),
        )
        # The copy of B has the fall rule of A, so `replay` applies the same one.
        matched[side].save(run.path / side)
    outcomes = {side: up.astype(np.int8) for side, up in survived.items()}
    write_csv(run.path / "episodes.csv", {"episode": np.arange(config.episodes), **outcomes})
    paired = Paired.from_outcomes(survived["a"], survived["b"])
    stressed = {}
    if config.across_conditions:
        stressed = evaluate_conditions(evaluator, agents["a"], agents["b"], episode_set)
    axis_ranges = tuple(ranges[name] for name in VELOCITY_COMMANDS)
    tracking, tracking_in_a_scene = compare_tracking(errors["a"], errors["b"], axis_ranges), {}
    needs_transfer = physics_differences and any(each.regressed for each in tracking.values())
    if needs_transfer and (transferred := transfer_to_scene(first, second)):
        progress("Measuring B's tracking in A's scene")
        transferred_errors = measure_errors(evaluator.create_agent("b in scene a", transferred))
        tracking_in_a_scene = compare_tracking(errors["a"], transferred_errors, axis_ranges)
    notes = [] if walk.walks else [f"B fails the walk test: {walk.describe().removesuffix('.')}."]
    if narrowed_ranges:
        notes.append(describe_narrowed_ranges(narrowed_ranges))
    notes += [
        f"Only B has the command {name}, so only B's episodes use it: {low:g} to {high:g}."
        for name, (low, high) in episode_ranges.items()
        if name not in first.description.commands.ranges
    ]
    if physics_differences:
        notes.append(describe_physics_differences(physics_differences))
    notes += _describe_matching(first, policies["b"], second, clock)
    findings_a, findings_b = first.robot.findings, second.robot.findings
    notes += [finding if finding in findings_b else f"A: {finding}" for finding in findings_a]
    notes += [f"B: {finding}" for finding in findings_b if finding not in findings_a]
    return Comparison(
        path=run.path,
        **sides,
        gain=paired.gain,
        gain_interval=paired.interval,
        p_value=paired.p_value,
        only_a_survived=paired.lost,
        only_b_survived=paired.saved,
        episodes=config.episodes,
        push=sizes.push,
        probe=sizes.probe,
        unit=config.kind.unit,
        pushes=config.kind.describe(first.robot.model.body(first.robot.base).name),
        conditions=(config.conditions or Conditions()).describe(),
        across_conditions=stressed,
        command_ranges=tuple(episode_ranges[name] for name in VELOCITY_COMMANDS),
        further_command_ranges=dict(list(episode_ranges.items())[3:]),
        b_walks=walk.walks,
        b_walk_test=walk.describe(),
        tracking=tracking,
        tracking_in_a_scene=tracking_in_a_scene,
        narrowed_ranges=narrowed_ranges,
        physics_differences=physics_differences,
        fall_rule=describe_fall_rule(first),
        delay_s=get_delay_steps(first, clock) * first.robot.control_s,
        notes=tuple(notes),
        engine=compute.engine,
        seed=config.seed,
        seconds=time.monotonic() - start_time,
    )


def _describe_matching(
    a: Policy, original_b: Policy, judged_b: Policy, clock: SharedClock | None
) -> list[str]:
    """Return a note for each of B's own settings that the comparison overrides."""
    notes = []
    rule_a, original_rule, judged_rule = map(describe_fall_rule, (a, original_b, judged_b))
    if judged_rule != rule_a:
        notes.append(
            f"B is another robot, and starts below A's fall height. A's fall rule ({rule_a}) is "
            f"scaled to B's start height: {judged_rule}."
        )
    elif original_rule != rule_a:
        notes.append(f"A's fall rule ({rule_a}) judges both, and replaces B's ({original_rule}).")
    if clock is not None:
        periods = [policy.robot.control_s for policy in (a, judged_b)]
        delays = [get_delay_steps(each, clock) * each.robot.control_s for each in (a, judged_b)]
        notes.append(
            "The control period is {:g} s in A and {:g} s in B. Push times are matched in seconds, "
            "and the delay to the probe is {:g} s in A and {:g} s in B.".format(*periods, *delays)
        )
    return notes
