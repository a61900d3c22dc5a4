"""`recaudit import`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import recaudit
from recaudit.cli import options
from recaudit.cli.terminal import print_json, print_result, show_progress
from recaudit.errors import RecauditError

if TYPE_CHECKING:
    from recaudit.importer.result import ImportResult


def import_policy(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="In any order: the network (ONNX, TorchScript, Brax or rsl_rl), the MJCF or URDF, "
            "and any configs (YAML, JSON) or settings of your own (TOML).",
        ),
    ],
    preset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The observation layout of a bare network. Leave it out to see those that fit.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a key of policy.toml, such as start.keyframe=home.",
        ),
    ] = None,
    trust_torchscript: Annotated[
        bool,
        typer.Option(
            "--trust-torchscript",
            help="Load a TorchScript network, which runs the code in it, and convert it to ONNX.",
        ),
    ] = False,
    term: options.Terms = None,
    controller: options.Controller = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Make a policy directory from a network, its robot and its config."""
    from recaudit.importer.draft import PLACEHOLDER, IncompleteImportError

    settings = dict(map(_parse_override, overrides or ()))
    try:
        with show_progress():
            result = recaudit.import_policy(
                *files,
                preset=preset,
                settings=settings,
                terms=options.load_terms(term),
                controller=controller,
                trust_torchscript=trust_torchscript,
                out=out,
            )
    except IncompleteImportError as error:
        single = {"--preset": preset, "--controller": controller, "--out": out}
        pairs = [*single.items(), *(("--term", entry) for entry in term or ())]
        pairs += [("--set", entry) for entry in overrides or ()]
        flags = ["--trust-torchscript"] * trust_torchscript + ["--json"] * as_json
        words = [*files, *(word for pair in pairs if pair[1] for word in pair), *flags]
        command = shlex.join(["recaudit", "import", *map(str, words), *error.arguments])
        has_placeholder = any(word.endswith(f"={PLACEHOLDER}") for word in error.arguments)
        advice = f"Replace each {PLACEHOLDER}, and run" if has_placeholder else "Then run"
        raise RecauditError(f"{error}\n{advice}:\n  {command}") from error
    print_json(result.to_json()) if as_json else _print_import(result, controller)


def _parse_override(entry: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is parsed as TOML, or else as text, so names need no quotes."""
    from recaudit.store.files import MAX_DEPTH, parse_toml

    key, equals, text = (part.strip() for part in entry.partition("="))
    if not (key and equals and text):
        raise RecauditError(f"--set {entry:.80} is not of the form KEY=VALUE.")
    try:
        return key, parse_toml(f"value = {text}", f"--set {key:.80}")["value"]
    except RecauditError as error:
        if isinstance(error.__cause__, RecursionError) or text.count("[") > MAX_DEPTH:
            raise
        if text.startswith("[") and text.endswith("]"):  # the shell removed the quotes
            return key, [name.strip() for name in text[1:-1].split(",")]
        return key, text


def _print_import(result: ImportResult, controller: str | None) -> None:
    ports = f"{result.observations} observations to {result.actions} actions"
    kind = ports if result.actions else "a controller class"
    print_result(f"{result.name}: {kind} at {1 / result.control_s:g} Hz", "bold")
    print_result("  " + ", ".join(f"{label} {width}" for label, width in result.layout))
    print_result("\nRead", "bold")
    for origin, keys in result.read.items():
        print_result(f"  {origin}: {', '.join(keys)}")
    if result.assumed:
        print_result("\nAssumed (--set KEY=VALUE changes one)", "bold")
    for reason in dict.fromkeys(item.why for item in result.assumed):
        print_result(f"  {reason}:")
        for item in result.assumed:
            if item.why == reason:
                print_result(f"    {item.key} = {_format_value(item.value)}")
    for warning in result.warnings:
        print_result(f"\nWarning: {warning}", "yellow")
    words = [
        "recaudit",
        "check",
        str(result.path),
        *["--controller", controller or ""] * bool(controller),
    ]
    print_result(f"\nSaved in {result.path}. Next: {shlex.join(words)}")


def _format_value(value: Any) -> str:
    """Format `value` on one line. Observation terms appear as `kind (options)`."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        text = ", ".join(
            f"{key} {_format_value(item)}" for key, item in value.items() if key != "kind"
        )
        return f"{value['kind']}{text and f' ({text})'}" if "kind" in value else text
    return f"{value:g}" if isinstance(value, float) else str(value)
