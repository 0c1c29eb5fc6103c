"""The devices that a private auditor's owner has approved: a file with each one's public key."""

from pathlib import Path

from floa_app.deploy.party import Party
from floa_app.support.errors import InputError, unknown
from floa_app.support.files import make_folder, replacing
from strategies.private.keys import ROSTER


def approve(auditor: Party, name: str, key: str, replaces: str = "") -> None:
    """Let a device's seals count, from the next round on, in place of those that it `replaces`."""
    if not key:
        raise InputError(f"the request of {name} has no signing key; ask for a new one")
    known = approved(auditor)
    if name in known and name != replaces and known[name] != key:
        raise InputError(
            f"there is already a device called {name}; if this is its new key, add --replace {name}"
        )
    if twins := [own for own in known if known[own] == key and own not in (name, replaces)]:
        raise InputError(f"that is the key of {twins[0]}")
    make_folder(auditor.folder / ROSTER, private=True)
    with replacing(_file(auditor, name)) as file:
        file.write_text(f"{key}\n", encoding="utf-8")
    if replaces in known.keys() - {name}:
        revoke(auditor, replaces)


def revoke(auditor: Party, name: str) -> None:
    """Refuse that device's seals from the next round on."""
    if name not in (known := approved(auditor)):
        raise unknown("device", name, known)
    _file(auditor, name).unlink()


def approved(auditor: Party) -> dict[str, str]:
    """Each approved device's key, by its name."""
    files = sorted((auditor.folder / ROSTER).glob("*.pub"))
    return {own.stem: own.read_text(encoding="utf-8-sig").strip() for own in files}


def _file(auditor: Party, name: str) -> Path:
    return auditor.folder / ROSTER / f"{name}.pub"
