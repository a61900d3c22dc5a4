"""Rebuild the bundled models from scratch, run every experiment, and write docs/results.md.

Each stage has a directory under build/reproduce, so an interrupted invocation resumes.
Delete build/reproduce to start over.

Usage: python benchmarks/reproduce.py [SHAPING_SEEDS]
"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from machine import describe_machine, format_markdown_table

import recaudit
from recaudit import CompareConfig, RecoveryConfig, ShapedConfig, SwitchConfig, TrainConfig
from recaudit.cli.terminal import show_progress
from recaudit.report import tables
from recaudit.stats import compute_mean_interval

WORK_DIRECTORY, MODELS_DIRECTORY, PAGE = (
    Path("build/reproduce"),
    Path("models/humanoid"),
    Path("docs/results.md"),
)
TRAINING_SNAPSHOTS = 250_000
RECOVERY_STEPS = 20_000_000
SHAPING_SEEDS = 3
REPORTED = SwitchConfig(episodes=2000, seed=2027)
"""Nothing was tuned on this seed."""

_POLICY_FILES = (
    "policy.onnx",
    "policy.toml",
    "scene.xml",
    "critic.onnx",
    "curve.csv",
    "run.json",
    "summary.json",
)
_MONITOR_FILES = ("monitor.onnx", "fall-predictor.onnx", "held-out.csv", "run.json", "summary.json")


def run_stages(seeds: int) -> dict[str, Any]:
    """Run every stage that is not finished, and return all results by directory name."""
    results: dict[str, Any] = {}

    def run_stage(name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Path:
        print(name, flush=True)
        with show_progress() as progress:
            results[name] = function(*args, **options, out=WORK_DIRECTORY / name, progress=progress)
        return WORK_DIRECTORY / name

    walker = run_stage("walker", recaudit.train_walk, TrainConfig())
    training_set_config = replace(
        recaudit.TRAINING_SET, training_snapshots=TRAINING_SNAPSHOTS, seed=102
    )
    audit = run_stage("walker-set", recaudit.run_audit, walker, training_set_config)
    monitor = run_stage("monitor", recaudit.distill_monitor, [audit])
    recovery = run_stage(
        "recovery",
        recaudit.train_recovery,
        [audit],
        RecoveryConfig(steps=RECOVERY_STEPS, conditions=None),
    )
    sizes = {"push": results["walker-set"].push, "probe": results["walker-set"].probe}
    for seed in range(seeds):
        config = ShapedConfig(seed=seed, conditions=None)
        shaped = run_stage(f"shaped-{seed}", recaudit.train_shaped, walker, monitor, config)
        control = run_stage(
            f"fine-tuned-{seed}",
            recaudit.train_shaped,
            walker,
            monitor,
            replace(config, weight=0.0),
        )
        episodes = CompareConfig(episodes=1000, seed=REPORTED.seed + seed, **sizes)
        run_stage(f"shaping-{seed}", recaudit.compare_policies, control, shaped, episodes)

    # Seed 0 is bundled regardless of its result. It could exploit the walker's monitor, so it gets
    # a separate monitor with the same probe sizes.
    shaped, control = WORK_DIRECTORY / "shaped-0", WORK_DIRECTORY / "fine-tuned-0"
    push = (sizes["push"][0], 1.5 * sizes["push"][1])
    shaped_set_config = recaudit.AuditConfig(
        training_snapshots=40_000, push=push, probe=sizes["probe"], seed=101
    )
    shaped_monitor = run_stage(
        "shaped-monitor",
        recaudit.distill_monitor,
        [run_stage("shaped-set", recaudit.run_audit, shaped, shaped_set_config)],
    )
    models = {
        "monitor": monitor,
        "recovery": recovery,
        "shaped": shaped,
        "shaped_monitor": shaped_monitor,
        "control": control,
    }
    run_stage(
        "evaluation",
        recaudit.switch_eval,
        walker,
        replace(REPORTED, experiments=("all",)),
        **models,
    )
    run_stage("doubled", recaudit.switch_eval, walker, replace(REPORTED, scale=2.0), **models)
    return results


def install_models() -> None:
    """Copy the models, the calibration and each tau into `MODELS_DIRECTORY`."""
    directories = {
        "walker": ("walker", _POLICY_FILES),
        "recovery": ("recovery", _POLICY_FILES),
        "shaped": ("shaped-0", _POLICY_FILES),
        "fine-tuned": ("fine-tuned-0", _POLICY_FILES),
        "monitor": ("monitor", _MONITOR_FILES),
        "shaped/monitor": ("shaped-monitor", _MONITOR_FILES),
    }
    files = {
        f"{destination}/{name}": f"{source}/{name}"
        for destination, (source, names) in directories.items()
        for name in names
    }
    files |= {
        "walker/calibration.json": "walker-set/calibration.json",
        "monitor/tau.json": "evaluation/walker-tau.json",
        "shaped/monitor/tau.json": "evaluation/shaped-tau.json",
    }
    for destination, source in files.items():
        (MODELS_DIRECTORY / destination).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(WORK_DIRECTORY / source, MODELS_DIRECTORY / destination)


def write_page(results: dict[str, Any]) -> None:
    """Render docs/results.md. The template derives each verdict from its interval."""
    shaping = [result for name, result in results.items() if name.startswith("shaping-")]
    gains = np.array([each.gain for each in shaping])
    template = jinja2.Template(
        Path(__file__).with_name("results.md.j2").read_text(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    page = template.render(
        r=results,
        t=tables,
        table=lambda table: format_markdown_table(table.header, table.rows),
        shaping=shaping,
        shaping_gain=gains.mean(),
        shaping_interval=compute_mean_interval(gains) if len(gains) > 1 else None,
        machine=describe_machine(),
        minutes=sum(result.seconds for result in results.values()) / 60,
    )
    PAGE.write_text(page)


if __name__ == "__main__":
    stage_results = run_stages(int(sys.argv[1]) if sys.argv[1:] else SHAPING_SEEDS)
    install_models()
    write_page(stage_results)
    print(f"Wrote {MODELS_DIRECTORY} and {PAGE}")
