"""The Python examples in the README and the docs run, and their command lines parse."""

import annotationlib
import dataclasses
import functools
import inspect
import itertools
import re
import shlex
import shutil
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mujoco
import numpy as np
import onnx
import onnxruntime
import pytest
import typer.core
from released import extract_archive
from support import cli

import recaudit

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELL_OPERATORS = ("|", "||", "&&", "&", ";", ">", ">>", "2>")

POLICY_PLACEHOLDERS = ("POLICY", "my-policy", "my_policy", "mine", "released", "candidate")
FIELD_LIMITS = {
    "snapshots": 2,
    "branches": 2,
    "training_snapshots": 0,
    "horizon_s": 0.2,
    "episodes": 4,
    "steps": 1,
    "batch_lanes": 64,
    "snapshot": 0,
    "episode": 0,
    "width": 240,
}
"""The largest value of each config field with which an example runs here."""
FIELD_DEFAULTS = {"push": (1.0, 2.0), "probe": (0.5, 1.0)}
"""These replace None, which would start a calibration."""


def find_code_blocks(page, *languages):
    blocks = CODE_BLOCK.findall(PAGES[page])
    return [textwrap.dedent(code) for language, code in blocks if language in languages]


def shrink_config(value):
    """Apply `FIELD_LIMITS` and `FIELD_DEFAULTS` if `value` is a config, or else return it."""
    if not type(value).__name__.endswith("Config"):
        return value
    changes = {}
    for field in dataclasses.fields(value):
        current = getattr(value, field.name)
        if current is None and field.name in FIELD_DEFAULTS:
            changes[field.name] = FIELD_DEFAULTS[field.name]
        elif current is not None and field.name in FIELD_LIMITS:
            changes[field.name] = min(current, FIELD_LIMITS[field.name])
    return dataclasses.replace(value, **changes)


def call_with_small_configs(function, *args, **kwargs):
    bound = inspect.signature(function, annotation_format=annotationlib.Format.STRING).bind(
        *args, **kwargs
    )
    bound.apply_defaults()
    bound.arguments = {name: shrink_config(value) for name, value in bound.arguments.items()}
    return function(*bound.args, **bound.kwargs)


def write_linear_network(path, input_size, output_size):
    weights = onnx.numpy_helper.from_array(np.zeros((input_size, output_size), "f"), "weights")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]>'
        f"policy (float[1, {input_size}] obs) => (float[1, {output_size}] actions)"
        "{ actions = MatMul(obs, weights) }"
    )
    model.graph.initializer.append(weights)
    onnx.save(model, path)


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory):
    """A directory with the files that the examples assume their reader has."""
    stored = extract_archive(tmp_path_factory.mktemp("stored"))
    directory = tmp_path_factory.mktemp("inputs")
    for name in POLICY_PLACEHOLDERS:
        shutil.copytree(stored / "policy", directory / name)
    shutil.copytree(stored / "exported-states", directory / "exported")
    config = shrink_config(recaudit.AuditConfig())
    recaudit.run_audit(stored / "policy", config, out=directory / "runs" / "walker")
    shutil.copy(stored / "policy" / "scene.xml", directory)
    write_linear_network(directory / "policy.onnx", 48, 12)  # the playground-quadruped preset
    return directory


def make_control_loop(policy_directory):
    """Return the variables of a plain MuJoCo loop, which the examples mark as "your code"."""
    model = mujoco.MjModel.from_xml_path(str(policy_directory / "scene.xml"))
    data, default_pose = mujoco.MjData(model), model.key_qpos[0, 7:]
    mujoco.mj_resetDataKeyframe(model, data, 0)
    session = onnxruntime.InferenceSession(policy_directory / "policy.onnx")
    last_action = np.zeros(model.nu)

    def observe(data, command):
        rotation, phase = data.xmat[1].reshape(3, 3), 2 * np.pi * 1.5 * data.time
        base = [data.qvel[:3] @ rotation, data.qvel[3:6], -rotation[2], command]
        joints = [data.qpos[7:] - default_pose, data.qvel[6:], last_action]
        return np.hstack([*base, *joints, np.sin(phase), np.cos(phase)]).astype(np.float32)

    def compute_action(obs):
        last_action[:] = session.run(None, {"obs": obs[None]})[0][0]
        return last_action.copy()

    return {
        "mujoco": mujoco,
        "np": np,
        "model": model,
        "data": data,
        "command": np.array([0.5, 0.0, 0.0]),
        "decimation": 4,
        "observe": observe,
        "policy": compute_action,
        "control": lambda data, action: default_pose + 0.5 * action,
    }


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples_run(page, example_inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_inputs, tmp_path / "example"))
    for name in dir(recaudit):
        if inspect.isfunction(function := getattr(recaudit, name)):
            wrapper = functools.partial(call_with_small_configs, function)
            monkeypatch.setitem(vars(recaudit), name, wrapper)
    namespace = make_control_loop(Path("POLICY"))
    data = namespace["data"]
    try:
        for code in find_code_blocks(page, "python"):
            exec(compile(code, page, "exec"), namespace)
    except recaudit.RecauditError as error:
        if "OpenGL" in str(error):
            pytest.skip("no OpenGL library")
        raise

    # Also call the functions that the examples only define, where their parameters are known.
    known = {
        "rng": np.random.default_rng(0),
        "reading": SimpleNamespace(qpos=data.qpos, qvel=data.qvel),
    }
    for function in filter(inspect.isfunction, list(namespace.values())):
        parameters = (
            inspect.signature(function).parameters
            if function.__code__.co_filename == page
            else None
        )
        if parameters and parameters.keys() <= known.keys():
            assert np.isfinite(function(*(known[name] for name in parameters))).all()


def find_command_lines(page):
    """Return the arguments of each `recaudit` command in the shell and YAML blocks of `page`."""
    code = "\n".join(find_code_blocks(page, "sh", "bash", "console", "yaml"))
    command_lines = []
    for line in re.sub(r"\\\n|\n\s+(?=--)", " ", code).splitlines():
        if re.search(r"(^|\s)recaudit ", line):
            words = shlex.split(line, comments=True)
            words = list(itertools.dropwhile(lambda word: word != "recaudit", words))[1:]
            command_lines.append(
                list(itertools.takewhile(lambda word: word not in SHELL_OPERATORS, words))
            )
    return list(filter(None, command_lines))


def find_inline_commands(page):
    """Return the arguments of each `recaudit ...` in the prose of `page`."""
    prose = CODE_BLOCK.sub("", PAGES[page])
    return [shlex.split(text) for text in re.findall(r"`recaudit\s+([^`]+)`", prose)]


def parse_command_line(arguments):
    """Return the exit code of the command line, with the body of every command disabled."""
    with mock.patch.object(typer.core.TyperCommand, "invoke", return_value=None):
        return cli(*arguments)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_command_lines(page) or find_inline_commands(page)]
)
def test_command_lines_parse(page):
    # Prose may omit required arguments, which `--help` does not ask for.
    inline = {(*arguments, "--help") for arguments in find_inline_commands(page)}
    for arguments in [*find_command_lines(page), *sorted(inline)]:
        outcome = parse_command_line(arguments)
        assert outcome.code == 0, f"recaudit {shlex.join(arguments)}\n{outcome.stderr}"


@pytest.mark.parametrize(
    "command_line",
    [
        "audit --unknown",
        "audit --push 1",
        "audit --seed x",
        "report",
        "unknown --help",
        "audit --unknown --help",
    ],
)
def test_an_invalid_command_line_does_not_parse(command_line):
    assert parse_command_line(command_line.split()).code == 2


def test_examples_are_found():
    assert find_code_blocks("docs/api.md", "python")
    assert any(arguments[0] == "audit" for arguments in find_command_lines("README.md"))
