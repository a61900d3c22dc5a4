"""Measure interval coverage, engine agreement and kick survival on the bundled walker.

Usage: python benchmarks/accuracy.py [coverage] [engines] [kicks]
"""

import sys
from pathlib import Path

import numpy as np
from machine import describe_machine

from recaudit import AuditConfig, AuditFolder, Compute, rescore_audit, run_audit
from recaudit.report.tables import format_rate
from recaudit.stats import Rate, compute_clustered_mean, compute_mean_interval

OUTPUT_DIRECTORY = Path("build/accuracy")
SEED = 7000


def load_scores(directory: Path) -> np.ndarray:
    return np.concatenate([records.score for records in AuditFolder.open(directory).records()])


def measure_coverage() -> None:
    """Count the intervals that cover the true mean, for small and default audits.

    Episodes are independent, so a block of a large audit is equivalent to an audit with its own seed.
    """

    def format_coverage(samples: np.ndarray, true_mean: float) -> str:
        low, high = np.transpose(
            [compute_clustered_mean(row, np.ones(len(row)))[1] for row in samples]
        )
        return format_rate(Rate.from_outcomes((low <= true_mean) & (true_mean <= high)))

    config = AuditConfig(
        snapshots=4000, branches=4, command=(0.5, 0.0, 0.0), full_horizon=True, seed=SEED
    )
    small = load_scores(run_audit(None, config, out=OUTPUT_DIRECTORY / "blocks").path)
    print(f"Covered, 20 snapshots by 4: {format_coverage(small.reshape(-1, 20), small.mean())}")
    large = load_scores(
        run_audit(
            None, AuditConfig(snapshots=1000, full_horizon=True), out=OUTPUT_DIRECTORY / "large"
        ).path
    )
    resampled = np.random.default_rng(SEED).choice(large, (2000, 100))
    print(f"Covered, 100 snapshots by 50, resampled: {format_coverage(resampled, large.mean())}")


def compare_engines() -> None:
    """Score the same snapshots with the same probes on every engine."""
    config = AuditConfig(snapshots=30, full_horizon=True, seed=SEED)
    first = run_audit(
        None, config, out=OUTPUT_DIRECTORY / "mujoco", compute=Compute(engine="mujoco")
    )
    for engine in ("mjx", "warp"):
        other = rescore_audit(
            first.path, out=OUTPUT_DIRECTORY / engine, compute=Compute(engine=engine)
        )
        gaps = load_scores(other.path) - load_scores(first.path)
        print(
            f"{engine} minus mujoco: {gaps.mean():+.4f} {compute_mean_interval(gaps)}. "
            f"Per snapshot: mean {np.abs(gaps).mean():.4f}, largest {np.abs(gaps).max():.2f}, "
            f"{np.count_nonzero(gaps)} differ. "
            f"{other.seconds:.1f} s against {first.seconds:.1f} s"
        )


def measure_kick_survival() -> None:
    """Print the survival rate under one kick of the size used in training."""
    config = AuditConfig(snapshots=500, branches=1, push=(0.0, 0.0), probe=(0.5, 1.0), seed=SEED)
    survival = run_audit(None, config, out=OUTPUT_DIRECTORY / "kicks").recoverability
    print(f"Survives kicks of 0.5 to 1 m/s: {format_rate(survival)}")


if __name__ == "__main__":
    print(describe_machine())
    checks = {
        "coverage": measure_coverage,
        "engines": compare_engines,
        "kicks": measure_kick_survival,
    }
    for name in sys.argv[1:] or checks:
        checks[name]()
