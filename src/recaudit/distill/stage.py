"""`recaudit distill`."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recaudit.arrays import select_rows
from recaudit.distill.config import DistillConfig
from recaudit.distill.dataset import Rows, check_compatible, read_dataset, split_dataset
from recaudit.distill.fit import (
    TrainedMLP,
    choose_widths,
    compute_step_count,
    count_parameters,
    fit_mlp,
)
from recaudit.distill.heading import build_heading_filter, prepend_filter
from recaudit.distill.measure import Quality, compute_baselines, measure_quality
from recaudit.distill.teacher import compute_teacher_labels
from recaudit.guard.monitor import AUDITED_IDENTITY, FALL_PREDICTOR, MONITOR, make_monitor_input
from recaudit.networks.network import Network
from recaudit.policy.metadata import write_metadata
from recaudit.progress import Progress, ignore_progress
from recaudit.records.audit import AuditFolder, open_audits
from recaudit.store.files import write_bytes, write_csv
from recaudit.store.runs import Run, begin_run

_TEACHER_BRANCHES = 40
"""Weight of the teacher's estimate in a label, in branches."""


@dataclass(frozen=True, kw_only=True)
class MonitorResult:
    """A trained monitor and its metrics on held-out episodes."""

    path: Path
    policy: str
    parameters: int
    layers: tuple[int, ...]
    past_frames: int
    """Number of past observations in its input, after the current one."""
    training_snapshots: int
    reference_branches: int
    reference_delay: int
    all_snapshots: Quality
    not_doomed: Quality
    seconds: float

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `--json` prints."""
        overall = self.all_snapshots
        headline = {
            "auroc": overall.auroc["monitor"].value,
            "mae": overall.mae.value,
            "calibration_error": overall.calibration_error.value,
        }
        return headline | asdict(self)


def distill_monitor(
    audits: Sequence[Path | str],
    config: DistillConfig = DistillConfig(),
    *,
    out: Path | str | None = None,
    progress: Progress = ignore_progress,
) -> MonitorResult:
    """Train the monitor on the scores of finished audits. Nothing is simulated.

    Args:
        audits: Audit directories of one policy under the same probes. `TRAINING_SET` is a suitable config.
        config: The monitor's size and seed.
        out: The monitor directory. If it is finished, the stored result is returned.
        progress: Progress callback.
    """
    directories = open_audits(audits)
    check_compatible(directories)
    first = directories[0]
    settings = {
        **asdict(config),
        "audits": [directory.run.digest for directory in directories],
        "policy": first.policy.fingerprint,
        "wiring": first.policy.wiring,
        "push": first.plan.push,
        "probe": first.plan.probe,
        "kind": asdict(first.kind),
    }
    with begin_run(out, "monitor", settings, first.policy.name) as run:
        if not run.finished:
            identity = {AUDITED_IDENTITY: first.run.settings["policy"]}
            run.write_summary(
                _train_monitor(run, directories, config, progress).to_json() | identity
            )
        return run.read_result(MonitorResult)


def _train_monitor(
    run: Run, directories: list[AuditFolder], config: DistillConfig, progress: Progress
) -> MonitorResult:
    start_time, first = time.monotonic(), directories[0]
    policy = first.policy
    progress("Reading the audits")
    rows, branches = read_dataset(directories)
    is_train, held_out = split_dataset(rows, config.seed)
    rows, branches = select_rows(rows, is_train), select_rows(branches, is_train[branches.snapshot])
    branches = branches._replace(snapshot=(np.cumsum(is_train) - 1)[branches.snapshot])
    progress("Training the teacher")
    teacher_labels = compute_teacher_labels(
        policy.robot, first.kind, first.plan.probe, rows, branches, config.seed
    )
    trials = rows.branches + _TEACHER_BRANCHES
    labels = (rows.branches * rows.score + _TEACHER_BRANCHES * teacher_labels) / trials

    progress("Training the monitor")
    inputs = np.asarray(make_monitor_input(rows.env_state.obs, rows.env_state.past_obs))
    if heading_filter := build_heading_filter(policy.observer, 1 + policy.past_frames):
        inputs = Network(heading_filter).predict(inputs)
    width = policy.observer.size * (1 + _choose_past_frames(inputs, labels, trials, rows, config))
    inputs, steps = inputs[:, :width], compute_step_count(len(inputs), 75, 17_000)
    monitor = _fit_student(inputs, labels, trials, config, steps)
    # The control has the same inputs and size, but its label is survival without a probe.
    fall_predictor = _fit_student(inputs, ~rows.doomed, np.ones(len(inputs)), config, steps // 4)
    frames = width // policy.observer.size - 1
    heading_filter = build_heading_filter(policy.observer, 1 + frames)
    models = {
        "monitor": prepend_filter(monitor.to_onnx(), heading_filter),
        "fall_predictor": prepend_filter(fall_predictor.to_onnx(), heading_filter),
    }
    for model in models.values():
        write_metadata(model, policy, past_frames=str(frames))
    write_bytes(run.path / MONITOR, models["monitor"].SerializeToString())
    write_bytes(run.path / FALL_PREDICTOR, models["fall_predictor"].SerializeToString())

    progress("Measuring")
    held_out_inputs = make_monitor_input(held_out.env_state.obs, held_out.env_state.past_obs)[
        :, :width
    ]
    signals = {
        name: Network(model).predict(held_out_inputs)[:, 0] for name, model in models.items()
    }
    signals |= compute_baselines(policy, held_out.env_state)
    columns = {"score": held_out.score, "doomed": held_out.doomed.astype(np.int8), **signals}
    write_csv(run.path / "held-out.csv", columns)
    not_doomed = {name: signal[~held_out.doomed] for name, signal in signals.items()}
    return MonitorResult(
        path=run.path,
        policy=policy.name,
        parameters=count_parameters(width, monitor.module.widths),
        layers=(width, *monitor.module.widths),
        past_frames=frames,
        training_snapshots=len(inputs),
        reference_branches=int(held_out.branches.min()),
        reference_delay=int(held_out.delay[0]),
        all_snapshots=measure_quality(signals, held_out.score),
        not_doomed=measure_quality(not_doomed, held_out.score[~held_out.doomed]),
        seconds=time.monotonic() - start_time,
    )


def _fit_student(
    inputs: np.ndarray, labels: np.ndarray, trials: np.ndarray, config: DistillConfig, steps: int
) -> TrainedMLP:
    widths = choose_widths(inputs.shape[1], config.parameters)
    # The network is small and overfits less than the teacher, so it needs less regularization.
    train = partial(fit_mlp, seed=config.seed, learning_rate=1e-2, weight_decay=0.03)
    return train(inputs, labels[:, None], trials[:, None], widths, steps=steps)


def _choose_past_frames(
    inputs: np.ndarray, labels: np.ndarray, trials: np.ndarray, rows: Rows, config: DistillConfig
) -> int:
    """Return the number of past observations with the lowest validation error in short fits."""
    _, max_frames, size = rows.env_state.past_obs.shape
    test = rows.episode % 8 == 0
    if not config.history or not max_frames or test.all() or not test.any():
        return 0

    def compute_error(frames: int) -> float:
        x, steps = inputs[:, : size * (1 + frames)], compute_step_count(len(inputs), 15, 2500)
        model = _fit_student(x[~test], labels[~test], trials[~test], config, steps)
        return float(np.mean((model.predict_fractions(x[test])[:, 0] - labels[test]) ** 2))

    return min((0, 1, max_frames), key=compute_error)
