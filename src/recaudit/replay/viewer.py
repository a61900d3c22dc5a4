"""Play a clip in MuJoCo's interactive viewer."""

import itertools
import time
import warnings
from collections.abc import Sequence

from recaudit.errors import RecauditError
from recaudit.replay.camera import has_display
from recaudit.replay.clip import FPS, Clip, Keyframe, Panel
from recaudit.replay.panel import (
    CameraController,
    format_clock,
    format_outcome,
    format_pushes,
    format_verdict,
)
from recaudit.replay.scene import RenderScene


def require_display() -> None:
    """Raise if no window can be created, since MuJoCo's viewer would then block indefinitely."""
    if not has_display() or not _can_create_window():
        raise RecauditError(
            "--viewer needs a display with OpenGL, and none is available. Omit it to write a "
            "video, which needs no display, or copy the run to a desktop."
        )


def play_clip(clip: Clip, keyframes: Sequence[Keyframe]) -> None:
    """Loop over the panels until the window is closed. Each model gets its own window in turn."""
    for _, panels in itertools.groupby(clip.panels, lambda panel: panel.policy.wiring):
        _play_in_window(clip, list(panels), keyframes)


def _can_create_window() -> bool:
    import glfw

    with warnings.catch_warnings(action="ignore"):
        if not glfw.init():
            return False
        glfw.window_hint(glfw.VISIBLE, False)
        window = glfw.create_window(16, 16, "", None, None)
        glfw.terminate()
    return bool(window)


def _play_in_window(clip: Clip, panels: list[Panel], keyframes: Sequence[Keyframe]) -> None:
    import mujoco.viewer

    scene = RenderScene(panels[0].policy)
    controllers = [CameraController(clip, panel, scene) for panel in panels]
    data = mujoco.MjData(scene.model)
    try:
        window = mujoco.viewer.launch_passive(
            scene.model, data, show_left_ui=False, show_right_ui=False
        )
    except RuntimeError as error:
        raise RecauditError(f"{error}. Run `mjpython -m recaudit replay ... --viewer`.") from error
    with window:
        # The user controls rotation and zoom, so start at the clip's largest distance.
        view = controllers[0].get_state(keyframes[-1].time_s).view
        scene.set_view(window.cam, view._replace(distance_m=1.3 * view.distance_m))
        sequence = itertools.product(zip(panels, controllers, strict=True), keyframes)
        for (panel, controller), keyframe in itertools.cycle(sequence):
            deadline = time.monotonic() + keyframe.frame_count / FPS
            state = controller.get_state(keyframe.time_s)
            with window.lock():
                scene.set_lookat(window.cam, state.view.lookat_w)
                data.qpos[:] = state.robots[0][0]
                mujoco.mj_forward(scene.model, data)
                window.user_scn.ngeom = 0
                scene.add_geoms(window.user_scn, state._replace(robots=state.robots[1:]))
            window.set_texts((None, None, _format_overlay(clip, panel, keyframe), None))
            while window.is_running():
                window.sync()
                time.sleep(min(max(deadline - time.monotonic(), 0), 1 / FPS))
                if time.monotonic() >= deadline:
                    break
            else:
                return


def _format_overlay(clip: Clip, panel: Panel, keyframe: Keyframe) -> str:
    lines = [keyframe.headline, panel.title, format_clock(keyframe)]
    lines += [caption.text for caption in format_pushes(panel, clip.kind, keyframe.time_s)]
    if verdict := format_verdict(panel, keyframe.time_s):
        lines.append(f"Score {verdict[0]:.2f}, {verdict[1].text}")
    if outcome := format_outcome(panel, keyframe.time_s):
        lines.append(outcome.text)
    return "\n".join(lines)
