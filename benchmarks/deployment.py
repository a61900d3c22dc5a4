"""Run the exported bundled guard in the plain loop, and compare its survival with `switch-eval`.

Usage, after `make reproduce`: python benchmarks/deployment.py
"""

import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from machine import describe_machine, format_markdown_table
from plain_loop import survivors

from recaudit import export_runs
from recaudit.evaluate.results import SwitchResult
from recaudit.stats import Rate
from recaudit.store.runs import open_run
from zoo import format_rate_comparison

RUNS_DIRECTORY, OUTPUT_DIRECTORY = Path("build/reproduce"), Path("build/deployment")
EPISODES = 1500
CASES = (("guard", "doubled", "switch"), ("guard-stateless", "evaluation", "stateless"))
"""The exported form, and the run and configuration that measured it. At the calibrated sizes nearly
all episodes survive, so the doubled sizes are the more sensitive test."""


def measure_call_microseconds(path: Path) -> float:
    """Return the median inference time of the ONNX graph at `path` on one core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feeds = {port.name: np.zeros((1, port.shape[1]), np.float32) for port in session.get_inputs()}
    return 1e3 * float(
        np.median(timeit.repeat(lambda: session.run(None, feeds), number=1000, repeat=9))
    )


if __name__ == "__main__":
    if not OUTPUT_DIRECTORY.is_dir():
        export_runs([RUNS_DIRECTORY / "evaluation"], out=OUTPUT_DIRECTORY)
    rows = []
    for form, run, name in CASES:
        result = open_run(RUNS_DIRECTORY / run).read_result(SwitchResult)
        evaluated = result.configurations[name]
        survival = Rate(
            evaluated.survival, evaluated.survived, evaluated.episodes, evaluated.interval
        )
        survived = survivors(OUTPUT_DIRECTORY / form, EPISODES, result.push, result.probe, seed=3)
        rows.append(
            (form, f"{result.push[1]:g}", *format_rate_comparison(survival, survived, EPISODES))
        )
    print(describe_machine())
    print(
        format_markdown_table(
            ("Form", "Maximum push, m/s", "switch-eval", "Plain loop", "Gap, standard errors"), rows
        )
    )
    for file in ("monitor.onnx", "guard/policy.onnx"):
        print(
            f"{file}: {measure_call_microseconds(OUTPUT_DIRECTORY / file):.1f} microseconds a call"
        )
