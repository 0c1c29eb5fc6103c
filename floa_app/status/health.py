"""The status of a run or a party, with what is wrong with it."""

import time
from collections.abc import Iterator
from pathlib import Path

from floa_app.deploy import certificates
from floa_app.deploy.live import Live
from floa_app.deploy.notices import standing
from floa_app.deploy.party import Party
from floa_app.deploy.starting import START_LOCK
from floa_app.runs.versions import Versions
from floa_app.status.run import Facts, RunWatcher, is_held
from floa_app.support.errors import InputError
from floa_app.support.files import read_json

FORMAT_VERSION = 1

_LONGEST_SILENCE = 60.0
_SLACK = 300.0  # beyond a round's deadline, for the server's own work


class Watcher:
    """Reads the status of the run or the party in `folder`, as often as it is asked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder = folder.absolute()
        self._is_party = (folder / "party.toml").exists()
        if not self._is_party and not (folder / "run.json").exists():
            raise InputError(f"{folder} is not the folder of a run or of a party")
        self._run = RunWatcher(folder / "run" if self._is_party else folder)

    def look(self) -> Facts:
        """The status now, as `floa status --json` prints it."""
        if not self._is_party:
            # A server's run knows its devices by the roster beside it.
            server = Party(self._folder.parent)
            has_roster = (server.folder / "roster.json").exists()
            names = server.roster().device_names() if has_roster else {}
            facts = {"kind": "run", "name": self._folder.name, **self._run.look(names)}
        else:
            party = Party(self._folder)
            facts = {"kind": party.config.role, "name": party.config.name}
            facts |= self._server(party) if party.config.role == "server" else _node(party)
            facts["model-version"] = Versions(self._folder).current
            facts["certificate-ends"] = certificates.end_of(party).timestamp()
        problems = list(_problems(facts))
        health = {"healthy": not problems, "problems": problems}
        return {"format-version": FORMAT_VERSION, **health, **facts}

    def _server(self, party: Party) -> Facts:
        roster, live = party.roster(), Live(party.folder).facts
        has_run = (party.folder / "run/run.json").exists()
        facts = self._run.look(roster.device_names()) if has_run else {"state": "stopped"}
        if running := is_held(party.folder / START_LOCK):
            facts |= {"state": "running", "error": ""}
        connected = live.get("connected", []) if running else []
        members = [*roster.active("auditor"), *roster.active("device")]
        silence = time.time() - live.get("time", time.time())
        return facts | {
            "phase": live.get("phase", "") if running else "",
            "is-stuck": running and silence > 1.25 * party.settings.run.round_timeout + _SLACK,
            "held-back": _held_back(party.folder),
            "connected": connected,
            "absent": sorted(set(members) - set(connected)),
            "awaited": live.get("awaited", []) if running else [],
        }


def _held_back(server: Path) -> list[Facts]:
    faults = read_json(path, 1)["faults"] if (path := server / "survey.json").exists() else []
    return [own for own in faults if not own["is_excused"]]


def _node(party: Party) -> Facts:
    live, running = Live(party.folder).facts, is_held(party.folder / START_LOCK)
    working, contact = running and live.get("working", False), live.get("contact")
    # After long work the last contact is old, and the next is a moment away.
    silence = time.time() - (contact or 0) - (live.get("seconds") or 0)
    return {
        "state": "running" if running else "stopped",
        "is-connected": running and bool(contact) and (working or silence < _LONGEST_SILENCE),
        "working": working,
        **{key: live.get(key) for key in ("contact", "round", "task", "seconds")},
        "error": live.get("error", ""),
        "ended": live.get("ended", "") if running else "",
        "standing": {
            k: v
            for k, v in standing(party.folder).items()
            if k in ("state", "why", "round", "time")
        },
    }


def _problems(facts: Facts) -> Iterator[str]:
    if facts["state"] == "stopped":
        yield "it is not running"
    if facts.get("error"):
        what = "the run" if facts["state"] == "failed" else "its last task"
        yield f"{what} failed: {facts['error']}"
    if (own := facts.get("standing")) and own["state"] in ("held back", "a suspect"):
        yield f"this site is {own['state']}"
    if facts["state"] == "running":
        if facts.get("skipped"):
            yield f"the last round was skipped: {facts['skipped']}"
        if facts.get("phase") == "waiting":
            yield "it waits for a quorum of devices and most of the auditors"
        if facts.get("is-stuck"):
            yield "it has not moved for longer than a round may take"
        if facts.get("is-connected") is False:
            cause = f": {facts['ended']}" if facts["ended"] else ""
            yield f"it has no contact with the server{cause}"
    ends = facts.get("certificate-ends")
    if ends and ends - time.time() < certificates.NOTICE.total_seconds():
        day = time.strftime("%Y-%m-%d", time.gmtime(ends))
        yield f"the certificate is valid only until {day}; see `floa deploy renew --help`"
