"""`recaudit report`."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from recaudit.errors import RecauditError
from recaudit.report.output import PAGE_FILE, check_output_directory, write_page
from recaudit.report.plots import use_style
from recaudit.store.runs import open_run

_PAGES = {
    "audit": "audit_page",
    "monitor": "monitor_page",
    "evaluation": "evaluation_page",
    "comparison": "comparison_page",
    **dict.fromkeys(("walk", "recovery", "shaped", "round"), "training_page"),
    **dict.fromkeys(("run", "harden"), "workflow_pages"),
}
"""The module for each kind of run. Each imports its stage, which is slow, so only one is loaded."""


@dataclass(frozen=True, kw_only=True)
class ReportResult:
    """The files of a report, and what it concludes."""

    path: Path
    """The report directory."""
    page: Path
    """The self-contained HTML file."""
    figures: tuple[Path, ...]
    """The page's pictures, as PNG files."""
    kind: str
    """The kind of the run."""
    verdict: str


def write_report(run: Path | str, out: Path | str | None = None) -> ReportResult:
    """Write one self-contained HTML page about a run, and its figures as image files.

    Nothing is simulated, and no custom observation term is needed.

    Args:
        run: The finished directory of an audit, monitor, evaluation, comparison, training run or workflow.
        out: The report's directory. Default: `report` inside `run`. An earlier report there is
            replaced, and other files are left alone.

    Raises:
        RecauditError: For a `run` that is unfinished, damaged or of another kind, or if a file that
            no report wrote would be overwritten.
    """
    opened = open_run(Path(run))
    if opened.kind not in _PAGES:
        raise RecauditError(
            f"{run} holds a {opened.kind} run, which has no report. "
            f"Give a run of one of these kinds: {', '.join(_PAGES)}."
        )
    directory = opened.path / "report" if out is None else Path(out)
    check_output_directory(directory)
    with use_style():
        page = importlib.import_module(f"recaudit.report.{_PAGES[opened.kind]}").build_page(opened)
    figures = tuple(write_page(page, directory))
    return ReportResult(
        path=directory,
        page=directory / PAGE_FILE,
        figures=figures,
        kind=opened.kind,
        verdict=page.verdict,
    )
