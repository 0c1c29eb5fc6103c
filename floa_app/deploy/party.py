"""A party's folder: its own config, and the files that the whole federation shares."""

import hashlib
import json
import re
import socket
from dataclasses import dataclass, replace
from functools import cached_property
from ipaddress import IPv6Address
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from floa_app.settings.checking import validate_as
from floa_app.settings.fields import Trait
from floa_app.settings.model import Settings, keys_of
from floa_app.settings.reading import read_toml, with_canonical_keys
from floa_app.settings.specs import AT_THE_SITES
from floa_app.settings.stored import stored_settings
from floa_app.support.errors import InputError, RunError, blame
from floa_app.support.files import read_json, write_toml

FORMAT_VERSION = 2
"""Of a federation: its `party.toml` and `schema.json`, and so its `settings.toml`."""
RELEASE = "2-"
"""Starts each agreement. It changes when parties of two releases can no longer work together."""
FIGURES = ("accuracy", "auroc", "f1", "r2", "c-index", "iou", "perplexity", "loss")
"""Those of an evaluation that leave an auditor, and that a status shows."""
PROPOSAL_FILE, RETRAINING_FILE = "proposal.json", "retraining.toml"
NAME = r"[a-z0-9][a-z0-9-]{0,39}"

Rows = Annotated[
    int, Field(ge=0, le=2**40, strict=True)
]  # as the auditor's MOST_ROWS, without PyTorch
"""How many examples a device trains on, or 0 if nobody has said."""


class Record(BaseModel):
    """A stored record, whose keys have hyphens. An unknown key is refused."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True, extra="forbid"
    )


class Config(Record):
    """`party.toml`, which belongs to the party's owner. On a node it becomes the node config."""

    format_version: Literal[1, 2] = 2
    role: Literal["server", "auditor", "device"]
    name: str = Field(pattern=f"^{NAME}$")
    address: str
    """Where nodes reach the server's proxy."""
    port: int = Field(ge=1, le=65535)
    """This party's own port, on loopback: the SuperLink's or the SuperNode's."""
    device: int = Field(0, ge=0, lt=1_000_000)
    data: str = ""
    test_data: str = ""
    """A site's own test examples. Without them it sets some of its rows aside."""
    confirmed: str = ""
    """Its columns that are right though the survey doubts them, with commas between."""
    decimal: Literal["", ".", ","] = ""
    attack: str = "none"
    attack_options: str = ""
    listen: int = Field(0, ge=0, le=65535)
    """nginx's port, if a router forwards that of `address` to another."""
    fewest_sites: int = Field(0, ge=0)
    """With fewer devices in its roster, the server starts no new run."""
    metrics_port: int = Field(0, ge=0, le=65535)
    log_format: Literal["text", "json"] = "text"
    log_megabytes: float = Field(30, ge=0.01, le=1e6)

    @field_validator("address")
    @classmethod
    def _host_and_port(cls, address: str) -> str:
        found = re.fullmatch(
            r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[([\da-fA-F:.]+)\]):(\d{1,5})", address
        )
        if not found or not 0 < int(found[2]) < 65536:
            raise ValueError("expected HOST:PORT, or for IPv6 [ADDRESS]:PORT")
        return f"[{IPv6Address(found[1])}]:{found[2]}" if found[1] else address

    @property
    def endpoint(self) -> tuple[str, int]:
        """The host and the port of `address`."""
        host, _, port = self.address.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def public_port(self) -> int:
        """The port on which nginx listens."""
        return self.listen or self.endpoint[1]

    @property
    def own_host(self) -> str:
        """A loopback address on which the server's nginx listens."""
        return "::1" if ":" in self.endpoint[0] else "127.0.0.1"


class Member(Record):
    """A device's or an auditor's entry in the roster."""

    role: Literal["auditor", "device"]
    device: int
    node_key: str
    signing_key: str = ""
    revoked: bool = False
    site: str = ""
    """Its name in the data, which need not suit a folder."""
    endorsement: str = ""
    """Of `signing_key`, by the key that this auditor had before."""
    rows: Rows = 0
    """As the operator approved it. A roster of format version 1 has none."""
    reinstated: str = ""
    """The run in which the operator last gave it a fresh start, and when."""


class Roster(Record):
    """`roster.json` at the server: who belongs to the federation. Roles come from here alone."""

    format_version: Literal[1, 2] = 2
    members: dict[str, Member] = {}

    retired: list[str] = []
    """Keys that were replaced, and may not come back."""

    def used_keys(self) -> set[str]:
        """Every key that the federation has or has had."""
        present = (key for m in self.members.values() for key in (m.node_key, m.signing_key))
        return {*present, *self.retired} - {""}

    def active(self, role: str) -> dict[str, Member]:
        """The members with that role who are not revoked, by name."""
        return {name: m for name, m in self.members.items() if m.role == role and not m.revoked}

    def device_names(self) -> dict[int, str]:
        """Each device's site, or else its party's name, by its number."""
        return {m.device: m.site or name for name, m in self.members.items() if m.role == "device"}

    def device_rows(self) -> dict[int, int]:
        """Each active device's approved count of rows, by its number.

        One without a count gets the lower median of the others' counts, so that saying
        nothing neither silences a site nor makes it a large one. Without any, all count the same.
        """
        active = self.active("device").values()
        usual = median_low([m.rows for m in active if m.rows] or [1])
        return {m.device: m.rows or usual for m in active}


def _agreement(schema: dict[str, Any], settings: Settings) -> str:
    shared = {"schema": schema, "settings": settings.as_config(keys_of(Trait.AGREED))}
    return RELEASE + hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Party:
    """The folder of the server, an auditor or a device, whose files are read on first use."""

    folder: Path

    @cached_property
    def config(self) -> Config:
        """Its `party.toml`."""
        path = self.folder / "party.toml"
        if not path.exists():
            raise InputError(f"{self.folder} is not a party's folder: it has no party.toml")
        values = with_canonical_keys(read_toml(path).items())
        with blame(str(path)):
            return validate_as(Config, values, "key")

    @cached_property
    def settings(self) -> Settings:
        """Its `settings.toml`. Paths in it are relative to the folder, so that it can move."""
        settings = self._stored.with_defaults(self.proposal.get("settings", {}))
        if (path := self.folder / RETRAINING_FILE).exists():
            settings = settings.changed(**read_toml(path))
        paths = settings.as_config(("initial-model", "detector", "include", "cleanse-dataset"))
        return settings.changed(
            **{k: str(self.folder / str(own)) for k, own in paths.items() if own}
        )

    def as_the_operator_gave_it(self) -> Settings:
        """Its settings before any proposal, in which only the operator's count as given."""
        stored = self._stored.changed(dataset=AT_THE_SITES)
        usual = self._schema_file.get("defaults", ())
        return replace(stored, given=stored.given.difference(usual))

    @property
    def is_surveyed(self) -> bool:
        """Whether the preprocessing comes from a survey, and not from a sample."""
        return "preprocessing" not in self._schema_file

    @cached_property
    def proposal(self) -> dict[str, Any]:
        """What the server has proposed after the survey, or nothing."""
        path = self.folder / PROPOSAL_FILE
        return read_json(path, 1) if self.is_surveyed and path.exists() else {}

    @property
    def schema(self) -> dict[str, Any]:
        """The classes and the preprocessing that all parties share."""
        if not self.is_surveyed:
            return self._schema_file
        if not self.proposal:
            raise InputError("the server has not surveyed the sites yet")
        return dict(self.proposal["description"])

    @cached_property
    def _schema_file(self) -> dict[str, Any]:
        return read_json(self.folder / "schema.json", FORMAT_VERSION)

    @cached_property
    def _stored(self) -> Settings:
        return stored_settings(self.folder / "settings.toml", self.format_version)

    @property
    def format_version(self) -> int:
        """The federation's. `schema.json` has it, as that file always travels with the settings."""
        return int(self._schema_file["format-version"])

    @property
    def agreement(self) -> str:
        """A hash that is equal for parties whose release, data schema and training match."""
        return _agreement(self.proposal.get("description", self._schema_file), self.settings)

    @property
    def first_agreement(self) -> str:
        """The same, whether or not they have had a proposal."""
        return _agreement(self._schema_file, self._stored)

    def roster(self) -> Roster:
        """The server's `roster.json`, read anew."""
        with blame(f"cannot read {self.folder / 'roster.json'}"):
            return Roster.model_validate_json((self.folder / "roster.json").read_bytes())

    def approved_apps(self) -> set[str]:
        """The hashes in `approved-apps.txt`, read anew."""
        lines = (self.folder / "approved-apps.txt").read_text(encoding="utf-8-sig").splitlines()
        return {line.partition("#")[0].strip().lower() for line in lines} - {""}

    def require_enough_sites(self) -> None:
        """Raise `InputError` if this server is private by default, and could not lose a site."""
        count, fewest = len(self.roster().active("device")), self.config.fewest_sites
        if count < fewest and self.settings.defence.private and not (self.folder / "run").exists():
            raise InputError(
                f"a private federation needs {fewest} sites, so that it can lose one, and the "
                f"roster has {count}; approve more, or set private=false in every settings.toml"
            )

    def require_can_listen(self) -> None:
        """Raise an error that names the cause if nginx could not have its port."""
        host, port = self.config.own_host, self.config.public_port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            socket.create_server((host, port), family=family).close()
        except PermissionError:
            raise InputError(
                f"this user may not listen on port {port}; start the server by its systemd unit, "
                "or forward that port to a higher one and set listen in party.toml"
            ) from None
        except OSError as error:
            raise RunError(f"nginx cannot listen on port {port}: {error.strerror}") from None

    def write_config(self, config: Config) -> None:
        """Write `party.toml`."""
        write_toml(self.folder / "party.toml", config.model_dump(by_alias=True))
