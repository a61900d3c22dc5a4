"""The choice of physics engine and its parallelism."""

from dataclasses import dataclass

from recaudit.errors import check_choice, check_count

ENGINES = ("auto", "mujoco", "mjx", "warp")


@dataclass(frozen=True, kw_only=True)
class Compute:
    """On the `mujoco` engine, neither `lanes` nor `threads` changes a result."""

    engine: str = "auto"
    """`auto` is `mujoco` on a CPU, and elsewhere the first of `warp`, `mjx` and `mujoco` that runs."""
    lanes: int | None = None
    """The maximum number of environments per device. Default: by engine and cores."""
    threads: int | None = None
    """Physics threads of the `mujoco` engine. Default: every core."""

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)
        if self.lanes is not None:
            check_count("lanes", self.lanes, 1, 262_144)
        if self.threads is not None:
            check_count("threads", self.threads, 1, 1024)
