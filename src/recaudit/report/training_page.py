"""The page of a training run."""

import io

from matplotlib.image import imread

from recaudit.errors import RecauditError
from recaudit.policy.description import parse_description
from recaudit.policy.directory import DESCRIPTION
from recaudit.report.page import Page, Picture, Section, build_provenance
from recaudit.store.files import read_bytes, read_toml
from recaudit.store.runs import Run
from recaudit.train.stage import TrainResult


def build_page(run: Run) -> Page:
    """Return the report page of `train walk`, `train recovery` or `train shaped`."""
    result = run.read_result(TrainResult)
    path, toml_path = run.path / "curve.png", run.path / DESCRIPTION
    name = parse_description(read_toml(toml_path), toml_path).name or run.path.resolve().name
    try:
        curve = Picture("training", "The training curve", imread(io.BytesIO(read_bytes(path))))
    except (OSError, SyntaxError) as error:  # Pillow raises the latter for a bad header
        raise RecauditError(f"{path} is damaged ({error}). Restore it.") from error
    context = ["Training does not measure recoverability. Audit the policy for that."]
    if run.kind == "recovery":
        context = ["A recovery policy is rewarded for staying up, so it need not follow commands."]
    verdict = (
        f"After {result.steps:,} steps, {name} {'walks' if result.walks else 'does not walk'}, "
        f"and its tracking error is {result.tracking_error:.3f} m/s."
    )
    facts = {"Engine": f"{result.engine}, {result.seconds:.1f} s"}
    sections = [Section("Training curve", picture=curve), build_provenance(run, facts)]
    return Page(f"Training of {name}", verdict, context, sections)
