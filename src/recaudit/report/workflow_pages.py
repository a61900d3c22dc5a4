"""The pages of `run` and `harden`, composed of the pages of their stages."""

from dataclasses import asdict, dataclass, replace

from recaudit.report import audit_page, comparison_page, evaluation_page, monitor_page
from recaudit.report.page import Page, Section, build_provenance
from recaudit.report.tables import build_rounds_table
from recaudit.stats import Rate
from recaudit.store.runs import Run, open_run


@dataclass
class _Summary:
    """The keys of summary.json that the page reads. `workflows`, a higher layer, owns the rest."""

    policy: str
    findings: list[str]
    seconds: float


@dataclass
class _Round:
    number: int
    training_steps: int
    recoverability: Rate
    tracking_error: float
    walks: bool
    keeps_tracking: bool | None = None


@dataclass
class _HardenSummary(_Summary):
    verdict: str
    best_round: int
    rounds: list[_Round]


def build_page(run: Run) -> Page:
    """Return the report page of a workflow."""
    summary = run.read_result(_Summary)
    page = _build_guard_page(run, summary.policy) if run.kind == "run" else _build_harden_page(run)
    findings = [Section(audit_page.FINDINGS_TITLE, summary.findings)] if summary.findings else []
    time = f"{summary.seconds / 60:.1f} min of {run.settings['budget_minutes']:g}"
    # The audit's page has the same findings.
    sections = [each for each in page.sections if each.title != audit_page.FINDINGS_TITLE]
    return replace(page, sections=[*findings, *sections, build_provenance(run, {"Time": time})])


def _build_guard_page(run: Run, policy: str) -> Page:
    guard = evaluation_page.build_page(open_run(run.path / "evaluation"))
    audit = audit_page.build_page(open_run(run.path / "audit"))
    monitor = monitor_page.build_page(open_run(run.path / "monitor"))
    sections = [*guard.sections[:-1], *_embed_page(audit), *_embed_page(monitor)]
    return replace(guard, title=f"Audit and guard of {policy}", sections=sections)


def _build_harden_page(run: Run) -> Page:
    summary = run.read_result(_HardenSummary)
    text = (
        "Each round trains the policy's network further and is audited under the original sizes. "
        "Those audits choose the best round, so only fresh episodes can judge it."
    )
    sections = [Section("Rounds", [text], tables=[build_rounds_table(asdict(summary))])]
    if summary.best_round:
        sections[:0] = _embed_page(comparison_page.build_page(open_run(run.path / "judgement")))
    return Page(f"Hardening of {summary.policy}", summary.verdict, [], sections)


def _embed_page(stage: Page) -> list[Section]:
    """Return a stage's page as sections, without the last, which lists its settings."""
    return [Section(stage.title, [stage.verdict, *stage.context]), *stage.sections[:-1]]
