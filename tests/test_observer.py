"""Observation terms and their history, against values worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_description import make_humanoid

from recaudit import RecauditError
from recaudit.policy.terms import Reading

INITIAL_READING = Reading(
    make_humanoid().robot.start_qpos, np.zeros(18), np.zeros(3), np.zeros((2, 12)), np.float32(0)
)


def observe_term(term, functions=None, settings=None, **reading):
    observer = make_humanoid(functions, observation={"terms": [term], **(settings or {})}).observer
    return np.asarray(jax.jit(observer.observe_initial)(INITIAL_READING._replace(**reading)))


def observe_counters(settings, own_history=None):
    """Return the observation at step 2 of two terms that read (k, 10 k) and 100 k at step k."""
    first = {"kind": "command", "select": [0, 1], "history": own_history}
    terms = [first, {"kind": "command", "select": [2]}]
    observer = make_humanoid(observation={"terms": terms, **settings}).observer
    one, two = (INITIAL_READING._replace(command=np.array([1.0, 10, 100]) * k) for k in (1, 2))
    return observer.observe_next(observer.observe_initial(one), two).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 10, 1, 10, 2, 20, 100, 100, 200]),
        ({"fill": "zeros"}, [0, 0, 1, 10, 2, 20, 0, 100, 200]),
        ({"fill": "zeros", "order": "newest_first"}, [2, 20, 1, 10, 0, 0, 200, 100, 0]),
        ({"fill": "zeros", "stacking": "frame"}, [0, 0, 0, 1, 10, 100, 2, 20, 200]),
        ({"stacking": "frame", "order": "newest_first"}, [2, 20, 200, 1, 10, 100, 1, 10, 100]),
    ],
)
def test_history_is_laid_out_as_described(settings, expected):
    assert observe_counters({"history": 3, **settings}) == expected


def test_a_term_can_have_its_own_history():
    assert observe_counters({}, own_history=2) == [1, 10, 2, 20, 200]


def test_values_are_selected_then_clipped_then_scaled_then_bounded():
    term = {"kind": "constant", "values": [5, 0.5, -5], "select": [2, 1, 0], "clip": [-1, 2]}
    values = observe_term(term | {"scale": [3, 2, 4]}, settings={"clip": [-7, 7]})
    assert values.tolist() == [-3, 1, 7]


def test_joints_are_read_by_name():
    joints = ["right_knee", "left_hip_pitch"]
    qpos = INITIAL_READING.qpos + np.r_[np.zeros(7), np.arange(1, 13)]
    term = {"kind": "joint_position", "joints": joints}
    assert observe_term(term, qpos=qpos) == pytest.approx([10, 1])
    assert observe_term(term | {"relative": False}, qpos=qpos) == pytest.approx([10.6, 0.7])
    speeds = observe_term({"kind": "joint_velocity", "joints": joints}, qvel=np.arange(18.0))
    assert speeds.tolist() == [15, 6]


def test_lag_reads_the_action_before_the_last():
    actions = np.repeat([[1.0], [2.0]], 12, axis=1)
    assert observe_term({"kind": "last_action", "lag": 1}, actions=actions).tolist() == [2] * 12


def test_a_clock_has_a_phase_per_leg_and_rests_under_a_small_command():
    clock = {"kind": "clock", "frequency_hz": 2, "offsets": [0, 0.25], "order": "cos_sin"}
    clock |= {"rest_below": 0.1, "rest": [-1, -1, 0, 0]}
    moving = observe_term(clock, time_s=1 / 24, command=np.array([0, 0, 0.2]))  # 30 and 120 degrees
    assert moving == pytest.approx([0.75**0.5, -0.5, 0.5, 0.75**0.5], abs=1e-6)
    assert observe_term(clock, time_s=1 / 24, command=np.array([0.05, 0, 0])).tolist() == [
        -1,
        -1,
        0,
        0,
    ]


CUSTOM = {"kind": "custom", "name": "extra", "size": 2, "scale": 2}


def test_a_custom_term_is_computed_by_the_function_passed_in():
    functions = {"extra": lambda reading: jnp.stack([reading.qpos[2], reading.time_s])}
    assert observe_term(CUSTOM, functions, time_s=3.0) == pytest.approx([1.464, 6])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({}, "Pass --term extra=FILE.py:FUNCTION"),
        ({"extar": np.sum}, "Did you mean 'extra'"),
        ({"extra": lambda reading: reading.command}, "returned 3 values"),
        ({"extra": lambda reading: np.asarray(reading.qpos)[:2]}, "Write it with jax.numpy"),
    ],
)
def test_a_missing_or_faulty_custom_term_is_named(functions, message):
    with pytest.raises(RecauditError, match=message):
        observe_term(CUSTOM, functions)
