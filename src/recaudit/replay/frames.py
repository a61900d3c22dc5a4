"""Compose video frames: a headline, the panels in columns, and their captions."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from recaudit.progress import Progress
from recaudit.replay.camera import Camera
from recaudit.replay.clip import Clip, Keyframe, Panel
from recaudit.replay.panel import (
    CameraController,
    Caption,
    format_clock,
    format_outcome,
    format_pushes,
    format_verdict,
)
from recaudit.replay.scene import Color

_BACKGROUND, _WHITE, _GRAY = (24, 28, 36), (255, 255, 255), (170, 178, 190)
# Layout units, in which a frame is 880 wide.
_WIDTH, _HEADER, _VIEWPORT, _ROW, _MARGIN = 880, 46, 350, 28, 12


def render_frames(
    clip: Clip, keyframes: Sequence[Keyframe], width: int, progress: Progress
) -> Iterator[Image.Image]:
    """Yield one RGB image per keyframe. Its width and height are even, as H.264 requires."""
    scale, column_width, gap = width / _WIDTH, _WIDTH / len(clip.panels), 2 * (len(clip.panels) > 1)
    row_count = 2 + any(panel.tau is not None for panel in clip.panels)
    height = (_HEADER + _VIEWPORT + row_count * _ROW + _MARGIN) * scale
    viewport = round((column_width - gap) * scale), round(_VIEWPORT * scale)
    with ExitStack() as stack:
        policies = {panel.policy.wiring: panel.policy for panel in reversed(clip.panels)}
        cameras = {key: stack.enter_context(Camera(p, *viewport)) for key, p in policies.items()}
        controllers = [
            CameraController(clip, p, cameras[p.policy.wiring].scene) for p in clip.panels
        ]
        for index, keyframe in enumerate(keyframes):
            progress("Rendering", index, len(keyframes))
            canvas = _Canvas((width + width % 2, 2 * round(height / 2)), scale)
            y, time_s = _HEADER / 2, keyframe.time_s
            canvas.draw_text(keyframe.headline, _MARGIN, y, 21, max_width=_WIDTH - 190, bold=True)
            canvas.draw_text(format_clock(keyframe), _WIDTH - _MARGIN, y, 14, _GRAY, anchor="rm")
            for column, panel in enumerate(clip.panels):
                state = controllers[column].get_state(time_s)
                pixels = cameras[panel.policy.wiring].render_state(state)
                corner = round(column * (column_width + gap) * scale), round(_HEADER * scale)
                canvas.image.paste(Image.fromarray(pixels), corner)
                x = column * column_width + _MARGIN
                canvas.draw_captions(clip, panel, time_s, x, column_width - 2 * _MARGIN)
            yield canvas.image


class _Canvas:
    """An image addressed in layout units. `y` is the vertical center of an element."""

    def __init__(self, size: tuple[int, int], scale: float) -> None:
        self.image, self._scale = Image.new("RGB", size, _BACKGROUND), scale
        self._draw = ImageDraw.Draw(self.image)

    def draw_captions(
        self, clip: Clip, panel: Panel, time_s: float, x: float, width: float
    ) -> None:
        y = _HEADER + _VIEWPORT + (_MARGIN + _ROW) / 2
        self.draw_text(panel.title, x, y, 17, max_width=width, bold=True)
        left = x
        for text, color in format_pushes(panel, clip.kind, time_s):
            left += self.draw_text(text, left, y + _ROW, 17, color, max_width=width / 2 - 10) + 20
        if outcome := format_outcome(panel, time_s):
            self.draw_badge(outcome, x, _HEADER + 26, 17)
        if panel.tau is not None and (verdict := format_verdict(panel, time_s)):
            (score, caption), y, left, length = verdict, y + 2 * _ROW, x + 100, 120
            self.draw_text(f"Score {score:.2f}", x, y, 17)
            self.draw_box(left, left + length, y, 10, (70, 78, 92))
            self.draw_box(left, left + length * min(max(score, 0), 1), y, 10, caption.color)
            threshold = left + length * (1 - panel.tau)
            self.draw_box(threshold - 1, threshold + 1, y, 20, _WHITE)
            self.draw_badge(caption, left + length + 12, y, 14)

    def draw_box(self, left: float, right: float, y: float, height: float, color: Color) -> None:
        corners = (left, y - height / 2, right, y + height / 2)
        self._draw.rectangle([round(value * self._scale) for value in corners], color)

    def draw_badge(self, caption: Caption, x: float, y: float, size: float) -> None:
        length = _load_font(size * self._scale, True).getlength(caption.text) / self._scale
        self.draw_box(x, x + length + size, y, 1.7 * size, caption.color)
        self.draw_text(caption.text, x + size / 2, y, size, bold=True)

    def draw_text(
        self,
        text: str,
        x: float,
        y: float,
        size: float,
        color: Color = _WHITE,
        *,
        max_width: float = _WIDTH,
        bold: bool = False,
        anchor: str = "lm",
    ) -> float:
        """Draw one line, scaled down and then truncated to `max_width`, and return its width."""
        scale, text = self._scale, " ".join(text.split())[:200]
        width = _load_font(size * scale, bold).getlength(text) / scale
        font = _load_font(size * scale * max(0.7, min(1, 0.97 * max_width / max(width, 1))), bold)
        while font.getlength(text) > max_width * scale and len(text) > 1:
            text = text[:-2] + "\N{HORIZONTAL ELLIPSIS}"
        self._draw.text((round(x * scale), round(y * scale)), text, color, font, anchor)
        return font.getlength(text) / scale


@functools.cache
def _load_font(pixels: float, bold: bool) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's bundled font, which is always installed and covers most alphabets."""
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", name), pixels)
