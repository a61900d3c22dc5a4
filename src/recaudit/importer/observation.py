"""Resolve the drafted observation terms: apply overrides by name, and refuse unknown terms."""

from typing import Any

from recaudit.errors import RecauditError, check_choice
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.settings import UNSET
from recaudit.importer.term_names import JOINT_KINDS, LABEL, find_unsupported


def resolve_terms(draft: Draft) -> list[dict[str, Any]]:
    """Return the terms with each `terms.NAME` applied. NAME is a kind or a source's label."""
    drafted = draft.get("observation.terms") or []
    terms = [_apply_overrides(term, draft) for term in drafted]
    names = dict.fromkeys(name for term in [*drafted, *terms] for name in _get_term_names(term))
    for key in [key for key in draft.entries if key.startswith("terms.")] if terms else ():
        if draft.is_given(key):
            check_choice("term", key.removeprefix("terms."), names)
        elif key.removeprefix("terms.") not in names or draft.is_given("observation.terms"):
            del draft.entries[key]  # it took no effect, so it must not be reported
    labelled = [(term.pop(LABEL, None), term) for term in terms]
    unknown = [label for label, term in labelled if label and "kind" not in term]
    if needs := [f"{label} needs {need}" for label in unknown if (need := find_unsupported(label))]:
        raise RecauditError(
            f"This policy is out of scope: {'; '.join(needs)}. An audit takes policies that follow "
            "a velocity command and sense only their own body."
        )
    for label in unknown:
        draft.mark_missing(
            f"terms.{label}.kind",
            "this term is not a known one. Give the kind that it equals, or `custom` with "
            f"terms.{label}.size and --term {label}=FILE.py:FUNCTION.",
        )
    for label, term in labelled:
        if term.get("kind") == "custom" and label:
            term.setdefault("name", label)
        if term.get("kind") == "clock" and "frequency_hz" not in term:
            draft.mark_missing("terms.clock.frequency_hz", "gait cycles per second, 1 / period.")
        if term.get("kind") == "clock" and "rest_below" not in term:
            term.pop("rest", None)
    if draft.get("observation.stacking") == "frame" and not draft.is_given("observation.terms"):
        lengths = {term.get("history", 1) for term in terms}
        if len(lengths) == 1 and (length := lengths.pop()) != 1:
            origin = draft.entries["observation.terms"][0].origin
            draft.record(origin, {"observation.history": length})
            for term in terms:
                del term["history"]
    return terms


def _get_term_names(term: dict[str, Any]) -> list[str]:
    return [str(term[key]) for key in ("kind", LABEL, "name") if key in term]


def _apply_overrides(term: dict[str, Any], draft: Draft) -> dict[str, Any]:
    """Return `term` with its overrides. Assumptions only add; user terms take only settings."""
    keys = [f"terms.{name}" for name in _get_term_names(term)]
    changes = [entry for key in keys for entry in draft.entries.get(key, ())]
    result = dict(term)
    if not draft.is_given("observation.terms"):
        # A config's options apply only to the kind, and the point of measurement, that it meant.
        given = {k: v for e in changes if e.rank == Rank.GIVEN for k, v in e.value.items()}
        kind = given.get("kind", term.get("kind"))
        if kind not in JOINT_KINDS:
            result.pop("joints", None)
        if kind != "linear_velocity" or given.get("site", UNSET) != UNSET:
            result.pop("point", None)
    for entry in sorted(changes, key=lambda entry: entry.rank)[::-1]:
        if entry.rank == Rank.GIVEN or not draft.is_given("observation.terms"):
            result = entry.value | result if entry.rank == Rank.ASSUMED else result | entry.value
    return {key: value for key, value in result.items() if value not in (None, UNSET)}
