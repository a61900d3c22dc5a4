"""Audit the example controller class beside the bundled policy directory and the plain audit loop.

Usage: python benchmarks/controller.py
Keep the machine otherwise idle. Results go to a temporary directory.
"""

import math
import tempfile
from pathlib import Path

from machine import describe_machine
from speed import BASELINE_SNAPSHOTS, SEED, compare_with_plain_loop, get_size_options, load_records
from timing import time_cli, time_python

from recaudit.store.paths import get_bundled_path

DIRECTORY = Path(__file__).parent
CONTROLLER = ("--controller", f"{DIRECTORY.parent}/examples/walker_controller.py:WalkerController")
EPISODES = 1500


def compare_scores(out: Path, sizes: list[object]) -> None:
    """Score independent episodes with the class and with the directory, and print the gap."""
    rates = []
    for seed, (name, options) in enumerate({"class": CONTROLLER, "directory": ()}.items(), SEED):
        counts = ("--snapshots", EPISODES, "--branches", 1, "--seed", seed)
        audit = time_cli("audit", *options, *sizes, *counts, "--out", out / name, "--json").json
        rates.append(rate := audit["recoverability"])
        low, high = rate["interval"]
        print(f"{name}: {rate['count']} of {rate['total']} ({low:.1%} to {high:.1%})")
    error = math.sqrt(sum(rate["share"] * (1 - rate["share"]) / EPISODES for rate in rates))
    print(f"Gap: {(rates[0]['share'] - rates[1]['share']) / error:+.1f} standard errors")


def compare_times(out: Path, sizes: list[object]) -> None:
    """Time the default audit of the class, and the plain loop at the same error."""
    default = out / "0"
    seconds = time_cli("audit", *CONTROLLER, *sizes, "--seed", SEED, "--out", default).seconds
    arguments = (get_bundled_path("walker"), *sizes, "--snapshots", BASELINE_SNAPSHOTS)
    plain = time_python(DIRECTORY / "plain_audit.py", *arguments).json
    for index in (1, 2):
        options = ("--states", default, "--seed", SEED + index, "--out", out / str(index))
        time_cli("audit", *CONTROLLER, *options)
    baseline = {
        "plain_rate": plain["control_steps"] / plain["simulating_seconds"],
        "plain_start": plain["seconds"] - plain["simulating_seconds"],
    }
    runs = [load_records(out / str(index)) for index in range(3)]
    result = compare_with_plain_loop(runs, seconds, baseline)
    low, high = result["sooner_interval"]
    print(f"The class takes {seconds:.0f} s for an error of {result['error']:.3f}.")
    print(f"The plain loop needs an estimated {result['plain_seconds']:.0f} s for that error.")
    print(f"Ratio: {result['sooner']:.1f} ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        size_options = get_size_options(get_bundled_path("walker"), Path(directory))
        compare_scores(Path(directory), size_options)
        compare_times(Path(directory), size_options)
