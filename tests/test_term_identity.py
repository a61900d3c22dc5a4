"""A policy's identity follows whatever the values of its custom terms depend on."""

import json
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import edited_copy

from recaudit import RecauditError, load_policy
from recaudit.guard.monitor import AUDITED_IDENTITY, Monitor
from recaudit.policy.term_identity import have_different_terms
from recaudit.store.paths import get_bundled_path


@pytest.fixture(scope="module")
def load_with_terms(tmp_path_factory):
    custom = '{ kind = "custom", name = "a", size = 2 }, { kind = "custom", name = "b", size = 1 }'
    directory = tmp_path_factory.mktemp("terms") / "policy"
    edited_copy(directory, "policy.toml", '{ kind = "linear_velocity" }', custom)

    def load_functions(first, second=lambda reading: reading.qvel):
        terms = {"a": lambda reading: first(reading)[:2], "b": lambda reading: second(reading)[:1]}
        return load_policy(directory, terms)

    return load_functions


def scale_velocity(gain, reading):
    return gain * reading.qvel


def test_equal_computations_share_an_identity_and_others_do_not(load_with_terms):
    single, double = partial(scale_velocity, 1.0), partial(scale_velocity, 2.0)
    pairs = [(single, double), (double, single), (partial(scale_velocity, 1 + 2e-7), double)]
    identities = [load_with_terms(*pair).identity for pair in pairs]
    assert len(set(identities)) == 3
    assert load_with_terms(lambda reading: 1.0 * reading.qvel, double).identity == identities[0]


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_one_element_of_a_large_constant_changes_the_identity(load_with_terms, convert):
    table = np.arange(200_000, dtype=np.float32)

    def interpolate_table(reading):
        constant = convert(table)
        return jax.jit(lambda x: jax.nn.relu(jnp.interp(x, constant, constant)))(reading.qvel)

    policy = load_with_terms(interpolate_table)
    before = policy.identity
    assert policy.identity == before
    table[123_456] += 0.5
    assert policy.identity != before


def test_a_callback_never_has_the_same_identity_twice(load_with_terms):
    policy = load_with_terms(lambda reading: jax.pure_callback(np.sin, reading.qvel, reading.qvel))
    assert policy.identity != policy.identity
    assert not have_different_terms(policy.identity, policy.identity)


def test_a_monitor_rejects_other_term_functions(load_with_terms, tmp_path):
    audited, other = (load_with_terms(partial(scale_velocity, gain)) for gain in (1.0, 2.0))
    directory = shutil.copytree(get_bundled_path("monitor"), tmp_path / "monitor")
    manifest = json.loads((directory / "run.json").read_text())
    manifest["settings"] |= {"policy": audited.fingerprint, "wiring": audited.wiring}
    (directory / "run.json").write_text(json.dumps(manifest))
    (directory / "summary.json").write_text(json.dumps({AUDITED_IDENTITY: audited.identity}))
    Monitor(directory).require_for(audited)
    with pytest.raises(RecauditError, match="other custom term functions"):
        Monitor(directory).require_for(other)
