"""Fixtures that several test files share. Slow ones are made once per session."""

import os
from pathlib import Path

import pytest

import recaudit

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keep tests out of the user's cache, and share compiled programs between them."""
    import jax

    path = tmp_path_factory.mktemp("cache")
    os.environ["RECAUDIT_CACHE"] = str(path)
    # Each pytest-xdist worker has a base directory of its own inside that of the session.
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla"
    directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared))
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return path


@pytest.fixture
def short_protocol(monkeypatch, cache):
    """Shorten the walks and horizons of episodes, for tests that assert no survival rate."""
    overrides = {
        "scenarios.sampling.WALK_S": (0.6, 1.2),
        "scenarios.episode_set.HORIZON_S": 1.5,
        "scenarios.walking.TRACKING_WINDOW_S": 0.5,
        "scenarios.walking.TRACKING_COMMANDS": 8,
        "evaluate.runner.UNPERTURBED_SEGMENT_S": 0.6,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(f"recaudit.{name}", value)
    monkeypatch.setenv("RECAUDIT_CACHE", str(cache / "short-protocol"))


@pytest.fixture(scope="session")
def zoo():
    path = ROOT.parent / "shared" / "zoo"
    if not path.is_dir():
        pytest.skip("the zoo of published policies is not beside the checkout")
    return path


@pytest.fixture(scope="session")
def walker():
    return recaudit.load_policy()


@pytest.fixture(scope="session")
def small_audit(tmp_path_factory, walker):
    """A finished audit of the bundled walker, with a few training snapshots. Do not change it."""
    config = recaudit.AuditConfig(snapshots=24, branches=10, training_snapshots=600)
    return recaudit.run_audit(walker, config, out=tmp_path_factory.mktemp("audit"))
