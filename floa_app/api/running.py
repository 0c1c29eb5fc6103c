"""One run from Python, whole or a round at a time."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from floa_app.api.isolation import Scope
from floa_app.api.keywords import Translator
from floa_app.api.predicting import Predictor, labels_in, snapshot
from floa_app.api.results import Result, Round
from floa_app.data.cache import cache_folder
from floa_app.finishing.finish import Finish
from floa_app.runs.display import Display, for_standard_output
from floa_app.runs.folder import RunFolder
from floa_app.runs.loop import Run
from floa_app.serving.saved import SavedModel
from floa_app.settings.checking import canonical_key
from floa_app.settings.given import Given
from floa_app.settings.model import Settings, validate
from floa_app.settings.reading import read_file, with_canonical_keys
from floa_app.simulation.starting import engine_of, prepare, run_locally
from floa_app.support.errors import InputError
from strategies.protocol.global_model import GlobalModel


def run(
    file: str | os.PathLike[str] | None = None, /, *, progress: bool = True, **settings: Any
) -> Result:
    """Train a model in a simulated federation, as `floa run` does.

    The same settings give the same model as the command, byte for byte. Nothing is left on disk
    unless `output_dir` is set, and the objects that you hand over are not changed.

    Args:
        file: A TOML file of settings, over which the keywords win.
        progress: Show how far it is. Without it, only warnings come, as `UserWarning`. With
            `engine="flower"`, Flower's log always shows.
        **settings: The command's settings, with underscores. Some also take objects:

            - `dataset`, `test_dataset`, `root_dataset`: a DataFrame, a tuple `(inputs, targets)`
              or a PyTorch `Dataset`. `sites`: a dict of those, by name.
            - `model`: a module, or a function or class that makes one. `task`: a `Task`.
            - `strategy`, `attack`: a function, a class or an instance. `trainer`, `fault`: a
              class or an instance.
            - `strategy_options` and the like: a dict.

    Raises:
        InputError: The settings or the data are bad. It has the command's message.
        RunError: The run started and could not finish. An error in your own code is raised as it
            is, with its traceback.

    Examples:
        >>> def median(updates):
        ...     return updates.median(dim=0).values
        >>> result = run(strategy=median, num_server_rounds=3, progress=False)
        >>> list(result.history["round"])
        [1, 2, 3]
    """
    with closing(_Call(file, settings, progress)) as call, call.scope.entered():
        checked = call.settings()
        if checked.run.engine == "flower":
            from floa_app.simulation.on_flower import run_on_flower  # slow to import

            folder = RunFolder(run_on_flower(checked))
            predictor = Predictor(SavedModel.open(folder.path))
        else:
            run_locally(prepared := prepare(checked, call.display()))
            folder, predictor = (
                prepared.folder,
                call.predictor(prepared, prepared.model, prepared.ending.finish),
            )
        result = Result(folder, call.is_kept, lambda: predictor)
    call.warn(result.summary["warnings"])
    return result


def rounds(
    file: str | os.PathLike[str] | None = None, /, *, progress: bool = False, **settings: Any
) -> Iterator[Round]:
    """Train as `run` does, and stop after each round until the next is asked for.

    Leave the loop to end the run early. With `output_dir` it can then be resumed.

    Args:
        file: As for `run`.
        progress: As for `run`.
        **settings: As for `run`. They are checked at once, before the first round.

    Examples:
        >>> for step in rounds(strategy="fl-oa-cone"):
        ...     if step.metrics["accuracy"] > 50:
        ...         break
        >>> step.number < 60
        True
    """
    playing = _played(_Call(file, settings, progress))
    next(playing)
    return playing


def _played(call: "_Call") -> Iterator[Any]:
    """First None, once the run is prepared. From then on, closing this clears up."""
    with closing(call):
        with call.scope.entered():
            if (checked := call.settings()).run.engine != "local":
                raise InputError("rounds are stepped through on the local engine; leave engine out")
            prepared = prepare(checked, call.display())
        yield None
        with closing(prepared.stepwise(partial(engine_of, prepared))) as playing:
            while True:
                with call.scope.entered():
                    audit = next(playing, None)
                call.warn(prepared.warnings)
                if audit is None:
                    return
                yield Round(
                    prepared.lines[-1],
                    audit,
                    partial(call.predictor, prepared, prepared.model, Finish()),
                )


class _Call:
    """Without `output_dir` the run's folder is a temporary one."""

    def __init__(self, file: Any, keywords: Mapping[str, Any], progress: bool) -> None:
        if not isinstance(file, str | os.PathLike | None):
            raise InputError("the first argument is a settings file; give data as dataset=...")
        stored = read_file(Path(file)) if file else {}
        keywords = stored | with_canonical_keys(keywords.items())
        self._keywords, self._progress = keywords, progress
        self._scratch = tempfile.TemporaryDirectory(prefix="floa-")
        self._warned: set[str] = set()
        self.is_kept, self.scope = keeps_folder(keywords), Scope()
        scratch = Path(self._scratch.name) if keywords.get("engine") else None
        self._translator = Translator(copies_folder() if self.is_kept else scratch)

    def display(self) -> Display:
        return for_standard_output(self.is_kept) if self._progress else Display()

    def settings(self) -> Settings:
        values = self._translator.values(self._keywords)
        settings = validate(values)
        for own in values.values() if settings.run.engine == "flower" else ():
            if isinstance(own, Given) and not own.copy:
                raise InputError(f"Flower's nodes cannot import {own}; put it in a module")
        self.scope.seed(settings.run.seed)
        if self.is_kept or settings.run.resume or settings.run.resume_from:
            return settings
        return validate(values | {"output-dir": f"{self._scratch.name}/run", "checkpoint-every": 0})

    def predictor(self, run: Run, model: GlobalModel, finish: Finish) -> Predictor:
        labels = labels_in(self._translator.tables, run.experiment)
        return Predictor(snapshot(run.experiment, model, run.settings, finish), labels)

    def warn(self, texts: list[str]) -> None:
        for text in [] if self._progress else texts:
            if text not in self._warned:
                self._warned.add(text)
                warnings.warn(text, stacklevel=3)

    def close(self) -> None:
        self._scratch.cleanup()


def keeps_folder(keywords: Mapping[str, Any]) -> bool:
    return any(canonical_key(key) == "output-dir" and own for key, own in keywords.items())


def copies_folder() -> Path:
    """Where data in memory is kept for a folder whose settings name it."""
    return cache_folder() / "given"
