"""The result of `compare`, and its regression gate."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from recaudit.env.protocol import Sizes
from recaudit.errors import check_number
from recaudit.evaluate.config import MARGIN
from recaudit.evaluate.results import ConditionResult
from recaudit.evaluate.tracking import AxisTracking
from recaudit.gate import Gate, evaluate_lower_bound
from recaudit.stats import Rate
from recaudit.store.files import read_json, write_json
from recaudit.store.runs import FORMAT, check_format
from recaudit.store.validation import validate_record

OUTDATED_RESULT = (
    "An earlier recaudit version stored this comparison, without a common fall rule or checks of "
    "tracking, command ranges and physics. Run `recaudit compare` with a new --out."
)
_GATE_FILE = "gate.json"
_MAX_LISTED_DIFFERENCES = 8


@dataclass(frozen=True, kw_only=True)
class Side:
    """The results of one of the two policies."""

    policy: str
    survival: Rate
    tracking_error: float
    diverged_episodes: int


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Two policies on matched episodes. The gain is B's survival minus A's."""

    path: Path
    a: Side
    b: Side
    gain: float
    gain_interval: tuple[float, float]
    p_value: float
    only_a_survived: int
    only_b_survived: int
    episodes: int
    push: Sizes
    probe: Sizes
    unit: str
    pushes: str
    conditions: str = "nominal"
    across_conditions: dict[str, ConditionResult] = field(default_factory=dict)
    command_ranges: tuple[Sizes, ...]
    """Forward, sideways and yaw: what both policies were trained for, or the one command given."""
    further_command_ranges: dict[str, Sizes] = field(default_factory=dict)
    """The same for the commands after `yaw`, by name."""
    b_walks: bool
    b_walk_test: str = ""
    """The description of B's walk test."""
    tracking: dict[str, AxisTracking] = field(default_factory=dict)
    """By command axis. Empty in a result that an earlier version stored."""
    tracking_in_a_scene: dict[str, AxisTracking] = field(default_factory=dict)
    """The same with B in A's scene. Measured only if B has other physics and tracks worse in it."""
    narrowed_ranges: tuple[str, ...] = ()
    """One phrase per command of A whose range B lacks or does not cover."""
    physics_differences: tuple[str, ...] = ()
    """One phrase per field in which the compiled simulation models differ."""
    fall_rule: str | None = None
    """The fall rule of A, which applies to both policies."""
    delay_s: float | None = None
    """From the push to the probe. None if each policy waited 15 of its own control steps."""
    notes: tuple[str, ...]
    engine: str
    seed: int
    seconds: float

    def against_margin(self, margin: float = MARGIN, *, allow_scene_change: bool = False) -> Gate:
        """Evaluate the regression gate. The reason of a failed gate names every failed criterion.

        Args:
            margin: The interval of the gain must rule out a loss of survival larger than this.
            allow_scene_change: Whether B may have other physics than A. An axis that B tracks
                worse only in its own scene, and not in A's, then does not fail the gate either.
        """
        check_number("margin", margin, 0, 1)
        survival = evaluate_lower_bound(
            -margin, self.gain, self.gain_interval, "the gain", self.episodes, "episodes"
        )
        failures = [] if self.tracking else [OUTDATED_RESULT]
        if not self.b_walks:
            failures.append(f"B fails the walk test: {self.b_walk_test or 'see the notes'}")
        waived_axes = self.get_scene_regressions() if allow_scene_change else []
        failures += [
            f"B tracks the {axis} command worse: its mean error is {each.error_b:.3f} {each.unit} "
            f"against A's {each.error_a:.3f}, an increase of {each.increase:.3f} (95% interval "
            f"{each.increase_interval[0]:.3f} to {each.increase_interval[1]:.3f}) with a margin "
            f"of {each.margin:g}"
            for axis, each in self.tracking.items()
            if each.regressed and axis not in waived_axes
        ]
        if self.narrowed_ranges:
            failures.append(describe_narrowed_ranges(self.narrowed_ranges))
        if self.physics_differences and not allow_scene_change:
            physics = describe_physics_differences(self.physics_differences)
            failures.append(f"{physics} If that is intended, give --allow-scene-change.")
        if failures:
            failures += [] if survival.passed else [f"In survival, {survival.reason}"]
            return Gate(False, " ".join(f"{each.removesuffix('.')}." for each in failures))
        if not survival.passed:
            return survival
        physics = "is allowed to differ" if self.physics_differences else "is the same"
        scope = " in A's scene" if waived_axes else ""
        return Gate(
            True,
            f"{survival.reason} B covers A's command ranges, tracks no axis clearly worse{scope}, "
            f"and its physics {physics}.",
        )

    def get_scene_regressions(self) -> list[str]:
        """Return the axes that B tracks clearly worse than A in its own scene, but not in A's."""
        return [
            axis
            for axis, each in self.tracking_in_a_scene.items()
            if self.tracking[axis].regressed and not each.regressed
        ]


def describe_narrowed_ranges(ranges: tuple[str, ...]) -> str:
    """Return `Comparison.narrowed_ranges` as a sentence."""
    return f"B has a narrowed command range: {'; '.join(ranges)}."


def describe_physics_differences(differences: tuple[str, ...]) -> str:
    """Return the first of `Comparison.physics_differences` as a sentence."""
    listed = list(differences[:_MAX_LISTED_DIFFERENCES])
    if omitted_count := len(differences) - len(listed):
        listed.append(f"and {omitted_count} more under physics_differences in summary.json")
    return f"B's scene has other physics: {'; '.join(listed)}."


@dataclass(frozen=True, kw_only=True)
class GateSettings:
    """The arguments of a comparison's latest gate. They are stored apart from its episodes."""

    margin: float = MARGIN
    allow_scene_change: bool = False

    @classmethod
    def load(cls, run_directory: Path) -> GateSettings | None:
        """Return the settings stored in `run_directory`, or None if there are none."""
        if not (path := run_directory / _GATE_FILE).is_file():
            return None
        fix = "Run the `recaudit compare` command again."
        settings = validate_record(document := read_json(path, fix), cls, path, fix)
        check_format(document.get("format"), FORMAT, path)
        return settings

    def save(self, run_directory: Path) -> None:
        """Replace the settings stored in `run_directory`."""
        write_json(run_directory / _GATE_FILE, {"format": FORMAT, **asdict(self)})
