"""`make bench`: time recaudit against the baseline loops, and write docs/speed.md.

Keep the machine otherwise idle. Each section's figures are stored under build/bench, so an interrupted
invocation resumes. Delete build/bench to measure again.

Usage, after `make zoo`: python benchmarks/speed.py [POLICY...]
"""

import json
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np
from machine import describe_machine, format_markdown_table
from meter import measure_physics
from mujoco.batch import Batch
from timing import time_cli, time_python

import recaudit
from recaudit import AuditConfig, AuditFolder, Compute
from recaudit.arrays import concatenate_batches, select_rows
from recaudit.cli.terminal import show_progress
from recaudit.engines.mujoco_batch import count_usable_cores
from recaudit.records.audit import Records
from recaudit.rollout.runner import HostRunner
from recaudit.stats import compute_bootstrap_interval, compute_mean_interval
from recaudit.store.paths import get_bundled_path

BENCHMARKS_DIRECTORY, WORK_DIRECTORY, PAGE = (
    Path(__file__).parent,
    Path("build/bench"),
    Path("docs/speed.md"),
)
SEED = 4100
"""Nothing was tuned on this seed."""
TOLERANCE, TOLERANCE_SNAPSHOTS = 0.01, 24
BASELINE_SNAPSHOTS = 30
LARGE_SNAPSHOTS, BIAS_SNAPSHOTS, REFERENCE_BRANCHES = 1000, 300, 200


def load_or_measure(name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
    """Return the figures stored under `name`, or call `measure` in an empty directory and store them."""
    path = WORK_DIRECTORY / f"{name}.json"
    if not path.is_file():
        print(name, file=sys.stderr, flush=True)
        shutil.rmtree(WORK_DIRECTORY / name, ignore_errors=True)
        (WORK_DIRECTORY / name).mkdir(parents=True)
        path.write_text(json.dumps(measure(WORK_DIRECTORY / name, *arguments)))
    return json.loads(path.read_text())


def load_records(path: Path) -> Records:
    return concatenate_batches(list(AuditFolder.open(path).records()))


def get_size_options(policy: Path, out: Path) -> list[object]:
    """Return the calibrated sizes as CLI options, so that no timing includes calibration."""
    result = recaudit.run_audit(policy, AuditConfig(snapshots=1, branches=1), out=out / "sizes")
    return ["--push", *result.push, "--probe", *result.probe]


def benchmark_policy(out: Path, policy: Path) -> dict[str, Any]:
    """Time the default audit of `policy` and one with a tolerance, against the plain loop."""
    sizes, cache = get_size_options(policy, out), out / "cache"

    def time_audit(name: str, *options: object) -> float:
        arguments = ("audit", policy, *sizes, "--seed", SEED, "--out", out / name, *options)
        return time_cli(*arguments, cache=cache).seconds

    small = ("--snapshots", 10, "--branches", 10)
    figures: dict[str, Any] = {
        "cold": time_audit("cold", *small),
        "warm": time_audit("warm", *small),
        "cli": time_audit("default"),
    }
    plain = time_python(
        BENCHMARKS_DIRECTORY / "plain_audit.py", policy, *sizes, "--snapshots", BASELINE_SNAPSHOTS
    ).json
    figures["plain_rate"] = plain["control_steps"] / plain["simulating_seconds"]
    figures["plain_start"] = plain["seconds"] - plain["simulating_seconds"]

    def time_rescore(name: str, seed: int, **changes: Any) -> float:
        start_time = time.perf_counter()
        recaudit.rescore_audit(out / "default", {"seed": seed, **changes}, out=out / name)
        return time.perf_counter() - start_time

    time_rescore("again", SEED + 1)
    with measure_physics() as meter:
        figures["api"] = time_rescore("third", SEED + 2)
    figures["in_physics"] = meter.physics_s / count_usable_cores() / figures["api"]
    runs = [load_records(out / name) for name in ("default", "again", "third")]
    figures["default"] = compare_with_plain_loop(runs, figures["cli"], figures)

    tolerance_settings = {"tolerance": TOLERANCE, "snapshots": TOLERANCE_SNAPSHOTS}
    seconds = time_audit(
        "tolerance", *(x for key, value in tolerance_settings.items() for x in (f"--{key}", value))
    )
    time_rescore("tolerance-again", SEED + 1, **tolerance_settings)
    runs = [load_records(out / name) for name in ("tolerance", "tolerance-again")]
    figures["tolerance"] = compare_with_plain_loop(runs, seconds, figures)
    return figures


def compare_with_plain_loop(
    runs: list[Records], seconds: float, plain: dict[str, Any]
) -> dict[str, Any]:
    """Estimate the time that the plain loop needs to reach the error of `runs`, which have equal snapshots.

    One independent branch has the variance p(1 - p). The time is the step count of these snapshots,
    with each branch run to its fall or horizon, divided by the plain loop's measured rate.
    """
    scores = np.array([run.score for run in runs])
    variance, mean = scores.var(axis=0, ddof=1), scores.mean(axis=0)
    branch_variance = mean * (1 - mean) + variance / len(runs)
    branch_steps, walk_steps = (
        runs[0].steps.mean(axis=1).sum(),
        runs[0].snapshots.env_state.step.sum(),
    )

    def estimate_plain_seconds(branches: float) -> float:
        return plain["plain_start"] + (walk_steps + branches * branch_steps) / plain["plain_rate"]

    def compute_equivalent_branches(rows: Any) -> float | None:
        return branch_variance[rows].sum() / variance[rows].sum() if variance[rows].any() else None

    equivalent_branches, interval = (
        compute_equivalent_branches(slice(None)),
        compute_bootstrap_interval(compute_equivalent_branches, len(mean)),
    )
    if equivalent_branches is None or interval is None:
        raise SystemExit(
            f"The {len(mean)} scores do not vary between runs, so their error is undefined."
        )
    return {
        "seconds": seconds,
        "error": float(np.sqrt(variance.mean())),
        "worth": equivalent_branches,
        "plain_50": estimate_plain_seconds(50),
        "plain_seconds": estimate_plain_seconds(equivalent_branches),
        "sooner": estimate_plain_seconds(equivalent_branches) / seconds,
        "sooner_interval": [estimate_plain_seconds(end) / seconds for end in interval],
    }


def benchmark_mjx_loop(out: Path, policy: Path) -> dict[str, float]:
    """Time the MJX baseline. It is much slower on a CPU, so it uses a smaller audit there."""
    # 200 environments can hang on 2 cores, so a CPU uses 64, as recaudit's `mjx` engine does.
    snapshots, branches = (4, 16) if jax.default_backend() == "cpu" else (1000, 50)
    loop = time_python(
        BENCHMARKS_DIRECTORY / "mjx_audit.py",
        policy,
        *get_size_options(policy, out),
        "--snapshots",
        snapshots,
        "--branches",
        branches,
    ).json
    return {
        "rate": loop["control_steps"] / loop["simulating_seconds"],
        "compile": loop["compile_seconds"],
    }


def benchmark_large_audit(out: Path) -> dict[str, float]:
    """Time a large audit of the bundled walker, against `Batch.step` alone on the same states."""
    config, compute = AuditConfig(snapshots=LARGE_SNAPSHOTS, seed=SEED), Compute(engine="mujoco")
    start_time = time.perf_counter()
    with measure_physics() as meter:
        result = recaudit.run_audit(None, config, out=out / "audit", compute=compute)
    seconds, walker = time.perf_counter() - start_time, recaudit.load_policy()
    env_states = load_records(result.path).snapshots.env_state
    env_states = select_rows(env_states, env_states.is_up)
    runner, bare_s, bare_steps = HostRunner.from_policy(walker, compute), 0.0, 0
    batch = Batch(walker.robot.model, len(env_states.step), count_usable_cores())
    for _ in range(50):  # 1 s of states, each with its joint targets
        after = runner.run(env_states.with_end_step(env_states.step + 1))
        batch.qpos, batch.qvel, batch.qacc_warmstart = (env_states.physics[i] for i in (0, 1, 3))
        batch.ctrl[:, walker.robot.actuators.ids] = after.target
        start_time = time.perf_counter()
        batch.step(env_states.is_up, walker.robot.substeps)
        bare_s, bare_steps = (
            bare_s + time.perf_counter() - start_time,
            bare_steps + int(env_states.is_up.sum()),
        )
        env_states = after
    return {
        "seconds": seconds,
        "rate": meter.steps / seconds,
        "bare_rate": bare_steps / bare_s,
        "in_physics": meter.physics_s / count_usable_cores() / seconds,
    }


def measure_bias(out: Path) -> list[list[str]]:
    """Compare each variance reduction with full-horizon branches, by score range in a separate audit."""
    source = WORK_DIRECTORY / "large" / "audit"

    def compute_scores(name: str, seed: int, **changes: Any) -> np.ndarray:
        changes |= {"snapshots": BIAS_SNAPSHOTS, "seed": SEED + seed}
        return load_records(recaudit.rescore_audit(source, changes, out=out / name).path).score

    tercile = np.digitize(load_records(source).score[:BIAS_SNAPSHOTS], (1 / 3, 2 / 3))
    reference = compute_scores(
        "reference", 1, sampling="random", full_horizon=True, branches=REFERENCE_BRANCHES
    )
    default = compute_scores("default", 2)
    gaps = {
        "Merging alone, on the same probes": default - compute_scores("full", 2, full_horizon=True),
        "The default: lattice and merging": default - reference,
        "`--tolerance 0.02`": compute_scores("tolerance", 3, tolerance=0.02) - reference,
    }
    return [
        ["Snapshots", *(str(np.sum(tercile == index)) for index in range(3))],
        *(
            [
                name,
                *(
                    "{:+.4f} ({:+.4f} to {:+.4f})".format(part.mean(), *compute_mean_interval(part))
                    for part in (gap[tercile == index] for index in range(3))
                ),
            ]
            for name, gap in gaps.items()
        ),
    ]


def time_commands(out: Path) -> list[list[str]]:
    """Time every other command once on the bundled models."""
    walker, audit = get_bundled_path("walker"), WORK_DIRECTORY / "large" / "audit"
    lines = {
        "--help": (),
        "check": (walker,),
        "import": (walker / "policy.onnx", walker / "scene.xml", walker / "policy.toml"),
        "audit --snapshots 50 --training-snapshots 10000": (),
        "distill": (out / "3",),
        "train walk --steps 200000": (),
        "train recovery --steps 200000": (out / "3",),
        "train shaped --steps 200000": (),
        "switch-eval": (),
        "compare": (walker, get_bundled_path("shaped")),
        "report": (audit,),
        "replay": (audit,),
        "export": (),
        "run --estimate": (),
    }
    rows = []
    for number, (line, inputs) in enumerate(lines.items()):
        writes = line not in ("--help", "check", "run --estimate")
        target = out / (f"{number}.mp4" if line == "replay" else str(number))
        timing = time_cli(*line.split(), *inputs, *(("--out", target) if writes else ()))
        rows.append([f"`recaudit {line}`", f"{timing.seconds:.1f}"])
    return rows


if __name__ == "__main__":
    policies = [Path(path) for path in sys.argv[1:]] or [
        get_bundled_path("walker"),
        *sorted(Path("build/zoo").iterdir()),
    ]
    with show_progress():  # enables the compilation cache
        figures = {
            "races": {
                policy.name: load_or_measure(policy.name, benchmark_policy, policy)
                for policy in policies
            },
            "large": load_or_measure("large", benchmark_large_audit),
            "bias": load_or_measure("bias", measure_bias),
            "commands": load_or_measure("commands", time_commands),
            "mjx": load_or_measure("mjx", benchmark_mjx_loop, policies[0]),
        }
    template = jinja2.Template(
        (BENCHMARKS_DIRECTORY / "speed.md.j2").read_text(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    constants = {name: value for name, value in globals().items() if name.isupper()}
    PAGE.write_text(
        template.render(
            **figures, **constants, machine=describe_machine(), table=format_markdown_table
        )
    )
    print(f"Wrote {PAGE}")
