"""The commands. Each imports what it needs when it runs, so `--help` is instant."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from floa_app import __version__
from floa_app.cli import deploy
from floa_app.cli.reporting import SettingsArguments, reporting

if TYPE_CHECKING:
    from floa_app.settings.model import Settings

Trained = Annotated[Path, typer.Argument(help="A run's, or that of a deployment's server or site.")]
OfASite = Annotated[str | None, typer.Option(help="Use this site's own model for everything.")]
Threshold = Annotated[
    float | None,
    typer.Option(help="Predict the positive class above this probability, and not the saved one."),
]

app = typer.Typer(
    help="Federated learning that keeps working when devices lie or fail.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(deploy.app, name="deploy")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"floa {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(arguments: SettingsArguments = None) -> None:
    """Train a model in a simulated federation. `floa list settings` shows the keys."""
    with reporting():
        from floa_app.settings.reading import read_arguments

        _simulate(read_arguments(arguments or []))


def _simulate(settings: "Settings") -> Path:
    """Returns the run's folder."""
    if settings.run.engine == "flower":
        from floa_app.simulation.on_flower import run_on_flower

        return run_on_flower(settings)
    from floa_app.runs.display import for_standard_output
    from floa_app.simulation.starting import prepare, run_locally

    run_locally(prepared := prepare(settings, for_standard_output()))
    return prepared.folder.path


@app.command()
def compare(
    arguments: Annotated[
        list[str], typer.Argument(metavar="RUN | [FILE.toml] [KEY=VALUE]...", show_default=False)
    ],
) -> None:
    """For each site, compare the run with training alone and on the pooled data."""
    with reporting():
        from floa_app.runs.folder import RunFolder
        from floa_app.settings.reading import read_arguments
        from floa_app.studies import comparison

        if len(arguments) == 1 and Path(arguments[0]).is_dir():
            folder = RunFolder(Path(arguments[0]))
        else:
            comparison.require_sites(settings := read_arguments(arguments))
            folder = RunFolder(_simulate(settings))
        comparison.show(comparison.compare(folder), typer.echo)
        typer.echo(f"All figures: {folder.path / 'comparison.json'}")


@app.command()
def survey(
    arguments: Annotated[
        list[str], typer.Argument(metavar="FOLDER | [FILE.toml] [KEY=VALUE]...", show_default=False)
    ],
) -> None:
    """Show the sites' data side by side. Exits with 1, and names it, if a site is held back.

    A server's folder shows its last survey, and a site's exactly what that site sends.
    """
    with reporting(failure=2):
        from floa_app.studies.survey import show_survey

        is_held = show_survey(arguments, typer.echo)
    raise typer.Exit(int(is_held))


@app.command()
def predict(
    folder: Trained,
    file: Annotated[Path, typer.Argument(help="A table, a folder of images, or an .npz file.")],
    output: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("predictions.csv"),
    decimal: Annotated[str, typer.Option(help="The table's mark, if it leaves doubt.")] = "",
    date_order: Annotated[str, typer.Option(help="day-first or month-first, likewise.")] = "",
    site: OfASite = None,
    threshold: Threshold = None,
) -> None:
    """Write the model's prediction for each row or image, with its probabilities."""
    with reporting():
        from floa_app.serving.prediction import predict as predict_file
        from floa_app.serving.saved import SavedModel

        model = SavedModel.open(folder).used_with(site, threshold)
        given = {"decimal": decimal, "date-order": date_order}
        predict_file(model, file, output, {k: v for k, v in given.items() if v}, typer.echo)


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(help="A sweep file, or a name from `floa list presets`.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    small: Annotated[bool, typer.Option("--small", help="At the file's [small] scale.")] = False,
    shard: Annotated[str, typer.Option(metavar="K/N", help="Only the Kth of N parts.")] = "1/1",
    cpus: Annotated[int, typer.Option(min=1, help="Cores for each cell.")] = 1,
    gpus: Annotated[
        float, typer.Option(min=0, max=1, help="A cell's share of a GPU, if there is one.")
    ] = 1.0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the settings, without the data, and stop.")
    ] = False,
) -> None:
    """Run a grid of settings in parallel, and report it. Finished cells are skipped."""
    with reporting():
        from floa_app.support.errors import RunError
        from floa_app.sweeps.pool import Share
        from floa_app.sweeps.sweep import Shard, Sweep

        part, planned = Shard.parse(shard), Sweep.read(file, arguments or [], small)
        if dry_run:
            planned.check(with_data=False)
            return
        whole = planned.run(part, Share(cpus, gpus))
        if part.count == 1:
            report(planned.folder.path)
        if not whole:
            raise RunError("some cells did not finish; the same command tries them again")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A run's, a sweep's or a party's.")],
    site: Annotated[str, typer.Option(help="For this site, with nothing about the others.")] = "",
) -> None:
    """Write report.html, with tables as CSV, Markdown and LaTeX, and figures as PDF."""
    with reporting():
        from floa_app.reports.writing import write_report

        write_report(folder, typer.echo, site)


@app.command()
def bound(arguments: SettingsArguments = None) -> None:
    """Evaluate the convergence bound under faults, and recommend a number of local steps."""
    with reporting():
        from floa_app.settings.reading import read_arguments
        from floa_app.studies.bound.study import study

        study(read_arguments(arguments or []), typer.echo)


@app.command("list")
def list_(topic: Annotated[str, typer.Argument(help="Only this, such as attacks.")] = "") -> None:
    """Show the strategies, attacks, trainers, models, data sets, presets and settings."""
    with reporting():
        from floa_app.cli.catalogue import show

        show(topic)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(help="A run's or a party's.")],
    as_json: Annotated[bool, typer.Option("--json", help="As one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Again every two seconds.")] = False,
) -> None:
    """Say what a run or a party is doing. Exits with 1 if it is not healthy."""
    with reporting(failure=2):
        from floa_app.status.health import Watcher
        from floa_app.status.text import as_text

        watcher = Watcher(folder)
        while True:
            facts = watcher.look()
            if watch and not as_json:
                typer.clear()
            typer.echo(json.dumps(facts) if as_json else as_text(facts))
            if not watch or facts["state"] in ("finished", "failed"):
                break
            time.sleep(2)
    raise typer.Exit(0 if facts["healthy"] else 1)


@app.command()
def verify(
    folder: Path,
    key: Annotated[
        list[str] | None, typer.Option(help="An auditor's public key, known from elsewhere.")
    ] = None,
    all_keys: Annotated[
        bool, typer.Option("--all-keys", help="No auditor has another key than these.")
    ] = False,
) -> None:
    """Check a run's audit log, or a site's model. Exits with 1 if it was tampered with."""
    with reporting():
        from floa_app.runs.folder import RunFolder
        from floa_app.runs.verification import verify as verify_folder

        if (folder / "party.toml").exists() and not (folder := folder / "run").exists():
            from floa_app.deploy.signatures import verify_current

            return typer.echo(verify_current(folder.parent, key or []))
        return typer.echo(verify_folder(RunFolder(folder), key or [], all_keys))


@app.command()
def inspect(
    folder: Path,
    data: Annotated[
        Path | None, typer.Option(help="Clean examples, in place of the run's root data.")
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Where to draw the trigger; by default in the folder.")
    ] = None,
) -> None:
    """Search a run's model for a backdoor. Exits with 1, and names the class, if it finds one."""
    with reporting(failure=2):
        from floa_app.runs.folder import RunFolder
        from floa_app.studies.inspection import inspect_run

        found = inspect_run(RunFolder(folder), data, picture or folder / "trigger.png", typer.echo)
    raise typer.Exit(int(found))


@app.command()
def cleanse(
    folder: Trained,
    data: Annotated[
        Path | None, typer.Option(help="Clean examples, in place of the run's root data.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="By default RUN-cleansed.")] = None,
) -> None:
    """Remove backdoors from a finished run's model, and write the result to a new folder."""
    with reporting():
        from floa_app.studies.cleansing import cleanse_run

        cleanse_run(folder, data, output, typer.echo)


@app.command()
def export(
    folder: Trained,
    file: Annotated[Path, typer.Argument(help="model.pt2 or model.onnx.")],
    site: OfASite = None,
    threshold: Threshold = None,
) -> None:
    """Write a run's model with its preprocessing, for `torch.export.load` or for ONNX."""
    with reporting():
        from floa_app.serving.export import export as export_folder

        export_folder(folder, file, site, threshold)
        typer.echo(f"Wrote {file}")
