"""Settings of a replay."""

from dataclasses import dataclass

from recaudit.engines.config import ENGINES
from recaudit.env.protocol import check_seed
from recaudit.errors import RecauditError, check_choice, check_count


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """Selects the content of a clip. By default, a case in which one of two robots falls."""

    snapshot: int | None = None
    """Audits only: the `snapshot` in `scores.csv` to fork into its branches."""
    branch: int | None = None
    """Zero-based index of a single branch of `snapshot`."""
    episode: int | None = None
    """Evaluations and comparisons only: the `episode` in `episodes.csv`."""
    seed: int = 0
    """Selects among the default cases. The run determines every random sample."""
    width: int = 880
    """Pixels."""
    engine: str = "auto"
    """`auto` selects the run's engine. Another engine may change an outcome."""

    def __post_init__(self) -> None:
        if self.branch is not None and self.snapshot is None:
            raise RecauditError(f"--branch {self.branch} needs a snapshot. Give --snapshot N.")
        check_seed(self.seed)
        check_count("--width", self.width, 240, 3840)
        check_choice("engine", self.engine, ENGINES)
