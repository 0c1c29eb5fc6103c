"""Write the parties' folders."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch

from floa_app.assembly.defence import with_trainer_defaults
from floa_app.assembly.experiment import counted, resolved
from floa_app.assembly.plugins import copy_included
from floa_app.assembly.privacy import PrivateError, require_own_root
from floa_app.data.examples import Data, Examples
from floa_app.data.standardising import KIND, unscaled
from floa_app.deploy import certificates, membership, templates
from floa_app.deploy.party import FORMAT_VERSION, Config, Party, Roster
from floa_app.parties.experiment import Experiment
from floa_app.runs.exposure import left_out, objections, require_round
from floa_app.settings.checking import validate_as
from floa_app.settings.fields import Trait
from floa_app.settings.model import Settings, keys_of
from floa_app.support.errors import InputError
from floa_app.support.files import write_json, write_toml
from floa_app.support.flower_apps import write_app
from strategies.flower_internals.bundles import hash_of

_SUPERLINK_PORT = 39100
_ROUND_TIMEOUT = 600.0
_NO_VALIDATION = {"validation-fraction": 0, "keep-best": False, "calibrate": False, "adapt": False}
_TAKEN = r"|server|(auditor|device)-\d+"
_KEY_WAS_SEEN = (
    "Whoever ran this command can read the auditor's sealing.key, and so unmask every update. "
    "For real data, let the auditor make its own keys, by `floa deploy request`."
)


def server_config(address: str) -> Config:
    """The config of a new server that nodes reach at `address`."""
    values = {"role": "server", "name": "server", "address": address, "port": _SUPERLINK_PORT}
    return validate_as(Config, values, "key")


def create(
    folder: Path,
    settings: Settings,
    address: str,
    split_data: bool,
    completed: Callable[[Settings], Settings],
    with_nodes: bool,
) -> Sequence[str]:
    """Write a new federation's folders, and return the warnings about the data.

    The settings' data set fixes the classes and the preprocessing for every node.

    Args:
        split_data: Give each party its simulated share of the data.
        completed: Adds what only a simulation can make, such as a trained detector.
        with_nodes: Also write the nodes' folders, and so make their private keys here.
    """
    config = server_config(address)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} already exists and is not empty")
    if settings.defence.steps_and_rule[-1] == "oracle":
        raise InputError("the oracle knows who attacks, which only a simulation does")
    if "round-timeout" not in settings.given:
        settings = settings.changed(round_timeout=_ROUND_TIMEOUT)
    if split_data and with_nodes:
        require_own_root(settings)
    by_default = settings.defence.private and "private" not in settings.given
    with _or_in_the_clear(by_default):
        settings, experiment = resolved(completed(settings.changed(**_NO_VALIDATION)))
        count, fewest = len(experiment.split.devices), experiment.protocol.fewest + by_default
        left = left_out(objections(experiment), count, fewest) if split_data else []
        if by_default and with_nodes and count < fewest:
            raise PrivateError(
                f"private needs {fewest} sites, so that it can lose one, not {count}"
            )
        if with_nodes:
            require_round(experiment)
    if settings.defence.private:
        rounds = max(settings.defence.most_audited_rounds, 2 * settings.run.num_server_rounds)
        settings = settings.with_defaults({"most-audited-rounds": rounds})
    config = config.model_copy(update={"fewest_sites": fewest if by_default else 0})
    settings = with_trainer_defaults(counted(settings, experiment.data), experiment.make_rule())
    server = membership.write_party(
        folder / "server", config.model_copy(update={"data": "test.npz" if split_data else ""})
    )
    _write_shared(server, settings, experiment)
    write_json(server.folder / "roster.json", Roster().model_dump(by_alias=True))
    data, split = experiment.data, experiment.split
    sites = data.sites.devices if data.sites else ("",) * len(split.devices)
    parts = [("auditor", f"auditor-{k}", "", rows) for k, rows in enumerate(experiment.roots)]
    parts += zip(repeat("device"), _folder_names(sites), sites, split.devices)
    share = "data.npz" if split_data else ""
    with membership.editing(server) as roster:
        for role, name, site, rows in parts if with_nodes else []:
            count = len(rows) if split_data and role == "device" else 0
            party = membership.add(server, roster, name, role, folder, share, site, count)
            if split_data:
                _write_examples(party.folder / share, data, data.train, rows)
    if split_data:
        tested = np.arange(len(data.test.targets))
        _write_examples(server.folder / "test.npz", data, data.test, tested)
    seen = [_KEY_WAS_SEEN] if settings.defence.private and with_nodes else []
    return [*data.warnings, *left, *seen]


@contextmanager
def _or_in_the_clear(by_default: bool) -> Iterator[None]:
    """Where `private` is only the default, add the way out to whatever stands against it."""
    try:
        yield
    except PrivateError as error:
        if not by_default:
            raise
        raise InputError(
            f"{error}. A new federation on your own data is private; with private=false, the "
            "server and the auditor see every update"
        ) from None


def _folder_names(sites: Sequence[str]) -> list[str]:
    """`st-mary-s` for St. Mary's, and `device-N` for a site whose name gives none of its own."""
    plain = [normalize("NFKD", site).encode("ascii", "ignore").decode().lower() for site in sites]
    names = [re.sub(r"[^a-z0-9]+", "-", own)[:40].strip("-") for own in plain]
    counts = Counter(names)
    return [
        name if counts[name] == 1 and not re.fullmatch(_TAKEN, name) else f"device-{k}"
        for k, name in enumerate(names)
    ]


def _write_shared(server: Party, settings: Settings, experiment: Experiment) -> None:
    folder = server.folder
    config = {
        key: value
        for key, value in settings.as_config().items()
        if key not in keys_of(Trait.SIMULATED)
    }
    config |= {
        "attack": "none",
        "include": "code" if copy_included(settings, folder / "code") else "",
    }
    for key, name in (
        ("initial-model", "initial.safetensors"),
        ("detector", "detector.safetensors"),
    ):
        if source := str(config[key]):
            file = Path(source, "model.safetensors") if Path(source).is_dir() else source
            shutil.copyfile(file, folder / name)
            config[key] = name
    write_toml(folder / "settings.toml", config)
    schema = {"format-version": FORMAT_VERSION, **experiment.data.description()}
    write_json(folder / "schema.json", schema)
    certificates.new_certificates(folder, server.config.endpoint[0])
    templates.write_nginx(server)
    write_app(folder / "floa-run", {"party": "", "resume-from": 0}, "floa_app.deploy")
    note = "# The SHA-256 of each app that may run here. This one only calls the installed floa.\n"
    approved = hash_of(folder / "floa-run")
    (folder / "approved-apps.txt").write_text(f"{note}{approved}\n", encoding="utf-8")


def _write_examples(path: Path, data: Data, examples: Examples, rows: np.ndarray) -> None:
    """As the model takes them. Arrays stay as they came, since a party standardises its own."""
    if data.preprocessing.get("kind") == KIND:
        examples = unscaled(examples)
    chosen = torch.from_numpy(rows).to(examples.targets.device)
    inputs, targets = examples.inputs_at(chosen), examples.targets[chosen]
    np.savez(path, inputs=inputs.cpu().numpy(), targets=targets.cpu().numpy())
