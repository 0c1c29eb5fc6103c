"""Who audited a deployment's run in which rounds, as `run.json` has it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key

from floa_app.support.errors import InputError, RunError, blame
from strategies.audit.succession import is_endorsed


@dataclass(frozen=True)
class Panel:
    first_round: int
    keys: Mapping[str, str]
    """The auditors' public keys, by name."""
    endorsements: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Panels:
    all: Sequence[Panel]

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Panels":
        with blame("run.json is damaged"):
            first = {"round": 1, "keys": record.get("auditor-keys", {})}
            return cls(
                [
                    Panel(
                        int(own["round"]),
                        {name: plain_key(key) for name, key in own["keys"].items()},
                        {name: str(text) for name, text in own.get("endorsements", {}).items()},
                    )
                    for own in (first, *record.get("auditor-changes", []))
                ]
            )

    def as_record(self) -> dict[str, Any]:
        changes = [
            {"round": own.first_round, "keys": own.keys, "endorsements": own.endorsements}
            for own in self.all[1:]
        ]
        return {"auditor-keys": self.all[0].keys, "auditor-changes": changes}

    def followed_by(self, panel: Panel) -> "Panels":
        """Those of rounds that are played again go."""
        kept = [own for own in self.all if own.first_round < panel.first_round and own.keys]
        if not kept:
            return Panels([Panel(1, panel.keys)])
        if len(kept[-1].keys) != len(panel.keys):
            raise InputError("the run began with another number of auditors; start a new run")
        return Panels(kept if kept[-1].keys == panel.keys else [*kept, panel])

    def at(self, round_: int) -> Mapping[str, str]:
        return [self.all[0], *(own for own in self.all if own.first_round <= round_)][-1].keys

    @property
    def names(self) -> dict[str, str]:
        """By key, of every auditor that the run has had."""
        return {key: name for own in self.all for name, key in own.keys.items()}

    def check(self) -> None:
        """So that no change gives one auditor two votes, or a smaller panel to outvote."""
        if any(len(set(own.keys.values())) < len(own.keys) for own in self.all):
            raise RunError("run.json names one key for several auditors")
        seen = set(self.all[0].keys.values())
        for before, after in pairwise(self.all):
            new = {key for name, key in after.keys.items() if before.keys.get(name) != key}
            is_later = after.first_round > before.first_round
            if len(after.keys) != len(before.keys) or new & seen or not is_later:
                raise RunError(
                    f"run.json has a false change of auditors in round {after.first_round}"
                )
            seen |= new

    def vouched_for(self, given: set[str]) -> set[str]:
        """The `given` keys, and those that took their places with their word."""
        known = set(given)
        for before, after in pairwise(self.all):
            for name, key in after.keys.items():
                old = before.keys.get(name, "")
                if old in known and is_endorsed(old, key, after.endorsements.get(name, "")):
                    known.add(key)
        return known

    def changes(self) -> Iterator[str]:
        for before, after in pairwise(self.all):
            gone = ", ".join(map(repr, sorted(before.keys.keys() - after.keys.keys())))
            for name, key in after.keys.items():
                if before.keys.get(name) != key:
                    what = "has a new key" if name in before.keys else f"audits in place of {gone}"
                    yield f"From round {after.first_round}, {name!r} {what}."


def plain_key(text: str) -> str:
    """An OpenSSH public key, without the comment and the spaces that it may be pasted with."""
    with blame(f"{text.strip()[:90]!r} is not an OpenSSH public key"):
        key = load_ssh_public_key(text.strip().encode())
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
