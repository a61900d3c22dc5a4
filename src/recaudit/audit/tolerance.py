"""Convert a target standard error into a probe count per snapshot.

Pilot probes estimate each score's variance. They set the probe count and are excluded from the
score, so there is no optional-stopping bias.
"""

import math

PILOT_PROBES = 12
_DIVISORS = (1, 2, 3, 4)
"""A snapshot gets all the branches, or a half, a third or a quarter of them."""
_LATTICE_GAIN = 0.5
"""n lattice probes are worth about this times n to the power 1.5 independent ones."""


def compute_max_branches(tolerance: float, lattice: bool) -> int:
    """Return the probe count for a score of 0.5, rounded up to a multiple of every divisor."""
    multiple = math.lcm(*_DIVISORS)
    return multiple * math.ceil(_estimate_probe_count(0.5, tolerance, lattice) / multiple)


def allocate_probes(pilot_survivors: int, branches: int, tolerance: float, lattice: bool) -> int:
    """Return a snapshot's number of distinct probes, which divides `branches`."""
    score = (pilot_survivors + 0.5) / (PILOT_PROBES + 1)  # smoothed, so never 0 or 1
    needed = _estimate_probe_count(score, tolerance, lattice)
    return min((branches // d for d in _DIVISORS), key=lambda n: abs(math.log(n / needed)))


def _estimate_probe_count(score: float, tolerance: float, lattice: bool) -> float:
    independent = score * (1 - score) / tolerance**2
    return min(independent, (independent / _LATTICE_GAIN) ** (2 / 3)) if lattice else independent
