"""Render a scene off screen, on an OpenGL backend that works with or without a display."""

import functools
import importlib
import os
import subprocess
import sys
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

from recaudit.errors import RecauditError, check_count
from recaudit.policy.directory import EnvSpec
from recaudit.replay.scene import MAX_ROBOTS, RenderScene, RenderState, get_heading

_MAX_PIXELS = 4096
"""Per side. Every current OpenGL driver supports this framebuffer size."""
_FRONT_RIGHT_AZIMUTH = np.radians(130)
_INSTALL_HINT = (
    "Install OSMesa or EGL: `sudo apt-get install libosmesa6` on Debian and Ubuntu, or "
    "`sudo dnf install mesa-libEGL mesa-dri-drivers` on Fedora."
)
_BACKEND_TEST = """
import mujoco
context = mujoco.GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
"""
_TIMEOUT_S = 120


class Camera:
    """A context manager that renders RGB images. Construction is slow, so reuse one."""

    def __init__(self, env_spec: EnvSpec, width: int, height: int) -> None:
        check_count("The image width", width, 1, _MAX_PIXELS)
        check_count("The image height", height, 1, _MAX_PIXELS)
        self.scene = RenderScene(env_spec)
        model = self.scene.model
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        self._mjv_scene = mujoco.MjvScene(model, maxgeom=MAX_ROBOTS * model.ngeom + 1000)
        self._mjv_scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._camera, self._rect = mujoco.MjvCamera(), mujoco.MjrRect(0, 0, width, height)
        self._gl = _make_gl_context(width, height)
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

    def __enter__(self) -> Camera:
        return self

    def __exit__(self, *_: object) -> None:
        self._gl.make_current()
        self._context.free()
        self._gl.free()

    def render_state(self, state: RenderState) -> UInt8[np.ndarray, "height width 3"]:
        scene, mjv_scene, static = self.scene, self._mjv_scene, mujoco.mjtCatBit.mjCAT_STATIC
        scene.set_view(self._camera, state.view)
        data = scene.set_qpos(state.robots[0][0])
        mujoco.mjv_updateScene(
            scene.model, data, scene.option, None, self._camera, static, mjv_scene
        )
        for geom in mjv_scene.geoms[: mjv_scene.ngeom]:
            if geom.type == mujoco.mjtGeom.mjGEOM_PLANE.value:
                geom.category = mujoco.mjtCatBit.mjCAT_DECOR  # prevents shadow acne
        scene.add_geoms(mjv_scene, state)
        pixels = np.empty((self._rect.height, self._rect.width, 3), np.uint8)
        self._gl.make_current()
        mujoco.mjr_render(self._rect, mjv_scene, self._context)
        mujoco.mjr_readPixels(pixels, None, self._rect, self._context)
        return pixels[::-1].copy()

    def render_pose(self, qpos: Float[np.ndarray, " nq"]) -> UInt8[np.ndarray, "height width 3"]:
        """Render the robot at `qpos` from its front right, scaled to fill the image."""
        span_m = self.scene.size_m * max(1.3, 1.1 * self._rect.height / self._rect.width)
        azimuth = get_heading(self.scene.robot, qpos) + _FRONT_RIGHT_AZIMUTH
        view = self.scene.make_view(self.scene.get_base_position(qpos), azimuth, span_m)
        return self.render_state(RenderState(view, [(qpos, None)]))


def has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def require_gl() -> str:
    """Return the backend in `MUJOCO_GL`, or else the first that renders. Raise if none does."""
    if requested := os.environ.get("MUJOCO_GL", "").strip().lower():
        if error := _get_backend_error(requested):
            raise RecauditError(
                f"MUJOCO_GL is '{requested}', which cannot render ({error}). Unset it to select a "
                f"backend automatically. If that also fails: {_INSTALL_HINT}"
            )
        return requested
    for name in ("egl", "osmesa", "glfw") if sys.platform == "linux" else ("on",):
        if (name != "glfw" or has_display()) and not _get_backend_error(name):
            return name
    raise RecauditError(f"Rendering needs an OpenGL library, and none works. {_INSTALL_HINT}")


def _make_gl_context(width: int, height: int) -> Any:
    name = require_gl()
    # `mujoco.GLContext` is bound at import time, so a later selection needs the backend's module.
    module = f"mujoco.{name}" if name in ("egl", "osmesa") else "mujoco"
    was_set = "PYOPENGL_PLATFORM" in os.environ
    try:
        return importlib.import_module(module).GLContext(width, height)
    except (ImportError, AttributeError, RuntimeError) as error:
        raise RecauditError(
            f"This process has already loaded an OpenGL backend other than {name} ({error}). "
            f"Set MUJOCO_GL={name} before Python starts."
        ) from error
    finally:
        if not was_set:  # MuJoCo sets it on that import
            os.environ.pop("PYOPENGL_PLATFORM", None)


@functools.cache
def _get_backend_error(name: str) -> str | None:
    # Test in a subprocess: PyOpenGL binds to its first backend, even a missing one, and a broken
    # driver can abort.
    command, env = [sys.executable, "-P", "-c", _BACKEND_TEST], os.environ | {"MUJOCO_GL": name}
    try:
        process = subprocess.run(command, env=env, capture_output=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"timeout after {_TIMEOUT_S} s"
    lines = process.stderr.decode(errors="replace").splitlines()
    errors = (line.strip() for line in lines if "Error: " in line)
    return next(errors, f"exit code {process.returncode}") if process.returncode else None
