"""Reduce a policy's falls with `run` or `harden`, and compare with plain fine-tuning for as many steps.

Each directory under build/falls resumes, but its step count is valid only after a single invocation.

    python benchmarks/falls.py run build/zoo/booster_t1
    python benchmarks/falls.py harden models/humanoid/walker --budget 10
    python benchmarks/falls.py control build/falls/harden-walker
    python benchmarks/falls.py plain-loop build/falls/harden-walker
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from meter import measure_physics
from plain_loop import survivors

import recaudit
from recaudit import CompareConfig, HardenConfig, RunConfig
from recaudit.cli.terminal import print_status, show_progress
from recaudit.evaluate.compare import Comparison
from recaudit.report import tables
from recaudit.stats import Paired
from recaudit.store.runs import open_run
from recaudit.train.config import ShapedConfig
from zoo import format_rate_comparison

WORK_DIRECTORY = Path("build/falls")
SEED = 2027
STEP_COUNT_FILE = "simulated-steps.json"
PLAIN_EPISODES = 1500


def run_workflow(name: str, policy: Path, budget: float | None, seed: int) -> None:
    """Run `run` or `harden`. Count all steps before the final evaluation, including calibration and audits."""
    workflows: dict[str, tuple[Callable[..., Any], Any]] = {
        "run": (recaudit.run_pipeline, RunConfig),
        "harden": (recaudit.harden_policy, HardenConfig),
    }
    function, config_class = workflows[name]
    config = config_class(seed=seed, budget_minutes=budget or config_class.budget_minutes)
    out, counts = WORK_DIRECTORY / f"{name}-{policy.name}", []
    with measure_physics() as meter, show_progress() as progress:

        def record_progress(task: str, done: float = 0, total: float = 0, note: str = "") -> None:
            if task.startswith(("switch-eval", "judgement")):
                counts.append(meter.steps)
            progress(task, done, total, note)

        result = function(
            policy,
            config,
            out=out,
            progress=record_progress,
            planned=lambda plan: print_status(str(plan)),
        )
    if counts and not (out / STEP_COUNT_FILE).is_file():
        (out / STEP_COUNT_FILE).write_text(json.dumps(counts[0]))
    if name == "run":
        for label, each in result.configurations.items():
            print(
                label,
                tables.format_survival(each),
                tables.format_rate(each.undisturbed_recovery, 2),
            )
    else:
        print(result.verdict)
    print(f"{result.seconds / 60:.1f} min")


def run_control(directory: Path, trained_for: Path | None) -> None:
    """Fine-tune on harder pushes without an audit, and evaluate on the workflow's final episodes.

    With `trained_for`, reuse that workflow's control, which must have at least as many steps.
    """
    source = trained_for or directory
    steps, required_steps = (
        json.loads((each / STEP_COUNT_FILE).read_text()) for each in (source, directory)
    )
    if steps < required_steps:
        raise SystemExit(
            f"The control of {source} has {steps:,} steps, and needs {required_steps:,}."
        )
    audit, monitor, _, _ = _get_workflow_layout(source)
    _, _, evaluation_directory, column = _get_workflow_layout(directory)
    final = json.loads((evaluation_directory / "summary.json").read_text())
    episodes = CompareConfig(**{key: final[key] for key in ("episodes", "push", "probe", "seed")})
    trained, compared = (each.with_name(f"{each.name}-control") for each in (source, directory))
    result = _fine_tune_and_compare(audit, monitor, steps, episodes, trained, compared)
    paired = Paired.from_outcomes(
        _load_survival(result.path, "b"), _load_survival(evaluation_directory, column)
    )
    gain = tables.format_points(paired.gain, paired.interval)
    print(f"The workflow simulated {required_steps:,} steps. Its gain over B: {gain}")


def _fine_tune_and_compare(
    audit: Path,
    monitor: Path | None,
    steps: int,
    episodes: CompareConfig,
    trained: Path,
    compared: Path,
) -> Comparison:
    """Fine-tune the policy of `audit` at the push sizes of `monitor`, and compare the two."""
    original, config = audit / "policy", ShapedConfig(steps=steps, weight=0, seed=SEED)
    with show_progress() as progress:
        plain = recaudit.train_shaped(
            original, monitor, config, out=trained / "policy", progress=progress
        )
        result = recaudit.compare_policies(
            original, plain.path, episodes, out=compared / "with-original", progress=progress
        )
    print(f"B is plain fine-tuning for {plain.steps:,} steps.")
    print(*tables.build_comparison_table(result).rows, sep="\n")
    return result


def _get_workflow_layout(directory: Path) -> tuple[Path, Path | None, Path, str]:
    """Return a workflow's first audit, own monitor, final evaluation and column in its episodes.csv."""
    if open_run(directory).kind == "run":
        return directory / "audit", directory / "monitor", directory / "evaluation", "switch"
    monitor = next(directory.glob("rounds/1/monitor"), None)
    return directory / "rounds/0/audit", monitor, directory / "judgement", "b"


def _load_survival(directory: Path, column: str) -> np.ndarray:
    return np.genfromtxt(directory / "episodes.csv", delimiter=",", names=True)[column] > 0


def compare_with_plain_loop(directory: Path) -> None:
    """Run the hardened ONNX file in the plain loop, and compare its survival with that from `harden`."""
    if not (summary := json.loads((directory / "summary.json").read_text()))["improved"]:
        raise SystemExit(summary["verdict"])
    comparison = open_run(directory / "judgement").read_result(Comparison)
    survived = survivors(directory, PLAIN_EPISODES, comparison.push, comparison.probe, seed=SEED)
    print(*format_rate_comparison(comparison.b.survival, survived, PLAIN_EPISODES), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=("run", "harden", "control", "plain-loop"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("--budget", type=float, help="minutes; default: the command's own")
    parser.add_argument("--seed", type=int, default=SEED, help="of `run` or `harden`")
    parser.add_argument("--trained-for", type=Path, help="a workflow whose control is reused")
    arguments = parser.parse_args()
    if arguments.step in ("run", "harden"):
        run_workflow(arguments.step, arguments.directory, arguments.budget, arguments.seed)
    elif arguments.step == "control":
        run_control(arguments.directory, arguments.trained_for)
    else:
        compare_with_plain_loop(arguments.directory)
