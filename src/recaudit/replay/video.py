"""Validate the output path of a clip, and encode its frames as MP4 or GIF."""

import io
import itertools
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import imageio_ffmpeg
from PIL import Image

from recaudit.errors import RecauditError
from recaudit.replay.clip import FPS
from recaudit.store.files import write_bytes

_SIGNATURE = "Made by recaudit replay"
"""Metadata comment of every clip. Only a file that contains it is overwritten."""
_MAX_HEADER_BYTES = 1 << 20
_GIF_COLORS = 127


def check_output_path(out: Path) -> None:
    """Raise unless `out` is a directory, a new MP4 or GIF path, or an earlier clip."""
    if not _is_directory(out) and out.suffix.lower() not in (".mp4", ".gif"):
        raise RecauditError(f"Cannot write {out}. Give --out a .mp4 or .gif file, or a directory.")
    directory = out if _is_directory(out) else out.parent
    nearest = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise RecauditError(f"Cannot write {out}: {nearest} is a file. Choose another --out.")
    if out.is_file():
        with out.open("rb") as stream:
            if _SIGNATURE.encode() not in stream.read(_MAX_HEADER_BYTES):
                raise RecauditError(
                    f"{out} exists, and `recaudit replay` did not make it. Choose another --out, "
                    "or delete it first."
                )
    if out.suffix.lower() != ".gif":
        _find_ffmpeg()


def resolve_output_path(out: Path, name: str) -> Path:
    """Return `out`, or `out/name.mp4` if `out` is a directory."""
    path = out / f"{name}.mp4" if _is_directory(out) else out
    check_output_path(path)
    return path


def write_video(path: Path, images: Iterable[Image.Image], frame_counts: Sequence[int]) -> None:
    """Write `images` to `path` atomically, repeating each by its entry of `frame_counts`."""
    encode = _encode_gif if path.suffix.lower() == ".gif" else _encode_mp4
    data = encode(images, frame_counts)
    check_output_path(path)  # a file may have been created during rendering
    write_bytes(path, data)


def _is_directory(out: Path) -> bool:
    return out.is_dir() or not out.suffix


def _find_ffmpeg() -> str:
    try:
        return str(imageio_ffmpeg.get_ffmpeg_exe())
    except RuntimeError as error:
        raise RecauditError("MP4 needs ffmpeg. Install it, or give --out a .gif file.") from error


def _encode_gif(images: Iterable[Image.Image], frame_counts: Sequence[int]) -> bytes:
    """Use a global palette without dithering, so that uniform regions compress well."""
    buffered = list(images)
    samples, (width, height) = (
        [*buffered[:: -(-len(buffered) // 24)], buffered[-1]],
        buffered[0].size,
    )
    samples += [image for image, count in zip(buffered, frame_counts, strict=True) if count > 1]
    mosaic = Image.new("RGB", (width, height * len(samples)))
    for row, image in enumerate(samples):
        mosaic.paste(image, (0, row * height))
    palette = mosaic.quantize(_GIF_COLORS, Image.Quantize.MAXCOVERAGE, kmeans=2)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in buffered)
    stream, durations = io.BytesIO(), [1000 * count // FPS for count in frame_counts]
    options = {"duration": durations, "loop": 0, "comment": _SIGNATURE}
    first.save(stream, "GIF", save_all=True, append_images=rest, **options)
    return stream.getvalue()


def _encode_mp4(images: Iterable[Image.Image], frame_counts: Sequence[int]) -> bytes:
    """Encode H.264 for browsers. `imageio_ffmpeg.write_frames` would ignore an ffmpeg failure."""
    rest = iter(images)
    first = next(rest)
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        path = Path(directory, "clip.mp4")
        source = f"-f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -r {FPS} -i -"
        codec = "-c:v libx264 -crf 20 -preset veryfast -pix_fmt yuv420p -movflags +faststart"
        command = [_find_ffmpeg(), "-v", "error", *source.split(), *codec.split()]
        command += ["-metadata", f"comment={_SIGNATURE}", str(path)]
        # A broken pipe means that ffmpeg has exited; its log has the cause.
        with (
            suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as ffmpeg,
        ):
            assert ffmpeg.stdin is not None
            for image, count in zip(itertools.chain([first], rest), frame_counts, strict=True):
                ffmpeg.stdin.writelines([image.tobytes()] * count)
        if ffmpeg.wait() or not path.is_file():
            log.seek(0)
            cause = log.read().decode(errors="replace").strip() or f"exit code {ffmpeg.returncode}"
            raise RecauditError(f"ffmpeg could not write MP4 ({cause}). Give --out a .gif file.")
        return path.read_bytes()
