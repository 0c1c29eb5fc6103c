"""A party's versions of the model: adding one, listing them, and going back to one."""

import shutil
from collections.abc import Iterator, Mapping
from typing import Any

from floa_app.deploy.party import Party
from floa_app.runs.finish_file import file_hash
from floa_app.runs.folder import RunFolder
from floa_app.runs.model_file import UNCLEANSED
from floa_app.runs.versions import Versions
from floa_app.support.errors import InputError
from floa_app.support.spreadsheets import one_line

_OF_A_VERSION = ("model.safetensors", UNCLEANSED, "settings.toml", "run.json")
_MAIN = ("auroc", "r2", "c-index", "iou", "perplexity", "accuracy", "loss")


def listing(party: Party) -> Iterator[str]:
    """Each version, with each site's main figure beside that of the model that it had before."""
    if not (versions := Versions(party.folder)).numbers():
        raise InputError(f"{party.folder} has no model yet")
    for number in versions.numbers():
        summary = versions.folder(number).summary()
        mark = " (current)" if number == versions.current else ""
        yield f"Version {number}{mark}: {_figure(summary['final'] or {}, {})}"
        for site in summary["sites"]:
            yield f"  {one_line(site['name'])}: {_figure(site, site.get('previous', {}))}"


def use(party: Party, number: int) -> str:
    """Make that version the current one, and say what follows."""
    (versions := Versions(party.folder)).use(number)
    if party.config.role != "server":
        return f"This site now predicts with version {number}."
    folder = versions.folder(number)
    folder.write_summary(folder.summary() | {"delivered": []})
    return f"Version {number} is the current one. Start the server to deliver it to the sites."


def _figure(now: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    if not (name := next((own for own in _MAIN if now.get(own) is not None), "")):
        return "not measured"
    earlier = "" if before.get(name) is None else f", and the model before {before[name]:.3f}"
    return f"{name} {now[name]:.3f}{earlier}"


def version_of(run: RunFolder, versions: Versions) -> int:
    """The number of the run's saved model. If it has none yet, it becomes the current version."""
    digest, numbers = file_hash(run.saved_model()), versions.numbers()
    for number in reversed(numbers):
        if file_hash(versions.folder(number).saved_model()) == digest:
            if not versions.current:  # the server was killed as it added the first
                versions.use(number)
            return number
    with versions.adding(number := max(numbers, default=0) + 1) as new:
        for name in filter(run.size, _OF_A_VERSION):
            shutil.copyfile(run.path / name, new.path / name)
        new.write_summary({"version": number, "final": None, "sites": [], "delivered": []})
    return number
