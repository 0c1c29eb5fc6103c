"""How far a sweep is: a bar on a terminal or in a notebook, and a line for each cell in a log."""

import time
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from floa_app.runs.notebook import LiveLine, in_notebook
from floa_app.sweeps.worker import CellJob


def say(console: Console, text: str) -> None:
    console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


def counted(cells: Sized) -> str:
    return "1 cell" if len(cells) == 1 else f"{len(cells)} cells"


def follow(console: Console, ending: Iterable[CellJob], total: int) -> Iterator[CellJob]:
    started = time.monotonic()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    line = LiveLine(total) if in_notebook() and not console.quiet else None
    has_bar = console.is_terminal and not (line or console.quiet)
    with Progress(*columns, console=console, disable=not has_bar) as bar:
        task = bar.add_task("", total=total)
        for done, job in enumerate(ending, start=1):
            seconds = (time.monotonic() - started) * (total - done) / done
            left = f"{timedelta(seconds=round(seconds))} left"
            bar.update(task, completed=done, description=left)
            if line:
                line.show(done, left)
            if not job.folder.finished(job.cell.key):
                cause = (job.folder.summary(job.cell.key) or {}).get("error")
                say(console, f"[{done}/{total}, {left}] FAILED {job.cell}: {cause}")
            elif not (line or has_bar):
                say(console, f"[{done}/{total}, {left}] {job.cell}")
            yield job
