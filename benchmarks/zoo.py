"""Audit the published policies that `make zoo` imported, and check the scores independently.

Usage: python benchmarks/zoo.py ZOO [reference] [general] [plain] [calibrated] [g1]
Finished runs are stored under build/zoo-runs, so an interrupted invocation resumes.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

from machine import describe_machine, format_markdown_table
from plain_loop import survivors

from recaudit import AuditConfig, AuditResult, load_policy, run_audit
from recaudit.report.tables import format_rate
from recaudit.stats import Rate, compute_wilson_interval

POLICIES_DIRECTORY, OUTPUT_DIRECTORY = Path("build/zoo"), Path("build/zoo-runs")
PLAIN_EPISODES = 200
PLAIN_CASES = {
    "standing still": ((0.0, 0.0, 0.0), 0.8),
    "back, left and turning": ((-0.3, 0.2, 0.2), 1.15),
}
"""A command, and a factor on the reference's sizes."""


def audit_policy(name: str, label: str, **settings: Any) -> AuditResult:
    return run_audit(
        POLICIES_DIRECTORY / name,
        AuditConfig(seed=1, full_horizon=True, **settings),
        out=OUTPUT_DIRECTORY / f"{name}-{label}",
    )


def scale_sizes(case: dict[str, Any], factor: float = 1.0) -> dict[str, Any]:
    return {key: tuple(factor * size for size in case[key]) for key in ("push", "probe")}


def format_rate_comparison(audited: Rate, survived: int, episodes: int) -> tuple[str, str, str]:
    """Format `audited`, the independent rate `survived / episodes`, and their gap in standard errors."""
    reference_rate = Rate(
        survived / episodes,
        survived,
        episodes,
        compute_wilson_interval(survived / episodes, episodes),
    )
    error = math.sqrt(
        sum(rate.share * (1 - rate.share) / rate.total for rate in (audited, reference_rate))
    )
    return (
        format_rate(audited),
        format_rate(reference_rate),
        f"{(audited.share - reference_rate.share) / error:+.1f}",
    )


def audit_reference_case(name: str, case: dict[str, Any]) -> Rate:
    label = "push-{:g}-{:g}".format(*case["push"])
    names = load_policy(POLICIES_DIRECTORY / name).description.commands.further_names
    settings = {
        "snapshots": case["episodes"],
        "branches": 1,
        "command": tuple(case["command"][:3]),
        "command_values": dict(zip(names, case["command"][3:], strict=True)) or None,
    }
    return audit_policy(name, label, **settings, **scale_sizes(case)).recoverability


def format_reference_table(cases: dict[str, Any]) -> str:
    rows = [
        (
            name,
            *format_rate_comparison(
                audit_reference_case(name, case), case["survived"], case["episodes"]
            ),
        )
        for name, case in cases.items()
    ]
    return format_markdown_table(("Policy", "recaudit", "Reference", "Gap, standard errors"), rows)


def format_plain_loop_table(cases: dict[str, Any]) -> str:
    rows = []
    for name, case in cases.items():
        for index, (title, (command, factor)) in enumerate(PLAIN_CASES.items()):
            settings = {"command": command, **scale_sizes(case, factor)}
            audited = audit_policy(
                name, f"plain-{index}", snapshots=PLAIN_EPISODES, branches=1, **settings
            )
            if not (count_path := audited.path.with_suffix(".txt")).is_file():
                count_path.write_text(
                    str(survivors(POLICIES_DIRECTORY / name, PLAIN_EPISODES, seed=1, **settings))
                )
            rows.append(
                (
                    name,
                    title,
                    *format_rate_comparison(
                        audited.recoverability, int(count_path.read_text()), PLAIN_EPISODES
                    ),
                )
            )
    return format_markdown_table(
        ("Policy", "Command", "recaudit", "Plain loop", "Gap, standard errors"), rows
    )


def format_calibrated_table(cases: dict[str, Any]) -> str:
    rows = []
    for name in cases:
        result = audit_policy(name, "calibrated")
        mean = "{:.2f} ({:.2f} to {:.2f})".format(result.mean_recoverability, *result.interval)
        maxima = (f"{result.push[1]:g}", f"{result.probe[1]:g}")
        rows.append(
            (
                name,
                *maxima,
                mean,
                format_rate(result.doomed, 0),
                format_rate(result.hidden_fragile, 0),
            )
        )
    return format_markdown_table(
        (
            "Policy",
            "Maximum push, m/s",
            "Maximum probe, m/s",
            "Recoverability",
            "Doomed",
            "Hidden-fragile",
        ),
        rows,
    )


def format_g1_table(cases: dict[str, Any]) -> str:
    names = [name for name in cases if name.endswith("_g1")]
    return format_markdown_table(
        ("Policy", "Recoverability"),
        [(name, format_rate(audit_reference_case(name, cases[names[0]]))) for name in names],
    )


def read_cases(path: Path) -> dict[str, Any]:
    """Return the cases of the reference file `path` by policy, without those that need terrain."""
    cases = json.loads(path.read_text())
    on_terrain = {case["policy"] for case in cases if case.get("scene", "scene.xml") != "scene.xml"}
    return {case["policy"]: case for case in cases if case["policy"] not in on_terrain}


if __name__ == "__main__":
    tables = {
        "reference": format_reference_table,
        "general": format_reference_table,
        "plain": format_plain_loop_table,
        "calibrated": format_calibrated_table,
        "g1": format_g1_table,
    }
    print(describe_machine())
    for title in sys.argv[2:] or tables:
        file = "reference-general.json" if title == "general" else "reference.json"
        print(f"\n{title}\n\n{tables[title](read_cases(Path(sys.argv[1]) / file))}", flush=True)
