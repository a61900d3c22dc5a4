"""The monitor directory: a small network that predicts recoverability from observations."""

import hashlib
from functools import cached_property
from pathlib import Path

import jax.numpy as jnp
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.errors import RecauditError
from recaudit.networks.network import Network, Weights, read_onnx
from recaudit.policy.directory import Policy
from recaudit.policy.term_identity import have_different_terms
from recaudit.store.files import write_bytes
from recaudit.store.runs import open_run

MONITOR = "monitor.onnx"
AUDITED_IDENTITY = "audited_identity"
"""The summary's key for `Policy.identity` in the audits that the monitor was distilled from."""
TAU = "tau.json"
FALL_PREDICTOR = "fall-predictor.onnx"
"""A control of the same shape, trained without probes: it predicts survival with no second push."""


def make_monitor_input(
    obs: Float[Array, "*rows obs"], past_obs: Float[Array, "*rows frames obs"]
) -> Array:
    """Concatenate `obs` and `past_obs`, newest first."""
    return jnp.concatenate([obs[..., None, :], past_obs], axis=-2).reshape(*obs.shape[:-1], -1)


def predict_score(
    network: Network, weights: Weights, obs: Array, past_obs: Array
) -> Float[Array, ""]:
    """Predict one environment's recoverability, from as many past frames as `network` reads."""
    values = make_monitor_input(obs, past_obs)[: network.input.size]
    return network.apply(weights, values, jnp.zeros(0))[0][0]


class Monitor:
    """A finished `distill` directory."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.run = open_run(self.path, "monitor")
        self.network = Network(read_onnx(self.path / MONITOR))

    @cached_property
    def fall_predictor(self) -> Network:
        return Network(read_onnx(self.path / FALL_PREDICTOR))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.network.model.graph.SerializeToString()).hexdigest()[:16]

    def save(self, directory: Path) -> None:
        """Copy the monitor's files into `directory`."""
        for file in self.path.iterdir():
            if file.is_file() and not file.name.startswith("."):
                write_bytes(directory / file.name, file.read_bytes())

    def require_for(self, policy: Policy) -> None:
        """Raise unless this monitor was distilled for `policy`."""
        settings = self.run.settings
        audited_identity = str(self.run.read_summary().get(AUDITED_IDENTITY))
        if settings["wiring"] != policy.wiring:
            cause = "another robot or observation layout"
        elif settings["policy"] != policy.fingerprint:
            cause = "another policy of the same robot"
        elif have_different_terms(audited_identity, policy.identity):
            cause = "other custom term functions"
        else:
            return
        raise RecauditError(
            f"The monitor {self.path} was distilled for {cause} than {policy.path}. Audit this "
            "policy with --training-set and distill a monitor from that."
        )
