"""The data model of a report page, and its HTML rendering."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import numpy as np
from jaxtyping import Shaped

from recaudit.report.tables import Table
from recaudit.store.files import read_json
from recaudit.store.runs import MANIFEST, Run


class Picture(NamedTuple):
    """An image. `name` is the stem of its PNG file."""

    name: str
    alt: str
    pixels: Shaped[np.ndarray, "height width channels"]

    @property
    def file(self) -> str:
        return f"{self.name}.png"


class Card(NamedTuple):
    """One snapshot, and the command that replays it."""

    title: str
    lines: Sequence[str]
    picture: Picture | None = None
    command: str | None = None


@dataclass(frozen=True)
class Section:
    """A titled part of a page. Every string is plain text."""

    title: str
    text: Sequence[str] = ()
    picture: Picture | None = None
    tables: Sequence[Table] = ()
    numbers: Sequence[Table] = ()
    """The counts and intervals behind the picture. They are collapsed by default."""
    cards: Sequence[Card] = ()
    command: str | None = None


@dataclass(frozen=True)
class Page:
    """A report, whose `verdict` is one sentence."""

    title: str
    verdict: str
    context: Sequence[str]
    sections: Sequence[Section]

    @property
    def pictures(self) -> list[Picture]:
        found = [(each.picture, *(card.picture for card in each.cards)) for each in self.sections]
        return [picture for pictures in found for picture in pictures if picture is not None]


def render_html(page: Page, images: Mapping[str, bytes], generator: str) -> bytes:
    """Render `page` with the PNG data in `images`, keyed by file name, embedded."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("recaudit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    encoded = {name: base64.b64encode(data).decode() for name, data in images.items()}
    template = environment.get_template("report.html")
    return template.render(page=page, images=encoded, generator=generator).encode(errors="replace")


def build_provenance(run: Run, facts: Mapping[str, str]) -> Section:
    """Return the last section of every page: `facts` about `run`, its settings and versions."""
    versions = read_json(run.path / MANIFEST).get("versions", {})
    rows = {**facts, "Seed": str(run.settings.get("seed")), "Versions": _format_value(versions)}
    settings = [(key, text) for key, v in run.settings.items() if (text := _format_value(v))]
    return Section(
        "Sizes, units, seeds and versions",
        tables=[Table("", (), list(rows.items()))],
        numbers=[Table(f"Every setting in {MANIFEST}", (), settings)],
    )


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {text}" for key, v in value.items() if (text := _format_value(v)))
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    return "" if value is None else str(value)
