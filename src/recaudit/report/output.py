"""Write the report directory. Each file holds a marker, and only marked files are replaced."""

import io
from pathlib import Path

from matplotlib.image import imsave

from recaudit.errors import RecauditError
from recaudit.report.page import Page, Picture, render_html
from recaudit.store.files import write_bytes

PAGE_FILE = "report.html"
_MARKER_SEARCH_BYTES = 512


def check_output_directory(directory: Path) -> None:
    """Raise if `directory` is a file, or holds a report.html without the marker."""
    if directory.exists() and not directory.is_dir():
        raise RecauditError(f"{directory} is a file; expected a directory. Choose another --out.")
    _check_replaceable(directory / PAGE_FILE)


def write_page(page: Page, directory: Path) -> list[Path]:
    """Write `page` and its pictures, replacing any earlier report. Return the picture paths."""
    images = {picture.file: _encode_png(picture) for picture in page.pictures}
    files = {**images, PAGE_FILE: render_html(page, images, _format_marker(PAGE_FILE))}
    for name in files:
        _check_replaceable(directory / name)
    for name, data in files.items():
        write_bytes(directory / name, data)
    for path in list(directory.glob("*.png")):
        if path.name not in files and _has_marker(path):
            path.unlink(missing_ok=True)
    return [directory / name for name in images]


def _format_marker(name: str) -> str:
    """Return the marker of file `name`. It includes the name, so a renamed copy is never replaced."""
    return f"recaudit report ({name})"


def _encode_png(picture: Picture) -> bytes:
    stream, metadata = io.BytesIO(), {"Software": _format_marker(picture.file)}
    imsave(stream, picture.pixels, format="png", metadata=metadata)
    return stream.getvalue()


def _has_marker(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as stream:
        header = stream.read(_MARKER_SEARCH_BYTES)
    return _format_marker(path.name).encode(errors="replace") in header


def _check_replaceable(path: Path) -> None:
    if (path.exists() or path.is_symlink()) and not _has_marker(path):
        raise RecauditError(
            f"{path} exists, and `recaudit report` did not write it. Move it, or choose another --out."
        )
