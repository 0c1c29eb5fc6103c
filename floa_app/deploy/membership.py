"""Change who belongs to the federation, and write a node's folder."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from floa_app.deploy import auditors_roster, keys, templates
from floa_app.deploy.party import Config, Member, Party, Roster
from floa_app.settings.checking import validate_as
from floa_app.support.errors import InputError, unknown
from floa_app.support.files import make_folder, write_json
from strategies.private.keys import (
    PUBLIC_KEY,
    SECRET_KEY,
    SIGNING_KEY,
    make_auditor_key,
    make_device_key,
)

_FIRST_NODE_PORT = 39101
_SHARED_FILES = (
    "settings.toml",
    "schema.json",
    "ca.crt",
    "approved-apps.txt",
    "initial.safetensors",
    "code",
)


@contextmanager
def editing(server: Party) -> Iterator[Roster]:
    """The server's roster, locked against other commands, and saved if the block succeeds."""
    server.roster()  # a clear error for a folder that is not the server's
    with FileLock(server.folder / ".roster.lock"):
        roster = server.roster()
        yield roster
        roster.format_version = 2
        write_json(server.folder / "roster.json", roster.model_dump(by_alias=True))


def add(
    server: Party,
    roster: Roster,
    name: str,
    role: str,
    beside: Path,
    data: str = "",
    site: str = "",
    rows: int = 0,
) -> Party:
    """Enrol a party and write its folder. Its keys are made here, so the operator sees them."""
    if name in roster.members or (beside / name).exists():
        raise InputError(f"there is already a party called {name}")
    values = {"role": role, "device": 0, "node-key": "", "site": site, "rows": rows}
    member = validate_as(Member, values, "key")
    config = enrol(server, roster, name, member)
    party = write_node(server, beside / name, config.model_copy(update={"data": data}))
    member.node_key = keys.new_node_key(party.folder / "node.key")
    member.signing_key = keys.new_signing_key(party.folder / SIGNING_KEY)
    if not server.settings.defence.private:
        return party
    pinned = server.folder / PUBLIC_KEY
    if role == "auditor":
        shutil.copyfile(make_auditor_key(party.folder), pinned)
        return party
    if pinned.exists():
        shutil.copyfile(pinned, party.folder / PUBLIC_KEY)
    make_device_key(party.folder)
    if auditor := auditor_in(beside, roster):
        auditors_roster.approve(auditor, name, member.signing_key)
    return party


def auditor_in(folder: Path, roster: Roster) -> Party | None:
    """The federation's auditor, if the operator still has its folder among these."""
    found = (Party(folder / name) for name in roster.active("auditor"))
    return next((own for own in found if (own.folder / SECRET_KEY).exists()), None)


def enrol(server: Party, roster: Roster, name: str, member: Member, replaces: str = "") -> Config:
    """Add a member to the roster, and return the config for its node.

    One that `replaces` another takes its number, and so its place in the run. Under the same
    name it also keeps its count of rows, unless it comes with one.
    """
    if name == "server" or (name in roster.members and name != replaces):
        raise InputError(
            f"there is already a party called {name}; if these are its new keys, "
            f"add --replace {name}"
        )
    if used := {member.node_key, member.signing_key} & roster.used_keys():
        raise InputError(f"this federation has already had the key {used.pop()[:60]}…")
    member.device = sum(own.role == member.role for own in roster.members.values())
    most = server.settings.defence.num_auditors
    if replaces:
        if replaces not in roster.members or roster.members[replaces].role != member.role:
            raise unknown(member.role, replaces, roster.active(member.role))
        before = roster.members.pop(replaces)
        member.device = before.device
        if name == replaces:
            member.site, member.rows = before.site, member.rows or before.rows
        roster.retired += filter(None, (before.node_key, before.signing_key))
    elif member.role == "auditor" and member.device >= most:
        raise InputError(f"num-auditors is {most}; name the one that goes with --replace")
    port = _FIRST_NODE_PORT + (len(roster.members) + len(roster.retired)) % 20_000
    values = {"role": member.role, "name": name, "address": server.config.address, "port": port}
    values |= {"device": member.device, "format-version": server.format_version}
    config = validate_as(Config, values, "key")
    roster.members[name] = member
    return config


def revoke(server: Party, name: str) -> None:
    """Mark a device as revoked. A running server then unregisters its key."""
    with editing(server) as roster:
        _device(roster, name).revoked = True


def reinstate(server: Party, name: str) -> None:
    """Have the audit of the present run forget a device's past, from its next round on."""
    if not (run := server.folder / "run/run.json").exists():
        raise InputError("there is no run yet, and each new run judges every site afresh")
    with editing(server) as roster:
        if (member := _device(roster, name)).revoked:
            raise InputError(
                f"{name} is revoked, so its keys no longer count; it comes back by `floa deploy "
                f"request` and `approve --replace {name}`"
            )
        identity = json.loads(run.read_text(encoding="utf-8"))["experiment-id"]
        member.reinstated = f"{identity} {datetime.now(UTC).isoformat()}"


def set_rows(server: Party, name: str, rows: int) -> None:
    """Approve another count of rows for a device. A running server uses it from its next audit."""
    with editing(server) as roster:
        roster.members[name] = with_rows(_device(roster, name), rows)


def with_rows(member: Member, rows: int) -> Member:
    """The member with that count, which is checked."""
    require_device_for(rows, member.role)
    return validate_as(Member, member.model_dump(by_alias=True) | {"rows": rows}, "key")


def require_device_for(rows: int, role: str) -> None:
    """Raise `InputError` if a count of rows is given for a party that is no device."""
    if rows and role != "device":
        raise InputError("an auditor sends no update, so it takes no --rows")


def describe_rows(server: Party, name: str) -> str:
    """A sentence on what a device's count comes to, for the operator. Empty with equal weights."""
    roster, by_rows = server.roster(), server.settings.defence.weighting == "rows"
    if (member := roster.members[name]).role != "device" or not (by_rows or member.rows):
        return ""
    if member.revoked or not by_rows:
        unless = "it is revoked" if member.revoked else "this federation has weighting = equal"
        return f"Its {member.rows:,} rows are noted, but have no effect, since {unless}."
    rows, active = roster.device_rows(), roster.active("device").values()
    change = f"`floa deploy rows {server.folder} {name} COUNT`"
    if not member.rows:
        has_others = any(own.rows for own in active)
        usual = f"the others' median, {rows[member.device]:,}" if has_others else "any other"
        return f"It has no count of rows, and weighs as {usual}. To give it one: {change}"
    others = sum(rows.values()) - member.rows
    return (
        f"It weighs as {member.rows:,} rows; the other devices have {others:,} so far. "
        f"To change that: {change}"
    )


def _device(roster: Roster, name: str) -> Member:
    if name not in roster.members or roster.members[name].role != "device":
        raise unknown("device", name, roster.active("device"))
    return roster.members[name]


def write_node(source: Party, folder: Path, config: Config) -> Party:
    """Write a node's folder, without its keys, from the shared files that `source` has."""
    make_folder(folder, private=True)
    for shared in (source.folder / file for file in _SHARED_FILES):
        if shared.is_dir():
            shutil.copytree(shared, folder / shared.name, dirs_exist_ok=True)
        elif shared.exists():
            shutil.copyfile(shared, folder / shared.name)
    return write_party(folder, config)


def write_party(folder: Path, config: Config) -> Party:
    """Write what every party's folder has: its config, a start script and a systemd unit."""
    make_folder(folder, private=True)
    (folder / "start.sh").write_text(templates.START_SCRIPT, encoding="utf-8")
    (folder / "start.sh").chmod(0o700)
    unit = folder / f"floa-{config.name}.service"
    unit.write_text(templates.systemd_unit(config), encoding="utf-8")
    party = Party(folder.absolute())
    party.write_config(config)
    return party
