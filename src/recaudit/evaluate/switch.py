"""`recaudit switch-eval`."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from recaudit.engines.config import Compute
from recaudit.engines.factory import resolve_compute
from recaudit.env.conditions import Conditions
from recaudit.env.protocol import PushKind, check_kind, make_settings
from recaudit.env.state import Status
from recaudit.errors import RecauditError
from recaudit.evaluate.config import SwitchConfig
from recaudit.evaluate.controls import create_control_agents
from recaudit.evaluate.costs import measure_configuration
from recaudit.evaluate.models import EvaluationModels, load_models
from recaudit.evaluate.results import MonitorVerdicts, Survival, SwitchResult
from recaudit.evaluate.runner import EpisodeResults, EvaluationAgent, EvaluationRunner
from recaudit.evaluate.stress import evaluate_conditions
from recaudit.evaluate.sweeps import sweep_sizes, sweep_tau
from recaudit.evaluate.tuning import load_or_choose_tau
from recaudit.guard.controller import Signal, get_stateless_refusal
from recaudit.guard.monitor import Monitor
from recaudit.guard.rule import SwitchingRule
from recaudit.policy.commands import fix_commands
from recaudit.policy.directory import Policy, PolicyLike
from recaudit.progress import Progress, ignore_progress
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.scenarios.walking import require_walking
from recaudit.stats import Rate
from recaudit.store.files import write_csv
from recaudit.store.runs import Run, begin_run

RANDOM_GAP_S = (0.1, 2.0)


def switch_eval(
    policy: PolicyLike = None,
    config: SwitchConfig = SwitchConfig(),
    *,
    monitor: Path | str | None = None,
    recovery: PolicyLike = None,
    shaped: PolicyLike = None,
    shaped_monitor: Path | str | None = None,
    control: PolicyLike = None,
    use_bundled: bool = True,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> SwitchResult:
    """Run a walker with and without its guard on matched episodes.

    For the bundled walker, the monitor and the other policies default to the bundled ones.

    Args:
        policy: The walker.
        config: The episodes, the guard's rule and any further experiments.
        monitor: The walker's monitor directory.
        recovery: The policy that takes over on red.
        shaped: A shaped walker, which adds the configurations `shaped` and `shaped+switch`.
        shaped_monitor: Its own monitor. Default: `monitor/` in its directory, or else the walker's.
        control: The walker fine-tuned without shaping, for the `controls` experiment.
        use_bundled: Whether the bundled walker takes what is not given from the bundled models.
        out: The result directory. The same call resumes an unfinished one.
        compute: The engine.
        progress: The progress callback.
    """
    models = load_models(policy, monitor, recovery, shaped, shaped_monitor, control, use_bundled)
    refusal = config.stateless and get_stateless_refusal(models.walker, models.monitor.network)
    if refusal:
        raise RecauditError(refusal)
    kind = PushKind(**models.monitor.run.settings["kind"])
    check_kind(kind, config.conditions)
    compute = resolve_compute(compute, models.walker.robot.model)
    settings = {**models.get_identities(), **make_settings(config), "engine": compute.engine}
    with begin_run(out, "evaluation", settings, models.walker.name) as run:
        if not run.finished:
            progress("Compiling")
            checkpointer = RolloutCheckpointer(run.path / "scratch")
            evaluator = EvaluationRunner(compute, kind, checkpointer, progress)
            result = _run_evaluation(run, models, config, evaluator)
            models.save(run.path)
            run.write_summary(asdict(result))
            checkpointer.clear()
        return run.read_result(SwitchResult)


def _run_evaluation(
    run: Run, models: EvaluationModels, config: SwitchConfig, evaluator: EvaluationRunner
) -> SwitchResult:
    """Run every configuration and the requested experiments, and write `episodes.csv`."""
    start_time, robot, cap = time.monotonic(), models.walker.robot, config.needless_cap
    push, probe = (tuple(models.monitor.run.settings[key]) for key in ("push", "probe"))
    tuning = EpisodeSet(episodes=config.episodes, push=push, probe=probe, seed=config.seed)
    episode_set = replace(
        tuning,
        commands=fix_commands(
            models.walker.description.commands.ranges, config.command, config.command_values
        ),
        push=config.push or push,
        probe=config.probe or probe,
        conditions=config.conditions,
    ).scale_sizes(config.scale)

    def create_agents(role: str, walker: Policy, monitor: Monitor) -> tuple[EvaluationAgent, ...]:
        """Return the unguarded and the guarded agent of `walker`."""
        policies = walker, models.recovery
        agent = evaluator.create_agent(role, *policies, Signal.from_monitor(monitor.network))
        require_walking(agent.get_runner(), walker.name, config.command_values)
        if (tau := config.tau) is None:
            copy = run.path / f"{role}-tau.json"
            tau = load_or_choose_tau(evaluator, agent, monitor, policies, tuning, cap, copy)
        rule = SwitchingRule.from_settings(tau, config.check_at, config.stateless)
        return agent, agent.with_rule(rule)

    unguarded, guarded = create_agents("walker", models.walker, models.monitor)
    main, notes = {"baseline": unguarded, "switch": guarded}, list(robot.findings)
    if models.shaped is not None:
        monitor = models.shaped_monitor or models.monitor
        main["shaped"], main["shaped+switch"] = create_agents("shaped", models.shaped, monitor)
        if models.shaped_monitor is None:
            notes.append(
                "The shaped walker has no monitor of its own. It ran with one that it may exploit."
            )
    agents, results = dict(main), _run_agents(evaluator, main, episode_set)
    if "controls" in config.experiments:
        controls = create_control_agents(evaluator, models, guarded, results["switch"], tuning, cap)
        agents |= controls
        results |= _run_agents(evaluator, controls, episode_set)
    survived = {name: each.survived for name, each in results.items()}
    baseline = survived["baseline"]
    evaluator.set_progress_label("Running baseline")
    upright = evaluator.run_episodes(unguarded, replace(episode_set, probe=(0.0, 0.0))).survived
    columns = {
        name: up.astype(np.int8) for name, up in {"still_upright": upright, **survived}.items()
    }
    write_csv(run.path / "episodes.csv", {"episode": np.arange(config.episodes), **columns})

    evaluator.set_progress_label("Measuring costs")
    measure = partial(measure_configuration, evaluator, walk_on="walk-on" in config.experiments)
    configurations = {
        name: measure(agent, episode_set, results[name], baseline) for name, agent in agents.items()
    }
    notes += [
        f"Undisturbed, {name} spends more of its time in recovery than the cap of {cap:.1%}. "
        "A monitor from more training snapshots raises fewer false alarms."
        for name in main
        if configurations[name].undisturbed_recovery_share > cap
    ]
    random_gap, stressed, sizes = {}, {}, {}
    if "gap" in config.experiments:
        gap_results = _run_agents(evaluator, main, replace(episode_set, gap_s=RANDOM_GAP_S))
        for name, each in gap_results.items():
            random_gap[name] = Survival.from_outcomes(
                each.survived, gap_results["baseline"].survived
            )
    if "conditions" in config.experiments:
        stressed = evaluate_conditions(evaluator, unguarded, guarded, episode_set)
    evaluator.set_progress_label("Sweeping")
    if "sizes" in config.experiments:
        sizes = {name: sweep_sizes(evaluator, agent, episode_set) for name, agent in main.items()}
    red = results["baseline"].end.memory.signal_at_probe > guarded.rule.tau
    green_survival, red_survival = (Rate.from_outcomes(baseline[rows]) for rows in (~red, red))
    return SwitchResult(
        path=run.path,
        policy=models.walker.name,
        episodes=episode_set.episodes,
        push=episode_set.push,
        probe=episode_set.probe,
        unit=evaluator.kind.unit,
        pushes=evaluator.kind.describe(robot.model.body(robot.base).name),
        conditions=(config.conditions or Conditions()).describe(),
        configurations=configurations,
        against_switch={
            name: Survival.from_outcomes(up, survived["switch"])
            for name, up in survived.items()
            if name not in ("baseline", "switch")
        },
        still_upright={
            name: Survival.from_outcomes(up[upright], baseline[upright])
            for name, up in survived.items()
        },
        verdicts=MonitorVerdicts(guarded.rule.tau, green_survival, red_survival),
        random_gap=random_gap,
        sizes=sizes,
        tau_sweep=sweep_tau(evaluator, guarded, episode_set) if "tau" in config.experiments else (),
        across_conditions=stressed,
        diverged_episodes=sum(
            int(np.sum(r.end.status == Status.DIVERGED)) for r in results.values()
        ),
        notes=tuple(notes),
        engine=run.settings["engine"],
        seed=config.seed,
        seconds=time.monotonic() - start_time,
    )


def _run_agents(
    evaluator: EvaluationRunner, agents: dict[str, EvaluationAgent], episode_set: EpisodeSet
) -> dict[str, EpisodeResults]:
    results = {}
    for name, agent in agents.items():
        evaluator.set_progress_label(f"Running {name}")
        results[name] = evaluator.run_episodes(agent, episode_set)
    return results
