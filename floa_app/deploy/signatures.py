"""The auditors' word that a file is the federation's model of some version."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from floa_app.deploy.party import Party
from floa_app.deploy.trouble import Trouble, TroubleError
from floa_app.parties.experiment import Experiment
from floa_app.runs.finish_file import file_hash
from floa_app.runs.model_file import SIGNATURES
from floa_app.runs.panels import plain_key
from floa_app.runs.versions import Versions, folder_of
from floa_app.support.errors import InputError, RunError
from floa_app.support.files import read_json, write_json
from strategies.audit.signing import check_signature
from strategies.protocol.packets import RefusedError

SIGN = "sign"
KNOWN_KEYS = "auditors.txt"
FORMAT_VERSION = 1

_SIGNED = "signed-models.json"


def note_signed(folder: Path, name: str, digest: str) -> None:
    """At an auditor, which signs one model under each name. So all sites get the same."""
    path = folder / _SIGNED
    signed = read_json(path, FORMAT_VERSION) if path.exists() else {}
    if signed.setdefault(name, digest) != digest:
        raise TroubleError(Trouble.VERSION)
    write_json(path, signed | {"format-version": FORMAT_VERSION})


def has_noted(folder: Path, name: str) -> bool:
    """Whether `note_signed` has had this name."""
    return (folder / _SIGNED).exists() and name in read_json(folder / _SIGNED, FORMAT_VERSION)


def signers(signatures: Mapping[str, Any], digest: str, number: int) -> set[str]:
    """The keys that have signed this hash as that version. Each entry has `key` and `signed`."""
    found = set()
    for own in signatures.values():
        with suppress(RefusedError, KeyError, TypeError, ValueError, InputError):
            check_signature(signed := own["signed"], own["key"])
            if (signed["model"], signed["model-version"]) == (digest, number):
                found.add(plain_key(own["key"]))
    return found


def require_signed(
    party: Party, experiment: Experiment, signatures: Mapping[str, Any], digest: str, number: int
) -> None:
    """At a site. It trusts the keys in `auditors.txt`, and without that file the first it meets."""
    spec, path = party.settings.defence, party.folder / KNOWN_KEYS
    if not (experiment.make_server().judge.has_auditor or spec.cleanse):
        return
    found = signers(signatures, digest, number)
    known = known_keys(party.folder) or found
    if 2 * len(found & known) <= spec.num_auditors:
        raise InputError(
            f"{len(found & known)} of the {spec.num_auditors} auditors signed version {number} "
            f"with a key in {path}; if an auditor has a new key, add its line from its owner"
        )
    if not path.exists():
        path.write_text("".join(f"{key}\n" for key in sorted(known)), encoding="utf-8")


def known_keys(folder: Path) -> set[str]:
    """Those in a site's `auditors.txt`."""
    path = folder / KNOWN_KEYS
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    return {plain_key(line) for line in lines if line.partition("#")[0].strip()}


def verify_current(site: Path, pinned: Sequence[str]) -> str:
    """For `floa verify`: who has signed a site's model. Raises `RunError` if no known key has."""
    folder, number = folder_of(site), Versions(site).current
    signatures = folder.read_json(SIGNATURES)["signatures"]
    if not signatures and not pinned:
        return f"Nobody has signed version {number} of the model."
    found = signers(signatures, file_hash(folder.saved_model()), number)
    known = set(map(plain_key, pinned)) or known_keys(site) or found
    if not found & known or (pinned and not known <= found):
        raise RunError(f"{folder.saved_model()} is not the model that those auditors have signed")
    return "\n".join([f"Version {number} of the model is signed by:", *sorted(found & known)])
