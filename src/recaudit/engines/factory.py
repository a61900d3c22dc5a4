"""Create the engine that a `Compute` selects."""

from dataclasses import replace

import jax
import mujoco

from recaudit.engines.base import Engine
from recaudit.engines.config import Compute
from recaudit.engines.mujoco_batch import MujocoEngine
from recaudit.errors import RecauditError


def resolve_compute(compute: Compute, model: mujoco.MjModel) -> Compute:
    """Return `compute` with `auto` and the default number of environments resolved."""
    on_cpu = jax.default_backend() == "cpu"
    engine = compute.engine
    if engine == "auto":
        candidates = () if on_cpu else ("warp", "mjx")
        engine = next((name for name in candidates if _supports_model(name, model)), "mujoco")
    elif engine == "warp":
        make_engine(compute, model, 0)  # a missing extra must be reported before a run is begun
    num_envs = 1024 if engine == "mujoco" else 128 if on_cpu else 8192
    return replace(compute, engine=engine, lanes=compute.lanes or num_envs)


def make_engine(compute: Compute, model: mujoco.MjModel, pushed_body: int) -> Engine:
    """Create the engine of a resolved `compute`."""
    if compute.engine == "mujoco":
        return MujocoEngine(model, pushed_body, compute.threads)
    # MJX takes seconds to import, and Warp is optional.
    if compute.engine == "warp":
        from recaudit.engines.warp import WarpEngine

        return WarpEngine(model, pushed_body)
    from recaudit.engines.mjx import MjxEngine

    return MjxEngine(model, pushed_body)


def _supports_model(engine: str, model: mujoco.MjModel) -> bool:
    try:
        make_engine(Compute(engine=engine), model, 0)
    except RecauditError:
        return False
    return True
