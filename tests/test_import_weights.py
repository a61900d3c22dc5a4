"""Checkpoints become ONNX files that act as their own framework does, and no code is loaded."""

import functools
import pickle
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from brax.training.acme import running_statistics
from brax.training.agents.ppo import checkpoint, networks
from importing_inputs import import_and_load, make_deploy, write_config, write_robot
from numpy.testing import assert_allclose

from recaudit import RecauditError
from recaudit.importer.weights.rsl_rl import build_actor_model

OBS = np.random.default_rng(0).normal(1, 2, size=(16, 21)).astype(np.float32)


def run_model(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"obs": OBS})[0]


def import_weights(tmp_path, *files):
    return import_and_load(
        tmp_path, *files, write_robot(tmp_path), write_config(tmp_path, make_deploy())
    )[1].network.model


@pytest.mark.parametrize(
    ("normalize", "options"),
    [(True, {}), (False, {"distribution_type": "normal", "activation": jax.nn.elu})],
)
def test_a_brax_checkpoint_acts_as_in_brax(tmp_path, normalize, options):
    sizes, obs = {"state": (21,), "privileged": (5,)}, {"state": OBS, "privileged": OBS[:, :5]}
    factory = functools.partial(
        networks.make_ppo_networks, policy_hidden_layer_sizes=(8, 8), **options
    )
    preprocess = running_statistics.normalize if normalize else lambda obs, _: obs
    nets = factory(sizes, 4, preprocess_observations_fn=preprocess)
    moments = running_statistics.init_state({key: rows[0] for key, rows in obs.items()})
    moments = jax.jit(running_statistics.update)(moments, obs)
    params = (moments, jax.jit(nets.policy_network.init)(jax.random.key(0)))
    checkpoint.save(
        tmp_path / "run", 100, params, checkpoint.network_config(sizes, 4, normalize, factory)
    )
    expected, _ = jax.jit(networks.make_inference_fn(nets)(params, deterministic=True))(obs, None)
    assert_allclose(run_model(import_weights(tmp_path, tmp_path / "run")), expected, atol=1e-5)


@pytest.mark.parametrize("release", [2, 3, 4])
def test_the_actor_is_found_in_each_layout_of_rsl_rl(release):
    weight, bias = OBS[:4], np.arange(4, dtype=np.float32)
    moments = {"_mean": OBS[4:5], "_std": np.abs(OBS[5:6])}

    def add_prefix(prefix, table):
        return {f"{prefix}.{key}": value for key, value in table.items()}

    layer = {"0.weight": weight, "0.bias": bias}
    both = add_prefix("actor", layer) | add_prefix("critic", layer) | {"std": bias}
    saved = {
        2: {"model_state_dict": both, "obs_norm_state_dict": moments},
        3: {"model_state_dict": both | add_prefix("actor_obs_normalizer", moments)},
        4: {"actor_state_dict": add_prefix("mlp", layer) | add_prefix("obs_normalizer", moments)},
    }[release]
    expected = (OBS - moments["_mean"]) / (moments["_std"] + 0.01) @ weight.T + bias
    assert_allclose(
        run_model(build_actor_model(saved, "elu", Path("model.pt"))), expected, rtol=1e-4
    )


def test_a_recurrent_actor_is_not_mistaken_for_its_head():
    state = {
        "actor.0.weight": OBS[:4],
        "actor.0.bias": OBS[0, :4],
        "memory_a.rnn.bias_ih_l0": OBS[0],
    }
    with pytest.raises(RecauditError, match=r"(?s)memory_a.*torch.onnx.export"):
        build_actor_model({"model_state_dict": state}, "elu", Path("model.pt"))


def test_an_rsl_rl_checkpoint_acts_as_in_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    actor = torch.nn.Sequential(torch.nn.Linear(21, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    torch.save(
        {"model_state_dict": actor.state_dict(prefix="actor."), "iter": 9}, tmp_path / "model.pt"
    )
    agent = {"num_steps_per_env": 24, "algorithm": {"lam": 0.95}, "policy": {"activation": "tanh"}}
    model = import_weights(
        tmp_path, tmp_path / "model.pt", write_config(tmp_path, agent, "agent.yaml")
    )
    assert_allclose(run_model(model), actor(torch.from_numpy(OBS)).detach(), atol=1e-5)
    torch.save(actor, tmp_path / "whole.pt")
    with pytest.raises(RecauditError, match="objects besides tensors"):
        import_weights(tmp_path, tmp_path / "whole.pt")


def test_files_that_are_code_get_the_lines_that_export_them(tmp_path, monkeypatch):
    (tmp_path / "params").write_bytes(pickle.dumps({}))
    with pytest.raises(RecauditError, match=r"(?s)is a pickle.*torch.onnx.export.*load_params"):
        import_weights(tmp_path, tmp_path / "params")
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(RecauditError, match="pip install torch"):
        import_weights(tmp_path, tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "model.pt", "a") as archive:
        archive.writestr("model/constants.pkl", "")
    with pytest.raises(RecauditError, match=r"TorchScript.*--trust-torchscript"):
        import_weights(tmp_path, tmp_path / "model.pt")
