"""TorchScript is loaded only when trusted, and its state becomes ports or is refused by name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from recaudit import RecauditError
from recaudit.importer.draft import Draft
from recaudit.importer.weights.reading import read_network
from recaudit.networks.network import Network

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Normalized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(1, 5))
        self.actor = torch.nn.Linear(5, 3)

    def forward(self, obs):
        return self.actor(obs - self.mean)


class InPlaceLstm(torch.nn.Module):
    """Keeps its state in buffers, as the exporters of legged_gym and rsl_rl do."""

    def __init__(self):
        super().__init__()
        self.memory, self.actor = torch.nn.LSTM(5, 8, 2), torch.nn.Linear(8, 3)
        self.register_buffer("hidden_state", torch.zeros(2, 1, 8))
        self.register_buffer("cell_state", torch.zeros(2, 1, 8))

    def forward(self, obs):
        output, (hidden, cell) = self.memory(obs.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = hidden
        self.cell_state[:] = cell
        return self.actor(output.squeeze(0))


class AssignedGru(torch.nn.Module):
    """Rebinds a plain attribute, which is not a buffer."""

    def __init__(self):
        super().__init__()
        self.memory, self.hidden = torch.nn.GRU(5, 3), torch.zeros(1, 1, 3)

    def forward(self, obs):
        output, self.hidden = self.memory(obs.unsqueeze(0), self.hidden)
        return output.squeeze(0)


class ShiftedHistory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frames", torch.zeros(4, 5))
        self.actor = torch.nn.Linear(20, 3)

    def forward(self, obs):
        self.frames[:-1] = self.frames[1:].clone()
        self.frames[-1] = obs[0]
        return self.actor(self.frames.view(1, -1))


class Counter(Normalized):
    def __init__(self):
        super().__init__()
        self.step_count = 0

    def forward(self, obs):
        self.step_count += 1
        return self.actor(obs) * float(self.step_count > 1000)


class Sampling(Normalized):
    def forward(self, obs):
        return self.actor(obs) + torch.randn(1, 3)


def convert_module(directory, module, draft=None):
    torch.jit._script.script(module).save(directory / "policy.pt")
    return read_network(directory / "policy.pt", draft or Draft(), trust_torchscript=True)


@pytest.mark.parametrize(
    ("module_class", "state_size"),
    [(Normalized, 0), (InPlaceLstm, 32), (AssignedGru, 3), (ShiftedHistory, 20)],
)
def test_a_conversion_matches_the_module_over_a_sequence(tmp_path, module_class, state_size):
    torch.manual_seed(0)
    module = module_class()
    network = Network(convert_module(tmp_path, module))
    assert (network.memory_size, network.unsupported) == (state_size, None)
    observations = torch.randn(10, 1, 5)
    with torch.no_grad():
        expected = np.concatenate([module(row).numpy().copy() for row in observations])
    assert_allclose(network.run_sequence(observations[:, 0].numpy()), expected, atol=1e-5)


def test_a_nonzero_initial_state_is_recorded(tmp_path):
    module, draft = AssignedGru(), Draft()
    module.hidden += 0.5
    convert_module(tmp_path, module, draft)
    assert draft.get("network.initial_state") == {"hidden_in": [0.5] * 3}


@pytest.mark.parametrize(
    ("module_class", "message"),
    [(Counter, "keeps state in step_count"), (Sampling, "differs from its ONNX conversion")],
)
def test_a_module_that_onnx_cannot_reproduce_is_refused(tmp_path, module_class, message):
    with pytest.raises(RecauditError, match=message):
        convert_module(tmp_path, module_class())
