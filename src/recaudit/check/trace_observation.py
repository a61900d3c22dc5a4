"""Find the terms in which recorded and computed observations differ, and the cause of each."""

import itertools

import jax
import numpy as np

from recaudit.arrays import Array
from recaudit.check.trace_causes import (
    OBS_TOLERANCE,
    Difference,
    Explanation,
    Signals,
    all_close,
    describe_first_mismatch,
    explain_mismatch,
    find_differing_columns,
    format_values,
)
from recaudit.policy.directory import Policy
from recaudit.policy.layout import get_element_names
from recaudit.policy.observer import TermLayout, compute_term_indices
from recaudit.policy.term_config import ActionTerm, ClockTerm, FrameTerm, JointTerm
from recaudit.policy.terms import FRAME_TERMS, Reading
from recaudit.robot.joints import find_joints
from recaudit.robot.kinematics import Kinematics
from recaudit.robot.robot import Robot

_HISTORY_FAULTS = {"order": "is reversed", "stacking": "has another stacking"}
_WORLD_AXES = {"linear_velocity": "lin_vel", "angular_velocity": "ang_vel"}


def compare_obs(
    policy: Policy, readings: Reading, computed: Signals, recorded: Signals
) -> list[Difference]:
    """Return any differences in the history layout, then each differing term in order."""
    if all_close(computed, recorded):
        return []
    recorded, changes = _align_history(policy, computed, recorded)
    found = []
    for key, value in changes.items():
        detail = f'The history {_HISTORY_FAULTS[key]}. Set observation.{key} = "{value}".'
        found.append(Difference("observation", "history", detail))
    for layout in policy.observer.slots:
        newest = layout.index[0]
        if not all_close(computed[:, newest], recorded[:, newest]):
            reason = _explain_term(policy, layout, readings, computed[:, newest], recorded)
            found.append(Difference(layout.label, *reason))
        elif not all_close(computed[:, layout.index], recorded[:, layout.index]):
            detail = _explain_older_frames(layout, computed, recorded)
            if all(detail != other.detail for other in found):
                found.append(Difference(layout.label, "history", detail))
    return found


def _align_history(
    policy: Policy, computed: Signals, recorded: Signals
) -> tuple[Signals, dict[str, str]]:
    """Return `recorded` in the layout of `computed`, and the settings that differ."""
    observation, slots = policy.description.observation, policy.observer.slots
    groups = observation.groups.values()
    is_ragged = any(len({len(slots[index].index) for index in group}) > 1 for group in groups)
    stackings = ["term"] if is_ragged else ["term", "frame"]
    widths, options = [len(layout.select) for layout in slots], []
    for order, stacking in itertools.product(["oldest_first", "newest_first"], stackings):
        settings = {"order": order, "stacking": stacking}
        indices = compute_term_indices(observation.model_copy(update=settings), widths)
        arranged = np.empty_like(recorded)
        for layout, index in zip(slots, indices, strict=True):
            arranged[:, layout.index] = recorded[:, index]
        changes = {k: value for k, value in settings.items() if getattr(observation, k) != value}
        mismatches = np.count_nonzero(np.abs(arranged - computed) > OBS_TOLERANCE)
        options.append((mismatches, len(changes), arranged, changes))
    return min(options, key=lambda option: option[:2])[2:]


def _explain_term(
    policy: Policy, layout: TermLayout, readings: Reading, computed: Signals, recorded_obs: Signals
) -> Explanation:
    term, robot, recorded = layout.term, policy.robot, recorded_obs[:, layout.index[0]]
    names = get_element_names(robot, layout, list(policy.description.commands.ranges))
    if isinstance(term, JointTerm) and term.kind == "joint_position" and layout.scale.all():
        # The term subtracts the default pose and scales; `explain_mismatch` expects it added.
        ids = find_joints(robot.model, term.joints or robot.driven_names)
        pose = term.relative * robot.default_qpos[robot.model.jnt_qposadr[ids]][layout.select]
        angles = -computed / layout.scale, -recorded / layout.scale
        reason = explain_mismatch(*angles, names, OBS_TOLERANCE, pose)
        if reason and reason[0] == "default pose":
            return reason
    reason = explain_mismatch(computed, recorded, names, OBS_TOLERANCE)
    reordering = _explain_position(layout, computed, recorded_obs)
    if reason and reason[0] in ("scale", "sign"):
        return reordering or (reason[0], reason[1] + _suggest_scale(layout, computed, recorded))
    if not reason or reason[0] != "history":  # a delayed term also matches at another index
        reason = reordering or reason
    if isinstance(term, FrameTerm):
        reason = reason or _explain_frame(robot, layout, readings, recorded)
        reason = reason or _explain_rotation_or_delay(computed, recorded)
    elif isinstance(term, ClockTerm):
        reason = _explain_clock(term, layout, readings, computed, recorded) or reason
    if reason:
        return reason
    error = describe_first_mismatch(computed, recorded, names, OBS_TOLERANCE)
    if term.kind == "command":
        return "command", f"{error} Check the order of the terms, or record `command`."
    start = term.lag + 1 if isinstance(term, ActionTerm) else 0
    if start and all_close(computed[start:], recorded[start:]):
        return "history", f"{error} Record from the first step of an episode."
    return "unknown", f"{error} Check the term's kind, and record without noise."


def _suggest_scale(layout: TermLayout, computed: Signals, recorded: Signals) -> str:
    """Return a sentence with the matching scale, or "" unless every column determines one."""
    if not (np.abs(computed).max(axis=0) > OBS_TOLERANCE).all():
        return ""
    scale = layout.scale * (computed * recorded).sum(axis=0) / (computed**2).sum(axis=0)
    value = f"{scale[0]:.4g}" if np.allclose(scale, scale[0], rtol=1e-3) else format_values(scale)
    return f" Set the term's scale = {value}."


def _explain_position(
    layout: TermLayout, computed: Signals, recorded_obs: Signals
) -> Explanation | None:
    """Search for the term at another index of `recorded_obs`."""
    width, offset = computed.shape[1], layout.index[0, 0]
    if np.abs(computed).max() <= OBS_TOLERANCE:
        return None
    for start in np.flatnonzero(~find_differing_columns(computed[:, :1], recorded_obs)):
        window = recorded_obs[:, start : start + width]
        if window.shape == computed.shape and all_close(computed, window):
            return "order", (
                f"The trace has this term at {start}:{start + width} of the observation, not at "
                f"{offset}:{offset + width}. Reorder observation.terms, or correct their history."
            )
    return None


def _explain_older_frames(layout: TermLayout, computed: Signals, recorded: Signals) -> str:
    frames = len(layout.index)
    if not all_close(computed[frames:, layout.index], recorded[frames:, layout.index]):
        return "The newest frame agrees, but the older ones are not those of the steps just before."
    newest, older = recorded[0, layout.index[0]], recorded[0, layout.index[1:]]
    for fill, value in (("zeros", 0 * newest), ("copies", newest)):
        if all_close(older, value):
            return f'The history starts from {fill} in the trace. Set observation.fill = "{fill}".'
    return "Only the first steps differ. Record from the first step of an episode."


def _explain_frame(
    robot: Robot, layout: TermLayout, readings: Reading, recorded: Signals
) -> Explanation | None:
    """Search for a site frame, or the world frame, in which the term matches `recorded`."""
    model, kind = robot.model, layout.term.kind
    on_robot = np.flatnonzero(model.body_rootid[model.site_bodyid] == robot.base).tolist()
    sites = {model.site(site).name: site for site in on_robot if model.site(site).name}

    def compute_candidates(reading: Reading) -> list[Array]:
        frames = Kinematics(robot, reading.qpos, reading.qvel)
        site_frames = map(frames.get_site_frame, sites.values())
        values = [FRAME_TERMS[kind][1](frame) for frame in (frames.base, *site_frames)]
        if kind in _WORLD_AXES:
            values.append(getattr(frames.base, _WORLD_AXES[kind]))
        return [layout.process_values(value) for value in values]

    details = [
        "The trace reads it in the frame of the base. Remove the term's site.",
        *(f"The trace reads it in the frame of site '{n}'. Set site = \"{n}\"." for n in sites),
        "The trace has it in the world frame, and the term gives it in the body frame.",
    ]
    candidates = jax.jit(jax.vmap(compute_candidates))(readings)
    for detail, values in zip(details, candidates, strict=False):
        if all_close(np.asarray(values), recorded):
            return "frame", detail
    return None


def _explain_rotation_or_delay(computed: Signals, recorded: Signals) -> Explanation | None:
    """Test whether `recorded` is a stale value, or the same vector in another frame."""
    error, change = (recorded - computed)[1:], np.diff(computed, axis=0)
    # A stale value lies between this step's and the one before.
    if np.abs(error).mean() < np.abs(change).mean() and np.sum(error * change) < 0:
        return "frame", (
            "The trace lags the state. After mj_step, sensors and sites are older than qpos: "
            "call mj_forward before reading them. Or the sensor is at another site."
        )
    if all_close(np.linalg.norm(computed, axis=1), np.linalg.norm(recorded, axis=1)):
        return "frame", (
            "The trace has a vector of the same length in other axes. Add a site with the "
            "sensor's pose to the scene, and name it in the term."
        )
    return None


def _explain_clock(
    term: ClockTerm, layout: TermLayout, readings: Reading, computed: Signals, recorded: Signals
) -> Explanation | None:
    """Fit the rest value, or the frequency and offsets, of the recorded clock."""
    if all_close(recorded, recorded[:1]):
        rest = format_values(recorded[0])
        return "clock", f"The trace's clock rests at {rest}. Set rest_below and rest."
    if all_close(computed, computed[:1]):
        return "clock", "The trace's clock runs under this command. Lower or remove rest_below."
    if term.select is not None or not layout.scale.all():
        return None
    waves = np.split(recorded / layout.scale, 2, axis=1)
    sines, cosines = waves if term.order == "sin_cos" else waves[::-1]
    cycles = np.unwrap(np.arctan2(sines, cosines), axis=0) / (2 * np.pi)
    frequency, offsets = np.polyfit(readings.time_s, cycles, 1)
    if not all_close(np.outer(readings.time_s, frequency) + offsets, cycles, 10 * OBS_TOLERANCE):
        return None
    if frequency[0] < 0:
        return "order", "Sines and cosines are swapped. Change the term's order."
    return "clock", (
        f"The trace's clock has frequency_hz = {frequency[0]:.5g} and offsets = "
        f"{format_values(offsets.round(4) % 1)}, not {term.frequency_hz:.5g} and "
        f"{format_values(np.array(term.offsets))}. Correct them, or timing.control_s."
    )
