"""`recaudit report`: its numbers, its pages, and the files that it may touch."""

import base64
import csv
import json
import shlex
import shutil
from dataclasses import asdict
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from support import cli

from recaudit import AuditFolder, RecauditError, load_policy, write_report
from recaudit.audit.summary import DIRECTIONS, summarize_audit
from recaudit.distill.measure import measure_quality
from recaudit.distill.stage import MonitorResult
from recaudit.env.protocol import PushKind
from recaudit.env.state import Status
from recaudit.evaluate import results
from recaudit.evaluate.compare import Comparison, Side
from recaudit.report import audit_fragile, audit_timing, audit_weak_spots
from recaudit.report.audit_data import AuditData
from recaudit.report.monitor_page import compute_roc_curve
from recaudit.report.tables import build_switch_tables, format_rate
from recaudit.stats import Paired, Rate, compute_auroc
from recaudit.store.files import write_csv
from recaudit.store.runs import begin_run, open_run
from recaudit.train.curve import write_curve

SCRIPT_TAG = "<script>alert(1)</script>"
SIZES = {"push": (1.0, 2.0), "probe": (0.5, 1.0)}
MATCHED = {"episodes": 40, "unit": "m/s", "pushes": "kicks", "notes": (), "seed": 0, **SIZES}
TIMED = {"engine": "mujoco", "seconds": 1.0}
FIRST, SECOND = np.arange(40) < 15, np.arange(40) < 35


class ParsedPage(HTMLParser):
    """The tags and the text of a page, as a browser reads them."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def get_figure_names(report):
    return {path.stem for path in report.figures}


def write_finished_run(directory, kind, summary, /, **settings):
    with begin_run(directory, kind, {"seed": 0, **settings}, kind) as run:
        run.write_summary(summary)
    return directory


@pytest.fixture(autouse=True)
def disable_gl(monkeypatch):
    def raise_gl_error(*_):
        raise RecauditError("Install a GL library.")

    monkeypatch.setattr(audit_fragile, "Camera", raise_gl_error)


@pytest.fixture
def audit_copy(small_audit, tmp_path):
    return shutil.copytree(small_audit.path, tmp_path / "it's an audit")


@pytest.fixture
def synthetic_audit(audit_copy):
    """An audit whose robots look fine and are not doomed, and fall just when pushed to their left."""
    directory = AuditFolder.open(audit_copy)
    for chunk in directory.plan.parts[0].chunks():
        records = directory.read_chunk(chunk)
        left = np.stack([-np.sin(records.heading), np.cos(records.heading)], axis=-1)
        fell = np.einsum("sbk,sk->sb", records.probe_w, left) > 0
        changes = {
            "outcome": np.where(fell, Status.FELL, Status.UP),
            "doomed": np.zeros(len(fell), bool),
            "tilt": np.zeros(len(fell)),
            "height": np.full(len(fell), np.mean(directory.plan.walking_height)),
        }
        directory.write_chunk(chunk, records._replace(**changes))
    directory.run.write_summary(summarize_audit(directory, SCRIPT_TAG, "pelvis", 1.0).to_json())
    return audit_copy


@pytest.fixture
def comparison(tmp_path):
    def make_side(name, up):
        return Side(
            policy=name, survival=Rate.from_outcomes(up), tracking_error=0.1, diverged_episodes=0
        )

    paired = Paired.from_outcomes(SECOND, FIRST)
    result = Comparison(
        path=tmp_path,
        a=make_side(SCRIPT_TAG, SECOND),
        b=make_side(r"$\oops^$ 歩く", FIRST),
        gain=paired.gain,
        gain_interval=paired.interval,
        p_value=paired.p_value,
        only_a_survived=paired.lost,
        only_b_survived=paired.saved,
        command_ranges=((0, 1),) * 3,
        b_walks=True,
        **MATCHED,
        **TIMED,
    )
    return write_finished_run(tmp_path / "comparison", "comparison", asdict(result))


def test_an_audit_page_is_complete_and_self_contained_without_gl_or_custom_code(synthetic_audit):
    description = synthetic_audit / "policy" / "policy.toml"
    custom = 'kind = "custom", name = "beat", size = 2'
    description.write_text(
        description.read_text().replace('kind = "clock", frequency_hz = 1.5', custom)
    )
    report = write_report(synthetic_audit)
    page = ParsedPage(report.page)
    assert report.page == synthetic_audit / "report" / "report.html"
    assert SCRIPT_TAG in report.verdict and report.verdict in page.texts
    assert "script" not in dict(page.tags)
    links = [each[key] for _, each in page.tags for key in ("src", "href") if key in each]
    assert all(link.startswith("data:") for link in links)
    embedded = [base64.b64decode(each["src"].split(",")[1]) for t, each in page.tags if t == "img"]
    assert embedded == [path.read_bytes() for path in report.figures]
    assert any("Install a GL library." in text for text in page.texts)

    with (synthetic_audit / "scores.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["branches"] == "10"]
    worst = [row["snapshot"] for row in sorted(rows, key=lambda row: float(row["score"]))[:6]]
    poses = {f"snapshot-{number}" for number in worst}
    assert get_figure_names(report) == {
        "scores",
        "probes",
        "timing",
        "commands",
        *poses,
    }  # no clock, no phase
    assert [shlex.split(text) for text in page.texts if text.startswith("recaudit replay")] == [
        [
            "recaudit",
            "replay",
            str(synthetic_audit),
            "--snapshot",
            n,
            "--term",
            "beat=FILE.py:FUNCTION",
        ]
        for n in worst
    ]


def test_an_audit_whose_policy_is_refused_is_reported_without_poses(synthetic_audit):
    path = synthetic_audit / "policy" / "policy.onnx"
    model = onnx.load(path)
    output = model.graph.output[0]
    model.graph.node.append(onnx.helper.make_node("RandomNormalLike", [output.name], ["sampled"]))
    output.name = "sampled"
    onnx.save(model, path)
    with pytest.raises(RecauditError) as refusal:
        load_policy(path.parent)
    report = write_report(synthetic_audit)
    texts = ParsedPage(report.page).texts
    assert get_figure_names(report) == {"scores", "probes", "timing", "phase", "commands"}
    assert any(str(refusal.value) in text for text in texts)
    assert sum(text.startswith("Snapshot ") for text in texts) == 6
    assert not any(text.startswith("recaudit replay") for text in texts)


@pytest.mark.parametrize(("kind", "key"), [("run", "findings"), ("harden", "verdict")])
def test_a_workflow_summary_with_a_missing_key_is_refused(tmp_path, kind, key):
    summary = {"policy": "walker", "seconds": 1.0, "findings": []}
    summary.pop(key, None)
    with pytest.raises(RecauditError, match=rf"summary\.json.*{key}"):
        write_report(write_finished_run(tmp_path, kind, summary))


def test_the_polar_map_is_in_the_robots_frame_with_left_on_the_left(synthetic_audit):
    audit = AuditData(open_run(synthetic_audit))
    cells = dict(zip(DIRECTIONS, audit.by_probe, strict=True))
    assert sum(rate.count for rate in cells["left"]) == 0 < sum(r.total for r in cells["left"])
    assert all(rate.count == rate.total for rate in cells["right"])
    pixels = audit_weak_spots.build_direction_section(audit).picture.pixels.astype(int)
    red, blue = pixels[..., 0], pixels[..., 2]
    falls, survives = (np.median(np.nonzero(a > b + 50)[1]) for a, b in ((blue, red), (red, blue)))
    assert falls < survives


def test_the_figures_add_up_to_the_summary_and_leave_the_training_set_out(small_audit):
    audit = AuditData(open_run(small_audit.path))
    assert audit.scores.survival() == small_audit.recoverability
    assert audit.scores.compute_rate(audit.scores.hidden_fragile) == small_audit.hidden_fragile
    for rings, total in zip(audit.by_probe, small_audit.by_direction.values(), strict=True):
        assert np.sum([(r.count, r.total) for r in rings], 0).tolist() == [total.count, total.total]
    training = audit.training
    assert training.survival() == Rate.from_clusters(training.survived.sum(axis=1), np.full(60, 10))


def test_gait_phase_is_the_one_that_the_policy_observed(small_audit):
    audit = AuditData(open_run(small_audit.path))
    records = audit.directory.episodes(range(24))
    sin, cos = records.snapshots.env_state.obs[:, -2:].T
    eighth = np.floor(np.arctan2(sin, cos) / (2 * np.pi) * 8 + 1e-3) % 8
    chosen = [records.survived[~records.doomed & (eighth == index)] for index in range(8)]
    expected = [format_rate(Rate.from_clusters(x.sum(axis=1), np.full(len(x), 10))) for x in chosen]
    assert [
        row[1] for row in audit_weak_spots.build_phase_section(audit).numbers[0].rows
    ] == expected


def test_a_score_drop_after_recovery_still_counts_as_fragile():
    def make_rates(fraction, fallen_count=0):
        rate = Rate.from_outcomes(np.arange(100) < 100 * fraction)
        return audit_timing.DelayRates(
            rate, rate, Rate.from_outcomes(np.arange(100) < fallen_count)
        )

    by_time = {
        0.1: make_rates(0.94),
        0.2: make_rates(0.5),
        0.4: make_rates(0.93, 3),
        0.8: make_rates(0.95, 9),
    }
    description = audit_timing.describe_fragile_period(by_time, make_rates(0.95))
    assert "lowest 0.2 s" in description and "From 0.4 s on" in description
    relapse = by_time | {1.6: make_rates(0.6)}
    assert "At 1.6 s they are still not" in audit_timing.describe_fragile_period(
        relapse, make_rates(0.95)
    )
    assert audit_timing.describe_first_fall(by_time).startswith("By 0.4 s, 3.0% (3 of 100")


def test_with_one_delay_the_page_gives_the_command_for_several(small_audit):
    audit = AuditData(open_run(small_audit.path))
    audit.training = None
    section = audit_timing.build_timing_section(audit)
    words = shlex.split(section.command)
    assert section.picture is None
    assert words[:3] == ["recaudit", "audit", str(small_audit.path / "policy")]
    assert words.count("--delay") > 1
    assert tuple(map(float, words[words.index("--push") + 1 :][:2])) == small_audit.push


def test_the_area_under_the_roc_is_the_auroc_with_ties():
    rng = np.random.default_rng(0)
    positive = rng.random(200) < 0.4
    values = np.round(positive + rng.normal(size=200))
    false, true = compute_roc_curve(values, positive)
    assert np.trapezoid(true, false) == pytest.approx(compute_auroc(values, positive))


@pytest.mark.parametrize(
    ("lowest", "finding"), [(0, "simple signal, base speed"), (0.6, "needs both")]
)
def test_a_monitor_page_names_the_best_simple_signal_if_there_is_one(tmp_path, lowest, finding):
    score = np.linspace(lowest, 1, 12)
    signals = {"monitor": score, "fall_predictor": score, "tilt": -score, "base_speed": score**2}
    measured = measure_quality(signals, score)
    result = MonitorResult(
        path=tmp_path,
        policy="walker",
        parameters=9,
        layers=(2, 2, 1),
        past_frames=0,
        training_snapshots=100,
        reference_branches=50,
        reference_delay=15,
        all_snapshots=measured,
        not_doomed=measured,
        seconds=1.0,
    )
    write_finished_run(tmp_path, "monitor", result.to_json(), kind=asdict(PushKind()), **SIZES)
    write_csv(tmp_path / "held-out.csv", {"score": score, "doomed": 0 * score, **signals})
    report = write_report(tmp_path)
    assert finding in report.verdict
    assert get_figure_names(report) == {"roc", "calibration"}


def test_an_evaluation_page_has_every_cell_that_the_terminal_shows(tmp_path):
    survival = {
        "baseline": results.Survival.from_outcomes(FIRST, FIRST),
        "switch": results.Survival.from_outcomes(SECOND, FIRST),
    }
    low_rate, high_rate = Rate.from_outcomes(FIRST), Rate.from_outcomes(SECOND)
    costs = {
        **dict.fromkeys(("threshold", "tracking_error", "undisturbed_recovery_share"), 0.2),
        **dict.fromkeys(("undisturbed_minutes", "false_alarms_per_minute", "peak_joint_speed"), 1),
        **dict.fromkeys(
            ("undisturbed_recovery", "recovery_after_push", "torque_saturation"), low_rate
        ),
        **{"tracking_interval": (0.1, 0.3), "false_alarms": 1, "walks_on": high_rate},
    }
    result = results.SwitchResult(
        path=tmp_path,
        policy="=1+1",
        configurations={
            name: results.Configuration(**asdict(each), **costs) for name, each in survival.items()
        },
        against_switch={},
        still_upright=survival,
        verdicts=results.MonitorVerdicts(0.4, high_rate, low_rate),
        random_gap={},
        sizes={"switch": results.SizeSweep((1, 2), (high_rate, low_rate), 1.75, (1.5, 2))},
        tau_sweep=tuple(results.TauCell(0.3, at, survival["switch"]) for at in (None, 5)),
        diverged_episodes=0,
        **MATCHED,
        **TIMED,
    )
    write_finished_run(tmp_path, "evaluation", asdict(result), experiments=["sizes", "tau"])
    report = write_report(tmp_path)
    assert "=1+1 survives 87.5% (35 of 40" in report.verdict and "+50.0 (" in report.verdict
    assert get_figure_names(report) == {"survival", "still-upright", "tau", "sizes"}
    cells = {
        cell for table in build_switch_tables(result).values() for row in table.rows for cell in row
    }
    assert cells - {""} <= set(ParsedPage(report.page).texts)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_comparison_names_the_worse_policy_and_its_names_stay_text(comparison, tmp_path):
    summary = cli("report", comparison, "--out", tmp_path / "out", "--json").json
    assert summary["verdict"].startswith(
        rf"$\oops^$ 歩く (B) survives less often than {SCRIPT_TAG}"
    )
    assert summary["figures"] == [str(tmp_path / "out" / "comparison.png")]
    page = ParsedPage(tmp_path / "out" / "report.html")
    assert SCRIPT_TAG in page.texts and "script" not in dict(page.tags)
    assert any("gate fails" in text for text in page.texts)


def test_a_report_replaces_an_earlier_one_and_no_other_file(comparison, walker, tmp_path):
    summary = {"steps": 2000, "tracking_error": 0.05, "walks": True, **TIMED}
    training = write_finished_run(tmp_path / "training", "walk", summary)
    walker.save(training)
    write_curve(
        training, dict.fromkeys(("steps", "reward", "falls_per_minute", "strength"), (0, 1))
    )
    out = write_report(comparison).path
    shutil.copy(out / "comparison.png", out / "kept.png")
    assert "After 2,000 steps" in write_report(training, out).verdict
    assert {path.name for path in out.iterdir()} == {"report.html", "training.png", "kept.png"}

    (out / "comparison.png").write_text("mine")
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(RecauditError, match="did not write it"):
        write_report(comparison, out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("run.json", None, "no run.json"),
        ("run.json", lambda text: json.dumps(json.loads(text) | {"kind": "x"}), "has no report"),
        ("summary.json", None, "unfinished"),
        ("scores.csv", lambda text: text[: len(text) // 2], "624 rows"),
        ("scores.csv", lambda text: text.replace("doomed", "lost"), "no column 'doomed'"),
        ("chunks/000000000.npz", None, "Cannot read"),
    ],
)
def test_a_damaged_run_is_refused_with_its_cause(audit_copy, file, change, cause):
    path = audit_copy / file
    path.write_text(change(path.read_text())) if change else path.unlink()
    outcome = cli("report", audit_copy)
    assert outcome.code == 2 and cause in outcome.stderr
    assert not (audit_copy / "report").exists()
