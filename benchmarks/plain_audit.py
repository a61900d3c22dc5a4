"""The audit in plain MuJoCo and ONNX Runtime: the baseline that recaudit is timed against on CPUs.

It imports nothing from recaudit. A pool with one process per core scores the snapshots.
Probes are independent, and each branch stops when it falls.

    python benchmarks/plain_audit.py POLICY --snapshots 20 --push 1.5 3 --probe 0.9 1.7
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from plain_loop import (
    DELAY_STEPS,
    HORIZON_S,
    WALK_S,
    Command,
    PlainLoop,
    Sizes,
    sample_command,
    sample_kick,
)


class SnapshotSample(NamedTuple):
    """The random inputs of one snapshot and its branches."""

    command: Command
    walk_s: float
    push_w: np.ndarray
    probes_w: np.ndarray


class SnapshotResult(NamedTuple):
    """One snapshot's result. The times are from `perf_counter`, which is system-wide."""

    score: float
    control_steps: int
    start_time: float
    end_time: float


def sample_snapshot(
    ranges: dict[str, Sizes], branches: int, push: Sizes, probe: Sizes, seed: int, index: int
) -> SnapshotSample:
    """Sample the inputs of snapshot `index`. A larger `branches` only appends probes."""
    rng = np.random.default_rng([seed, index])
    command, walk_s, push_w = (
        sample_command(ranges, rng),
        rng.uniform(*WALK_S),
        sample_kick(push, rng),
    )
    sizes, angles = rng.uniform((probe[0], 0), (probe[1], 2 * np.pi), (branches, 2)).T
    return SnapshotSample(command, walk_s, push_w, (sizes * [np.cos(angles), np.sin(angles)]).T)


def score_snapshot(loop: PlainLoop, sample: SnapshotSample) -> tuple[float, int]:
    """Return the snapshot's recoverability and the number of control steps simulated."""
    loop.reset(sample.command)
    if not loop.run_steps(round(sample.walk_s / loop.control_s)):
        return 0.0, loop.steps
    loop.apply_kick(sample.push_w)
    if not loop.run_steps(DELAY_STEPS):
        return 0.0, loop.steps
    snapshot, horizon = loop.save_snapshot(), round(HORIZON_S / loop.control_s)
    survived, steps = 0, snapshot.steps
    for probe_w in sample.probes_w:
        loop.restore_snapshot(snapshot)
        loop.apply_kick(probe_w)
        survived += loop.run_steps(horizon)
        steps += loop.steps - snapshot.steps
    return survived / len(sample.probes_w), steps


_load_loop = cache(PlainLoop)


def _sample_and_score(
    directory: Path, branches: int, push: Sizes, probe: Sizes, seed: int, index: int
) -> SnapshotResult:
    loop = _load_loop(directory)
    start_time = time.perf_counter()
    sample = sample_snapshot(loop.config["commands"], branches, push, probe, seed, index)
    return SnapshotResult(*score_snapshot(loop, sample), start_time, time.perf_counter())


def run_plain_audit(
    policy_dir: str | Path,
    snapshots: int,
    branches: int,
    push: Sizes,
    probe: Sizes,
    seed: int = 0,
    processes: int | None = None,
) -> dict[str, Any]:
    """Score snapshots of a policy. The number of processes does not change the scores.

    Returns:
        `scores`, one per snapshot; `control_steps`, all that were simulated; `seconds`, the wall
        time with process start and model loading; and `simulating_seconds`, the wall time from
        the start of the first snapshot to the end of the last.
    """
    start_time = time.perf_counter()
    score = partial(_sample_and_score, Path(policy_dir), branches, push, probe, seed)
    workers = min(processes or os.process_cpu_count() or 1, snapshots)
    _load_loop.cache_clear()  # every audit reloads the directory and includes that time
    if workers <= 1:
        rows = [score(index) for index in range(snapshots)]
    else:
        # Forking avoids repeated imports, but can deadlock once JAX has started threads.
        method = "fork" if sys.platform == "linux" and "jax" not in sys.modules else "spawn"
        with ProcessPoolExecutor(workers, multiprocessing.get_context(method)) as pool:
            rows = list(pool.map(score, range(snapshots)))
    return {
        "scores": [row.score for row in rows],
        "control_steps": sum(row.control_steps for row in rows),
        "seconds": time.perf_counter() - start_time,
        "simulating_seconds": max(row.end_time for row in rows)
        - min(row.start_time for row in rows),
    }


def create_audit_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the options common to both baselines."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("policy_dir", help="a policy directory")
    parser.add_argument("--snapshots", type=int, default=20)
    parser.add_argument("--branches", type=int, default=50)
    parser.add_argument("--push", type=float, nargs=2, required=True, metavar=("LO", "HI"))
    parser.add_argument("--probe", type=float, nargs=2, required=True, metavar=("LO", "HI"))
    parser.add_argument("--seed", type=int, default=0)
    return parser


def print_audit(parser: argparse.ArgumentParser, audit: Callable[..., dict[str, Any]]) -> None:
    """Run an audit with the command line's settings, and print its result as JSON."""
    settings = vars(parser.parse_args())
    if min(settings["snapshots"], settings["branches"]) < 1:
        parser.error("--snapshots and --branches must be at least 1")
    print(json.dumps(audit(**settings)))


def main() -> None:
    """Print the audit of one policy as JSON."""
    parser = create_audit_parser("Audit a policy in plain MuJoCo and ONNX Runtime.")
    parser.add_argument("--processes", type=int, help="default: one per core")
    print_audit(parser, run_plain_audit)


if __name__ == "__main__":
    main()
