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

from floa_app.assembly.defence import rule_maker, with_trainer_defaults
from floa_app.assembly.experiment import check_before_data, counted, resolved
from floa_app.assembly.plugins import copy_included, find, make_own_code_importable
from floa_app.assembly.privacy import PrivateError, build_protocol, require_own_root
from floa_app.assembly.proposal import PROPOSED, at_sites
from floa_app.data.examples import Data, Examples
from floa_app.data.standardising import KIND, unscaled
from floa_app.deploy import certificates, membership, templates
from floa_app.deploy.party import FORMAT_VERSION, Config, Party, Roster
from floa_app.models import MODELS
from floa_app.parties.attackers import Threats
from floa_app.parties.experiment import Experiment
from floa_app.pretrained.opening import check_pretrained, is_pretrained
from floa_app.runs.exposure import left_out, objections, require_round
from floa_app.settings.checking import validate_as
from floa_app.settings.fields import Trait
from floa_app.settings.model import Settings, keys_of
from floa_app.settings.specs import AT_THE_SITES
from floa_app.support.errors import InputError
from floa_app.support.files import write_json, write_toml
from floa_app.support.flower_apps import write_app
from strategies.flower_internals.bundles import hash_of

_SUPERLINK_PORT = 39100
_ROUND_TIMEOUT = 600.0
_NO_VALIDATION = {"validation-fraction": 0, "keep-best": False, "calibrate": False, "adapt": False}
_OF_READING = {"group-column", "keep-columns", "date-order", "not-missing"}
_TAKEN = r"|server|(auditor|device)-\d+"
_CLEAN_DATA = "cleanse-dataset is not handed on. The auditor's owner sets it in its settings.toml."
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

    The settings' data set fixes the classes and the preprocessing for every node. Without one,
    a survey of the sites does so later.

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
    fewest, experiment, left = build_protocol(settings).fewest + by_default, None, []
    with _or_in_the_clear(by_default):
        if settings.data.dataset == AT_THE_SITES:
            settings = _for_a_survey(settings, split_data)
        else:
            settings, experiment = _on_a_sample(settings, split_data, completed)
            left = (
                left_out(objections(experiment), settings.run.num_devices, fewest)
                if split_data
                else []
            )
        if by_default and with_nodes and (count := settings.run.num_devices) < fewest:
            raise PrivateError(
                f"private needs {fewest} sites, so that it can lose one, not {count}"
            )
        if with_nodes and experiment:
            require_round(experiment)
    if settings.defence.private:
        rounds = max(settings.defence.most_audited_rounds, 2 * settings.run.num_server_rounds)
        settings = settings.with_defaults({"most-audited-rounds": rounds})
    changes = {
        "fewest_sites": fewest if by_default else 0,
        "data": "test.npz" if split_data else "",
    }
    server = membership.write_party(folder / "server", config.model_copy(update=changes))
    _write_shared(server, settings, experiment)
    write_json(server.folder / "roster.json", Roster().model_dump(by_alias=True))
    if with_nodes:
        _write_nodes(
            server, settings, experiment if split_data else None, _sites(settings, experiment)
        )
    if experiment and split_data:
        data = experiment.data
        _write_examples(
            server.folder / "test.npz", data, data.test, np.arange(len(data.test.targets))
        )
    left += [_CLEAN_DATA] if settings.defence.cleanse_dataset else []
    seen = [_KEY_WAS_SEEN] if settings.defence.private and with_nodes else []
    return [*(experiment.data.warnings if experiment else ()), *left, *seen]


def _for_a_survey(settings: Settings, split_data: bool) -> Settings:
    """All that can be checked without data."""
    if split_data or not settings.data.survey:
        cause = "--split-data" if split_data else "survey=false"
        raise InputError(f"{cause} needs a data set; without one, the sites are surveyed")
    if settings.defence.steps_and_rule[-1] == "deepsa" or settings.training.initial_model:
        raise InputError("deepsa and initial-model fit one preprocessing; give a sample as dataset")
    make_own_code_importable(settings.run.include)
    check_before_data(settings)
    check_pretrained(settings)
    if not is_pretrained(settings.training.model):
        find("model", settings.training.model, MODELS)
    return with_trainer_defaults(settings, rule_maker(settings, Threats([]))())


def _on_a_sample(
    settings: Settings, split_data: bool, completed: Callable[[Settings], Settings]
) -> tuple[Settings, Experiment]:
    """With `split_data` the server has the test data, and the sites train on all that they get."""
    found, experiment = resolved(completed(settings.changed(**_NO_VALIDATION)))
    found = with_trainer_defaults(counted(found, experiment.data), experiment.make_rule())
    if split_data or settings.training.task:
        found = found.changed(survey=False)
    if split_data:
        return found.changed(site_test_fraction=0), experiment
    if found.data.site_test_fraction and not found.defence.privacy_epsilon:
        found = found.changed(
            **settings.with_defaults(at_sites(experiment.data)).as_config(_NO_VALIDATION)
        )
    return found, experiment


def _sites(settings: Settings, experiment: Experiment | None) -> Sequence[str]:
    sites = experiment.data.sites if experiment else None
    return sites.devices if sites else ("",) * settings.run.num_devices


def _write_nodes(
    server: Party, settings: Settings, dealt: Experiment | None, sites: Sequence[str]
) -> None:
    """Each gets its share of the data in `dealt`, if that is given."""
    parts = [("auditor", f"auditor-{k}", "") for k in range(settings.defence.num_auditors)]
    parts += zip(repeat("device"), _folder_names(sites), sites)
    shares = [*dealt.roots, *dealt.split.devices] if dealt else [np.arange(0)] * len(parts)
    with membership.editing(server) as roster:
        for (role, name, site), rows in zip(parts, shares, strict=True):
            own = "data.npz" if dealt else "", site, len(rows) if role == "device" else 0
            party = membership.add(server, roster, name, role, server.folder.parent, *own)
            if dealt:
                _write_examples(party.folder / "data.npz", dealt.data, dealt.data.train, rows)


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


def _write_shared(server: Party, settings: Settings, experiment: Experiment | None) -> None:
    folder = server.folder
    config = {
        key: value
        for key, value in settings.as_config().items()
        if key not in keys_of(Trait.SIMULATED) - (set() if experiment else _OF_READING)
        and (experiment or key not in PROPOSED - settings.given)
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
    usual = {"defaults": sorted(config.keys() - settings.given)}
    schema = experiment.data.description() if experiment else usual
    write_json(folder / "schema.json", {"format-version": FORMAT_VERSION, **schema})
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
