"""Errors for formats that execute code when loaded. Each includes an ONNX export script."""

from pathlib import Path

from recaudit.errors import RecauditError

_EXPORT = """\
  obs = torch.zeros(1, WIDTH)  # WIDTH: the size of the observation
  torch.onnx.export(policy, (obs,), "policy.onnx", input_names=["obs"], output_names=["actions"],
                    dynamo=False)"""
_RECURRENT = (
    "A recurrent policy must take its state as further inputs and return the next state as further "
    "outputs. Wrap one that keeps its state inside, or the export forgets it at every step."
)


def make_module_error(path: Path, problem: str) -> RecauditError:
    """Return the error for a PyTorch file that has `problem` and cannot be converted."""
    return RecauditError(
        f"{path} {problem}. Export it where it was trained:\n"
        "  import torch\n  policy = ...  # the actor with its normalizer, in eval mode on the CPU\n"
        f"{_EXPORT}\n{_RECURRENT}"
    )


def make_pickle_error(path: Path) -> RecauditError:
    return RecauditError(
        f"{path} is a pickle, and loading one runs code. If you trust it, export it to ONNX.\n"
        "From PyTorch:\n"
        f"  import torch\n  policy = torch.load({str(path)!r}, 'cpu', weights_only=False).eval()\n"
        f"{_EXPORT}\n"
        "From Brax's model.save_params, with the default swish network:\n"
        "  import onnx\n  from brax.io import model\n"
        "  from recaudit.importer.weights.brax import build_brax_model\n"
        f"  normalizer, policy, *_ = model.load_params({str(path)!r})\n"
        "  onnx.save(build_brax_model(policy, vars(normalizer)), 'policy.onnx')"
    )
