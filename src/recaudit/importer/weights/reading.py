"""Detect a network's format by its content, and convert it to ONNX."""

import zipfile
from pathlib import Path

import onnx

from recaudit.errors import RecauditError
from recaudit.importer.draft import Draft, IncompleteImportError
from recaudit.importer.weights.advice import make_pickle_error
from recaudit.importer.weights.brax import read_brax
from recaudit.importer.weights.rsl_rl import read_rsl_rl
from recaudit.networks.network import read_onnx

_PICKLE = b"\x80"
_ZIP = b"PK"


def read_network(path: Path, draft: Draft, trust_torchscript: bool = False) -> onnx.ModelProto:
    """Return an ONNX or TorchScript file, or a Brax or rsl_rl checkpoint, as an ONNX model."""
    if path.is_dir():
        return read_brax(path, draft)
    with path.open("rb") as stream:
        head = stream.read(2)
    if head.startswith(_PICKLE):
        raise make_pickle_error(path)
    if head != _ZIP:
        return read_onnx(path)
    if any(name.endswith("/constants.pkl") for name in _list_members(path)):
        return _read_torchscript(path, draft, trust_torchscript)
    return read_rsl_rl(path, draft)


def _read_torchscript(path: Path, draft: Draft, is_trusted: bool) -> onnx.ModelProto:
    if not is_trusted:
        raise IncompleteImportError(
            f"{path} is TorchScript, and loading it runs the code in it. If you trust the file, "
            "add --trust-torchscript (trust_torchscript=True in Python) to convert it to ONNX.",
            ["--trust-torchscript"],
        )
    try:
        from recaudit.importer.weights.torchscript import convert_torchscript
    except ImportError as error:
        raise RecauditError(
            f"{path} is TorchScript, and converting it needs PyTorch ({error}). Install the torch "
            "extra: pip install '.[torch]' in recaudit's checkout."
        ) from error
    return convert_torchscript(path, draft)


def _list_members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile as error:
        raise RecauditError(f"{path} is a truncated archive. Copy it again.") from error
