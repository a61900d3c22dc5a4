"""`recaudit replay`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from recaudit.cli import options
from recaudit.cli.terminal import enforce_gate, print_json, print_result, print_table, show_progress
from recaudit.engines.config import ENGINES
from recaudit.replay.config import ReplayConfig

if TYPE_CHECKING:
    from recaudit.replay.clip import ReplayOutcome
    from recaudit.replay.stage import ReplayResult


def replay_clip(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="An audit, evaluation or comparison directory.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A .mp4 or .gif file, or a directory.", show_default="RUN/replays"
        ),
    ] = None,
    snapshot: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Fork this snapshot of an audit into its branches.",
            show_default="two robots, one probe",
        ),
    ] = None,
    branch: Annotated[
        int | None, typer.Option(metavar="K", help="Show only this branch of the snapshot.")
    ] = None,
    episode: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="This episode of an evaluation or comparison.",
            show_default="one that only one side survives",
        ),
    ] = None,
    width: Annotated[int, typer.Option(metavar="PIXELS", help="Clip width.")] = ReplayConfig.width,
    viewer: Annotated[
        bool, typer.Option("--viewer", help="Play it in MuJoCo's viewer. Needs a display.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Select another default pair or episode.")] = 0,
    engine: Annotated[
        str, typer.Option(metavar="|".join(ENGINES), help="auto selects the run's engine.")
    ] = ReplayConfig.engine,
    term: options.Terms = None,
    controllers: options.Controllers = None,
    as_json: options.Json = False,
) -> None:
    """Simulate part of a run again and render it as MP4 or GIF. Needs no display."""
    config = ReplayConfig(
        snapshot=snapshot, branch=branch, episode=episode, width=width, seed=seed, engine=engine
    )
    with show_progress() as progress:
        from recaudit import replay_run

        terms = options.load_terms(term)
        result = replay_run(
            run,
            config,
            out=out,
            viewer=viewer,
            terms=terms,
            controllers=controllers or (),
            progress=progress,
        )
    print_json(asdict(result)) if as_json else _print_summary(result)
    enforce_gate(result.against_run(), quiet=as_json)


def _print_summary(result: ReplayResult) -> None:
    print_result(f"{result.shows}\n", "bold")
    unit = result.unit
    rows = [
        (
            r.robot,
            f"{r.push:.3g}",
            f"{r.probe:.3g}",
            f"{r.outcome}, step {r.steps}",
            _format_stored(r),
        )
        for r in result.robots
    ]
    print_table(("Robot", f"Push, {unit}", f"Probe, {unit}", "Replayed", "In the run"), rows)
    for note in result.notes:
        print_result(f"\n{note}")
    saved = "" if result.path is None else f" Saved in {result.path}"
    print_result(
        f"\nSteps count from the probe. {result.seconds:.1f} s on the {result.engine} engine.{saved}"
    )


def _format_stored(robot: ReplayOutcome) -> str:
    if robot.merged:
        return "merged"
    if robot.stored_survived is None:
        return "not in the run"
    step = "" if robot.stored_steps is None else f", step {robot.stored_steps}"
    return ("up" if robot.stored_survived else "down") + step
