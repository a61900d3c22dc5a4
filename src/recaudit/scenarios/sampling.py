"""Random samples that depend only on the seed and the episode index, never on batching."""

import zlib
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from recaudit.env.conditions import Conditions
from recaudit.env.protocol import WALK_S, Sizes
from recaudit.env.randomization import DOMAIN_SAMPLE_SIZE, DomainParams, make_domain_params
from recaudit.policy.commands import fix_commands
from recaudit.policy.directory import EnvSpec

_GOLDEN_RATIO_CONJUGATE = (np.sqrt(5) - 1) / 2


class Stream(IntEnum):
    """Each use of randomness has its own stream, so that no two share an episode."""

    AUDIT = 0
    PROBES = 1
    CALIBRATION = 2
    TRACKING = 3
    EVALUATION = 4
    TUNING = 5


# Each offset, added to a `Stream`, gives an independent substream.
UNPERTURBED_OFFSET, _DOMAIN_OFFSET, _EARLIER_PUSH_OFFSET = 6, 12, 18
MERGE_PRIORITY_OFFSET, PILOT_OFFSET = 24, 48


def sample_uniform(
    seed: int, stream: int, rows: range, width: int
) -> Float[np.ndarray, "rows width"]:
    """Return `rows` of an unbounded matrix of uniform samples in [0, 1)."""
    bits = np.random.PCG64([seed, stream]).advance(rows.start * width)
    return np.random.Generator(bits).random((len(rows), width))


def scale_to_range(unit: np.ndarray, bounds: Sizes | np.ndarray) -> np.ndarray:
    """Map `unit` from [0, 1) to `bounds`, whose last axis is (low, high)."""
    low, high = np.moveaxis(np.asarray(bounds), -1, 0)
    return low + unit * (high - low)


def make_push_vectors(
    unit: Float[np.ndarray, "*rows 2"], sizes: Sizes | np.ndarray
) -> Float[np.ndarray, "*rows 2"]:
    """Return horizontal pushes for points of the unit square, whose axes are size and direction."""
    size, angle = scale_to_range(unit[..., 0], sizes), 2 * np.pi * unit[..., 1]
    return np.stack([size * np.cos(angle), size * np.sin(angle)], axis=-1).astype(np.float32)


def sample_probe_points(
    seed: int, snapshots: range, branches: int, sampling: str, stream: int = Stream.PROBES
) -> Float[np.ndarray, "snapshots branches 2"]:
    """Return points of the unit square for each snapshot's probes.

    `lattice` shifts a golden-ratio lattice by a random vector, modulo 1 (Cranley and Patterson).
    Every point is then uniform, so the score is unbiased, while together they cover the square
    evenly. Size is not periodic, so it is folded by the tent map, which keeps it uniform.
    """
    if sampling == "random":
        return sample_uniform(seed, stream, snapshots, 2 * branches).reshape(-1, branches, 2)
    index = np.arange(branches)
    lattice = np.stack([index * _GOLDEN_RATIO_CONJUGATE, index / branches], axis=-1)
    points = (lattice + sample_uniform(seed, stream, snapshots, 2)[:, None]) % 1
    points[..., 0] = 1 - np.abs(2 * points[..., 0] - 1)
    return points


class Episodes(NamedTuple):
    """The random variables of episodes. They are unscaled, so they serve any push size."""

    command: Float[np.ndarray, "episodes commands"]
    push_step: Int[np.ndarray, " episodes"]
    push: Float[np.ndarray, "episodes 2"]
    probe: Float[np.ndarray, "episodes 2"]
    """Like `push`, a point of the unit square for `make_push_vectors`."""
    gap: Float[np.ndarray, " episodes"]
    """In [0, 1), for protocols that sample the time between push and probe."""
    domain_params: DomainParams | None
    earlier: Float[np.ndarray, "episodes pushes 2"]
    """In a push sequence, those before the last. `push_step` is the time of the first."""
    push_gap: Int[np.ndarray, " episodes"]
    """Steps between the pushes of a sequence."""


def get_command_ranges(
    env_spec: EnvSpec,
    command: Sequence[float] | None = None,
    command_values: Mapping[str, float] | None = None,
) -> tuple[Sizes, ...]:
    """Return the policy's command ranges, with zero width at `command` and `command_values`."""
    ranges = fix_commands(env_spec.description.commands.ranges, command, command_values)
    return select_command_ranges(env_spec, ranges)


def select_command_ranges(env_spec: EnvSpec, ranges: Mapping[str, Sizes]) -> tuple[Sizes, ...]:
    """Return `ranges` in the order of the policy's command vector. Absent names keep their own."""
    own_ranges = env_spec.description.commands.ranges
    selected = (ranges.get(name, own) for name, own in own_ranges.items())
    return tuple((float(low), float(high)) for low, high in selected)


def sample_further_commands(
    env_spec: EnvSpec, seed: int, stream: int, rows: range
) -> Float[np.ndarray, "rows further_commands"]:
    """Return samples in [0, 1) for the commands after `yaw`, each from a substream of its name.

    Policies that share a name therefore get the same samples, whatever its index. The name's hash
    is in the bits above 32, which no offset reaches.
    """
    substreams = [
        stream + ((zlib.crc32(name.encode()) + 1) << 32)
        for name in env_spec.description.commands.further_names
    ]
    columns = [sample_uniform(seed, substream, rows, 1) for substream in substreams]
    return np.hstack([np.empty((len(rows), 0)), *columns])


def sample_episodes(
    env_spec: EnvSpec,
    seed: int,
    stream: Stream,
    indices: range,
    ranges: tuple[Sizes, ...] | None = None,
    conditions: Conditions | None = None,
) -> Episodes:
    """Sample the episodes at `indices`, with commands from `ranges` (default: the policy's)."""
    unit = sample_uniform(seed, stream, indices, 9)
    push_step = np.round(scale_to_range(unit[:, 3], WALK_S) / env_spec.robot.control_s)
    unit_commands = np.hstack(
        [unit[:, :3], sample_further_commands(env_spec, seed, stream, indices)]
    )
    commands = scale_to_range(unit_commands, np.array(ranges or get_command_ranges(env_spec)))
    sequence = conditions or Conditions()
    earlier = sample_uniform(
        seed, stream + _EARLIER_PUSH_OFFSET, indices, 2 * (sequence.pushes - 1)
    )
    return Episodes(
        commands.astype(np.float32),
        push_step.astype(np.int32),
        push=unit[:, 4:6],
        probe=unit[:, 6:8],
        gap=unit[:, 8],
        domain_params=sample_domain_params(env_spec, seed, stream, indices, conditions),
        earlier=earlier.reshape(len(indices), sequence.pushes - 1, 2),
        push_gap=np.full(len(indices), env_spec.robot.to_steps(sequence.push_gap_s)),
    )


def sample_domain_params(
    env_spec: EnvSpec, seed: int, stream: int, indices: range, conditions: Conditions | None
) -> DomainParams | None:
    """Sample `conditions` for the episodes at `indices`, from a separate substream."""
    if conditions is None:
        return None
    unit = sample_uniform(seed, stream + _DOMAIN_OFFSET, indices, DOMAIN_SAMPLE_SIZE)
    return make_domain_params(conditions, env_spec.robot, unit)
