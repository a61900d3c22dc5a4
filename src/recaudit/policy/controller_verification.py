"""Fork one state of a user's controller, and verify that the copies stay equal.

An audit moves states between instances with `get_state` and `set_state`. Anything that those omit
would leak from one branch into another, and give wrong scores without any error.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from recaudit.engines.controller_process import ControllerProcess
from recaudit.engines.controller_worker import DERIVED_FIELDS, Segment, SegmentResult
from recaudit.errors import RecauditError
from recaudit.text import format_names

_PHASE_S = 0.74
"""The duration of each test phase. It is no multiple of a common gait period."""
_KICKS_M_S = (0.0, 1.0, 3.0)
"""Each lands shortly before one fork, and the largest is meant to trigger any recovery mode."""
_TOLERANCE = 1e-9
_FIELD_SETS = (DERIVED_FIELDS[:1], DERIVED_FIELDS)


@dataclass(frozen=True)
class Verification:
    derived_fields: tuple[str, ...]
    """The smallest set of lagging `MjData` fields that a saved state needs."""
    memory_bytes: int
    """The capacity to reserve for a saved state."""
    digest: str
    """A hash of the controller's source files and of its motion in the test."""
    findings: tuple[str, ...]


def verify_controller(
    process: ControllerProcess, name: str, base: int, control_s: float, ranges: np.ndarray
) -> Verification:
    """Raise `RecauditError` unless a restored copy continues as the original does.

    Args:
        process: A loaded controller.
        name: Its name in messages.
        base: The id of the robot's base body.
        control_s: Its control period.
        ranges: The low and high end of each command.
    """
    step_count = max(round(_PHASE_S / control_s), 3)
    findings: tuple[str, ...] = ()
    commands = ranges @ [0.3, 0.7], ranges @ [0.6, 0.4]

    def run_phase(
        command: np.ndarray, kick_m_s: float = 0.0, extra_steps: int = 0
    ) -> SegmentResult:
        kicks = np.zeros((step_count + extra_steps, 2))
        kicks[int(0.8 * step_count)] = 0.6 * kick_m_s, 0.8 * kick_m_s
        [result] = process.call_worker("run_segments", [Segment(None, command, kicks, 0 * kicks)])
        if result.error and not kick_m_s:
            raise RecauditError(result.error)
        return result

    for fields in _FIELD_SETS:
        process.call_worker("configure_worker", base, base, fields)
        digest, sizes, is_exact = hashlib.sha256(), [], True
        for index, kick_m_s in enumerate(_KICKS_M_S):
            sizes.append(len(process.call_worker("reset_episode")[0]))
            if not (saved := run_phase(commands[0], kick_m_s).memory):
                continue
            memory = np.frombuffer(saved, np.uint8)
            # The original keeps its own attributes, so it differs only in what set_state omits.
            process.call_worker("restore_state", memory, with_controller=False)
            attributes = process.call_worker("pickle_attributes")
            original = run_phase(commands[0], kick_m_s)
            process.call_worker("reset_episode")
            # Another history of another length, so that an omitted counter is out of phase.
            run_phase(commands[1], _KICKS_M_S[-1 - index], extra_steps=index + 1)
            process.call_worker("restore_state", memory)
            restored_attributes = process.call_worker("pickle_attributes")
            restored = run_phase(commands[0], kick_m_s)
            if (step := _find_first_difference(original, restored)) is not None:
                names = [n for n in attributes if attributes[n] != restored_attributes.get(n)]
                raise _make_fork_error(name, step, names)

            process.call_worker("reset_episode")
            if run_phase(commands[0], kick_m_s).memory != saved:
                raise RecauditError(
                    f"Two episodes of the controller {name} differ under the same command. Make "
                    "reset restore everything that step changes, and seed any random numbers there."
                )
            is_exact &= _find_first_difference(original, run_phase(commands[0], kick_m_s)) is None
            sizes += [len(saved), len(original.memory)]
            digest.update(original.qpos.tobytes())
        if is_exact:
            break
    else:
        findings = (
            "The controller reads MjData fields, such as contacts, that lag the state after "
            "mj_step. In a restored state they are up to date for one step.",
        )
    digest.update(b"\0".join(process.call_worker("read_sources")))
    # The margin is for arrays that grow, such as a history that starts empty.
    capacity = max(sizes) + 2 * (max(sizes) - min(sizes)) + 64
    return Verification(fields, capacity, digest.hexdigest()[:16], findings)


def _find_first_difference(first: SegmentResult, second: SegmentResult) -> int | None:
    is_equal = np.isclose(first.qvel, second.qvel, rtol=0, atol=_TOLERANCE, equal_nan=True)
    return None if is_equal.all() else int(is_equal.all(axis=1).argmin())


def _make_fork_error(name: str, step: int, attributes: list[str]) -> RecauditError:
    cause = (
        f"After set_state these attributes still differ: {format_names(attributes)}."
        if attributes
        else "No attribute differs, so look for global variables, random numbers or the clock."
    )
    return RecauditError(
        f"The controller {name} has state that get_state or set_state omits: a restored copy "
        f"differs from the original at control step {step + 1}, which would give wrong scores. "
        f"{cause} Make get_state return, and set_state restore, all that step remembers."
    )
