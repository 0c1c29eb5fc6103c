"""What a run shows: a bar on a terminal or in a notebook, and the same in lines in a log."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from floa_app.parties.experiment import Experiment
from floa_app.runs.devices import NO_EVIDENCE, has_findings
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.notebook import LiveLine, bar, in_notebook
from floa_app.runs.summary import ROOT, evaluation_in
from floa_app.settings.model import CHOSEN_FROM_THE_DATA, FOLLOWING_THE_DATA, Settings
from floa_app.settings.table import literal
from floa_app.support.spreadsheets import one_line
from strategies.findings import FINDINGS
from strategies.results import RoundResult

_LINES_IN_A_LOG = 10
_MOST_NOTICES = 10
_MOST_DEVICES = 10

Names = Callable[[], Mapping[int, str]]


class Display:
    """Shows nothing, as in a sweep."""

    def say(self, text: str) -> None: ...

    def begin(
        self, settings: Settings, experiment: Experiment, folder: RunFolder, devices: int
    ) -> None: ...

    @contextmanager
    def progress(self, rounds: int) -> Iterator[None]:
        yield

    def advance(self, line: Line, result: RoundResult, names: Names) -> None: ...

    def plot(self, lines: Sequence[Line], folder: RunFolder) -> None: ...

    def list_devices(self, rows: Sequence[Line]) -> None: ...

    def end(self, summary: Line, folder: RunFolder) -> None: ...


class LogDisplay(Display):
    def __init__(self, write: Callable[[str], None], keeps_folder: bool = True) -> None:
        self._write, self._keeps_folder = write, keeps_folder
        self._quality = ""
        self._notices: set[str] = set()

    def say(self, text: str) -> None:
        self._write(text)

    def begin(
        self, settings: Settings, experiment: Experiment, folder: RunFolder, devices: int
    ) -> None:
        threats = "".join(f", {t.name} from {len(t.members)}" for t in experiment.threats.all)
        self.say(
            f"{settings.defence.strategy} with {devices} devices{threats}; "
            f"{experiment.initial_model.layout.size:,} parameters on {experiment.device.type}"
        )
        config, given = settings.as_config(), settings.given
        if chosen := [f"{key}={config[key]}" for key in FOLLOWING_THE_DATA if key not in given]:
            data = "your own data" if settings.has_own_data else "a benchmark"
            self.say(f"Defaults for {data}: {' '.join(chosen)}")
        unusual = settings.unusual().keys() - given
        if keys := [key for key in CHOSEN_FROM_THE_DATA if key in unusual]:
            typed = (f"{key}={shlex.quote(literal(config[key]))}" for key in keys)
            self.say(f"Chosen from the data: {' '.join(typed)}")
        if self._keeps_folder:
            self.say(f"Run folder: {folder.path}")

    @contextmanager
    def progress(self, rounds: int) -> Iterator[None]:
        self._rounds = rounds
        yield

    def advance(self, line: Line, result: RoundResult, names: Names) -> None:
        round_ = line["round"]
        if evaluation_in(line):
            self._quality = _quality(line)
        for record in result.records:
            is_refused = record.score is None and record.reason != result.skipped
            if is_refused and self._is_new(record.reason):
                device, name = f"device {record.device}", one_line(names().get(record.device, ""))
                device += "" if name in ("", f"device-{record.device}") else f" ({name})"
                self._notice(f"Round {round_}: refused {device}", record.reason)
        for number, failure in enumerate(result.auditor_failures):
            if failure and not result.skipped:
                self._notice(f"Round {round_}: no verdict from auditor {number}", failure)
        if result.skipped:
            self._notice(f"Round {round_} leaves the model as it is", result.skipped)
        self._show(round_, f"{self._quality}{_attackers(line)}".removeprefix(", "))

    def plot(self, lines: Sequence[Line], folder: RunFolder) -> None:
        if self._keeps_folder:
            from floa_app.runs.plot import plot_run  # matplotlib is slow to import

            plot_run(lines, folder.path / "progress.png")

    def list_devices(self, rows: Sequence[Line]) -> None:
        if not has_findings(rows):
            self._list_unjudged(rows)
            return
        found = {kind: [row for row in rows if row["finding"] == kind] for kind in FINDINGS}
        shown = [row for kind in reversed(FINDINGS) for row in found[kind]][:_MOST_DEVICES]
        counts = ", ".join(f"{len(own)} {kind}" for kind, own in found.items())
        self.say(f"Devices: {counts}." + (" All are in devices.csv." if self._keeps_folder else ""))
        width = max(len(row["name"]) for row in [*shown, {"name": "name"}])
        self.say(f"  device  {'name':{width}}  rounds  weight  finding  why")
        for row in shown:
            self.say(
                f"  {row['device']:6}  {one_line(row['name']):{width}}  {row['rounds']:6}  "
                f"{row['weight']:6.1%}  {row['finding']:7}  {row['why']}"
            )

    def _list_unjudged(self, rows: Sequence[Line]) -> None:
        """Only the devices that had trouble, for a strategy that names no suspects."""
        where = " Their weights are in devices.csv." if self._keeps_folder else ""
        self.say(f"{len(rows)} devices; this strategy names no suspects.{where}")
        failed = [row for row in rows if row["rounds"] and row["why"] != NO_EVIDENCE]
        for row in failed[:_MOST_DEVICES]:
            self.say(f"  {one_line(row['name'])}: {row['why']}")

    def end(self, summary: Line, folder: RunFolder) -> None:
        skipped = f" ({summary['skipped-rounds']} skipped)" if summary["skipped-rounds"] else ""
        final, positive = summary["final"] or {}, summary.get("positive-class", "")
        self.say(
            f"Finished {summary['rounds']} rounds{skipped} in {summary['seconds']:.1f} s. "
            f"The saved model: {_quality(final)}{_ranking(final, positive)}{_own(final)}"
        )
        if (round_ := summary.get("best-round", summary["rounds"])) != summary["rounds"]:
            self.say(f"It is that of round {round_}, which had the lowest validation loss.")
        if summary.get("threshold", 0.5) != 0.5:
            self.say(f"It says {one_line(positive)} above a probability of {summary['threshold']}.")
        if kinds := Counter(own["model"] for own in summary.get("sites", []) if "model" in own):
            counts = ", ".join(f"{kinds[kind]} {kind}" for kind in ("shared", "adapted", "alone"))
            self.say(f"Each site uses its best model: {counts}.{_shared(summary, positive)}")
        if "cleansed" in summary:
            self.say(cost_of_cleansing(summary))
        else:
            self.say(f"Mean of the last evaluations: {_quality(summary)}{_attackers(summary)}")
        if summary.get("epsilon"):
            self.say(f"No device has spent more than ε = {summary['epsilon']:.2f}")
            self.say(f"Outside ε: {'; '.join(summary['outside-epsilon'])}.")
        tested = [site for site in summary.get("sites", []) if site["test-examples"]]
        for site in sorted(tested, key=lambda own: own.get("accuracy") or 0)[:_MOST_DEVICES]:
            where = f"{one_line(site['name'])}, on {site['test-examples']:,} test examples"
            self.say(f"  At {where}: {_quality(site)}{_ranking(site, positive)}")
        if self._keeps_folder:
            self.say(f"Plot: {folder.path / 'progress.png'}")

    def _is_new(self, reason: str) -> bool:
        return reason not in self._notices and len(self._notices) < _MOST_NOTICES

    def _notice(self, subject: str, reason: str) -> None:
        """Say each reason once. audit.jsonl and metrics.jsonl have them all."""
        if self._is_new(reason):
            self._notices.add(reason)
            self.say(f"{subject}: {reason}")

    def _show(self, round_: int, status: str) -> None:
        if round_ % max(1, self._rounds // _LINES_IN_A_LOG) == 0 or round_ == self._rounds:
            self.say(f"{bar(round_, self._rounds)} round {round_}/{self._rounds}  {status}")


class TerminalDisplay(LogDisplay):
    def __init__(self, console: Console, write: Callable[[str], None], keeps_folder: bool) -> None:
        super().__init__(write, keeps_folder)
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
        )
        self._bar = Progress(*columns, console=console)

    @contextmanager
    def progress(self, rounds: int) -> Iterator[None]:
        self._task = self._bar.add_task("", total=rounds)
        with self._bar:
            yield

    def _show(self, round_: int, status: str) -> None:
        self._bar.update(self._task, completed=round_, description=status)


class NotebookDisplay(LogDisplay):
    @contextmanager
    def progress(self, rounds: int) -> Iterator[None]:
        self._line = LiveLine(rounds)
        yield

    def _show(self, round_: int, status: str) -> None:
        self._line.show(round_, status)


def for_standard_output(keeps_folder: bool = True) -> Display:
    """The display that suits a terminal, a notebook or a log."""
    if in_notebook() or not (console := Console()).is_terminal:
        kind = NotebookDisplay if in_notebook() else LogDisplay
        return kind(partial(print, flush=True), keeps_folder)
    write = partial(console.print, markup=False, highlight=False, soft_wrap=True)
    return TerminalDisplay(console, write, keeps_folder)


def cost_of_cleansing(summary: Line) -> str:
    """The figures before and after `cleanse`, beside those of the root data alone."""
    cost, positive = summary["cleansed"], summary.get("positive-class", "")
    stages = {"Before cleansing": cost.get("before"), "After": summary.get("final")}
    stages["The root data alone"] = cost.get("root-alone")
    return "\n".join(
        f"{title}: {_quality(own)}{_ranking(own, positive)}" for title, own in stages.items() if own
    )


def _attackers(line: Line) -> str:
    weight = line.get("attacker-weight")
    return "" if weight is None else f", attackers' weight {weight:.0%}"


def _own(final: Line) -> str:
    """A task's own metrics, where it has no figures of ours but its loss."""
    if "loss" not in final or final.keys() & {"accuracy", "r2", "perplexity", "c-index"}:
        return ""
    own = {k: v for k, v in final.items() if v is not None and not k.endswith("loss")}
    own = {key: value for key, value in own.items() if not key.startswith("validation-")}
    return "".join(f", {one_line(name)} {value:.4g}" for name, value in own.items())


def _on_root_data(line: Line) -> Line:
    return {key.removeprefix(ROOT): own for key, own in line.items() if key.startswith(ROOT)}


def _ranking(line: Line, positive: str) -> str:
    line = line if "loss" in line else _on_root_data(line)
    shown = {"average precision": line.get("average-precision")} if positive else {}
    shown |= {"AUROC": line.get("auroc"), "F1": line.get("f1")}
    text = "".join(f", {name} {value:.3f}" for name, value in shown.items() if value is not None)
    return f"{text} for the class {one_line(positive)}" if text and positive else text


def _quality(line: Line) -> str:
    if "loss" not in line and (figures := _on_root_data(line)):
        return f"on the root data, {_quality(figures)}"
    if line.get("accuracy") is not None:
        success = line.get("backdoor-success")
        backdoor = "" if success is None else f", backdoor success {success:.1f}%"
        return f"accuracy {line['accuracy']:.1f}%{backdoor}"
    if line.get("perplexity") is not None:
        return f"perplexity {line['perplexity']:.1f}"
    if line.get("c-index") is not None:
        return f"C-index {line['c-index']:.3f}"
    if line.get("r2") is not None:
        return f"R² {line['r2']:.3f}"
    return "no finite evaluation" if line.get("loss") is None else f"loss {line['loss']:.4g}"


def _shared(summary: Line, positive: str) -> str:
    """Empty where no real site has told its figures."""
    if not (own := summary.get("shared")):
        return ""
    return f" The shared one alone: {_quality(own)}{_ranking(own, positive)}"
