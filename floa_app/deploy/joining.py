"""Keys made by their owners: a site's request, the operator's approval, and taking that up."""

import hashlib
import shutil
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from pydantic import Field

from floa_app.deploy import keys, membership
from floa_app.deploy.party import NAME, Config, Member, Party, Record, Rows
from floa_app.settings.checking import validate_as
from floa_app.support.errors import InputError, blame
from floa_app.support.files import make_folder, read_json, write_json
from strategies.audit.succession import endorse, is_endorsed
from strategies.private.keys import SIGNING_HALF, SIGNING_KEY, make_auditor_key, read_signing_key

FORMAT_VERSION = 2

_NEW_KEYS = "new-keys"
_REQUEST = "request.json"
_LARGEST_REQUEST = 10_000


class Request(Record):
    """A site's request to join: its name, its role and its public keys. It holds no secret."""

    format_version: Literal[1, 2] = 2
    name: str = Field(pattern=f"^{NAME}$")
    role: Literal["auditor", "device"]
    node_key: str
    signing_key: str = ""
    endorsement: str = ""
    """An auditor's signature over its new key, by the one that it had before."""
    rows: Rows = 0
    """A claim, which counts once the operator approves it. Format version 1 has none."""

    @property
    def fingerprint(self) -> str:
        """A hash that is short enough to read out, so that the operator knows whose this is."""
        claim = [str(self.rows)] if self.rows else []
        text = "\n".join([self.name, self.role, self.node_key, self.signing_key, *claim])
        return hashlib.sha256(text.encode()).digest()[:12].hex("-", 2)


def request(folder: Path, name: str, role: str, rows: int = 0) -> tuple[Path, Request]:
    """Make keys in a new folder, or further ones in a party's. They wait for `accept`."""
    if is_party := (folder / "party.toml").exists():
        name, role = Party(folder).config.name, Party(folder).config.role
    if (folder / _REQUEST).exists():  # its keys may already be approved
        made = read_request(folder / _REQUEST)
        if rows and rows != made.rows:
            made = _claiming(made.model_dump(by_alias=True, exclude={"format_version"}), rows)
            write_json(folder / _REQUEST, made.model_dump(by_alias=True))
        return folder / _REQUEST, made
    made = _claiming({"name": name, "role": role, "node-key": ""}, rows)
    if not is_party and folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and is no party's folder")
    make_folder(folder, private=True)
    shutil.rmtree(new := folder / _NEW_KEYS, ignore_errors=True)
    new.mkdir(mode=0o700)
    made.node_key = keys.new_node_key(new / "node.key")
    made.signing_key = keys.new_signing_key(new / SIGNING_KEY)
    if role == "auditor":
        make_auditor_key(folder)  # it outlasts a renewal, since every device has pinned it
        if (folder / SIGNING_KEY).exists():
            made.endorsement = endorse(read_signing_key(folder), made.signing_key)
    write_json(folder / _REQUEST, made.model_dump(by_alias=True))
    return folder / _REQUEST, made


def _claiming(values: dict[str, object], rows: int) -> Request:
    membership.require_device_for(rows, str(values["role"]))
    return validate_as(Request, values | {"rows": rows}, "key")


def read_request(path: Path) -> Request:
    """Read and validate a request, which may come from a stranger."""
    with blame(f"{path} is no request"):
        if path.stat().st_size > _LARGEST_REQUEST:
            raise InputError(f"it has over {_LARGEST_REQUEST:,} bytes")
        found = validate_as(Request, read_json(path, FORMAT_VERSION), "key")
        membership.require_device_for(found.rows, found.role)
        found.node_key = _public(found.node_key, ec.EllipticCurvePublicKey)
        signs = found.role == "auditor" or found.signing_key  # a device of version 1 has no key
        found.signing_key = _public(found.signing_key, ed25519.Ed25519PublicKey) if signs else ""
    return found


def _public(text: str, kind: type) -> str:
    """A public key of that `kind`, in the one spelling by which keys are compared."""
    if not isinstance(key := load_ssh_public_key(text.strip().encode()), kind):
        raise InputError("a key is of the wrong kind")
    return keys.spelt(key)


def approve(
    server: Party, asked: Request, output: Path, role: str, replaces: str, rows: int = 0
) -> None:
    """Enrol the site that `asked`, and write the folder to send back to it.

    The operator states `role` and `rows`, since a site must not make itself an auditor, or a
    large site, by asking.
    """
    if asked.role != role:
        option = "add --auditor" if asked.role == "auditor" else "leave --auditor out"
        raise InputError(f"{asked.name} asks to join as {asked.role}; if that is right, {option}")
    if asked.rows and not rows and server.settings.defence.weighting == "rows":
        raise InputError(
            f"{asked.name} claims {asked.rows:,} rows, which its weight would follow; "
            f"if you believe that, add --rows {asked.rows}, or else give a count that you do"
        )
    if output.exists():
        raise InputError(f"{output} already exists")
    member = Member(
        role=asked.role, device=0, node_key=asked.node_key, signing_key=asked.signing_key
    )
    member = membership.with_rows(member, rows)
    with membership.editing(server) as roster:
        if replaces in roster.members and (before := roster.members[replaces].signing_key):
            endorsed = is_endorsed(before, asked.signing_key, asked.endorsement)
            member.endorsement = asked.endorsement if endorsed else ""
        config = membership.enrol(server, roster, asked.name, member, replaces)
        membership.write_node(server, output, config)
        write_json(output / _REQUEST, asked.model_dump(by_alias=True))


def accept(folder: Path, approved: Path) -> None:
    """Put the approved keys to use. A party that only renews them keeps all its other files."""
    if not (folder / _REQUEST).exists():
        raise InputError(f"{folder} has no request that waits; `floa deploy request` makes one")
    own, theirs = (read_request(place / _REQUEST) for place in (folder, approved))
    own.rows = theirs.rows  # the site may have stated another count since
    if own.fingerprint != theirs.fingerprint:
        raise InputError(f"{approved} approves another request, of {theirs.name}")
    if not (folder / "party.toml").exists():
        # Only what a node needs, and its config afresh: the folder came from someone else.
        source = Party(approved)
        kept = source.config.model_dump(include={"format_version", "address", "port", "device"})
        membership.write_node(source, folder, Config(name=own.name, role=own.role, **kept))
    for key in (folder / _NEW_KEYS).glob("*.key"):
        key.replace(folder / key.name)
    shutil.rmtree(folder / _NEW_KEYS, ignore_errors=True)
    (folder / SIGNING_HALF).unlink(missing_ok=True)  # that of the key before
    (folder / _REQUEST).unlink()
