"""`floa deploy check`: what is wrong with a party's folder, or between several."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from floa_app.assembly.privacy import build_protocol
from floa_app.data.survey.comparing import Survey
from floa_app.deploy import auditors_roster, certificates, keys, templates
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.membership import auditor_in
from floa_app.deploy.party import Party
from floa_app.deploy.reaching import require_server
from floa_app.deploy.site_survey import exact_answer
from floa_app.deploy.starting import find_nginx
from floa_app.parties.secrecy import Real
from floa_app.runs.exposure import ADVICE
from floa_app.support.errors import InputError, RunError, describe
from strategies.flower_internals.bundles import hash_of
from strategies.private.keys import read_signing_key
from strategies.private.ledger import spent
from strategies.private.opening import UNKNOWN
from strategies.private.questions import ROUNDS_SPENT, audits_left

_Check = Callable[[Party], None]


def parties_in(folder: Path) -> list[Party]:
    """The party whose folder this is, or else the parties in it."""
    folder = folder.absolute()
    is_party = (folder / "party.toml").exists()
    found = [folder] if is_party else sorted(p.parent for p in folder.glob("*/party.toml"))
    if not found:
        raise InputError(f"{folder} holds no party's folder; `floa deploy init` writes them")
    return [Party(path) for path in found]


def problems(parties: Sequence[Party], online: bool = False) -> Iterator[str]:
    """Each problem, after its party's name. If `online`, nodes also connect to the server."""
    server = next((party for party in parties if (party.folder / "roster.json").exists()), None)
    for party in parties:
        checks: list[_Check] = [_secrets_are_private, _certificate_is_current, _data_and_model_fit]
        if party is server:
            checks.append(_server_can_start)
            if templates.is_loopback(party.config.endpoint[0]):
                checks.append(lambda _: _ports_differ(parties))
        else:
            checks += [_node_has_its_keys, *([require_server] if online else [])]
            if server is not None:
                checks.append(lambda own: _agrees_with(own, server))
        found = []
        for check in checks:
            try:
                check(party)
            except Exception as error:
                found.append(f"{party.folder.name}: {describe(error)}")
        yield from dict.fromkeys(found)
    yield from (f"{name}: {why}" for name, why in survey_of(parties).held_back.items())


def survey_of(parties: Sequence[Party]) -> Survey:
    """What the server would learn from these sites, but for any noise and any that fail."""
    answers = {}
    for party in parties if len(parties) > 1 else ():
        with suppress(InputError):
            if party.config.role == "device" and party.settings.data.survey:
                answers[party.config.name] = exact_answer(party)
    return Survey(answers)


def _secrets_are_private(party: Party) -> None:
    for key in party.folder.glob("*.key"):
        if key.stat().st_mode & 0o077:
            raise InputError(f"others can read {key.name}; run chmod 600 on it")


def _certificate_is_current(party: Party) -> None:
    if (ends := certificates.end_of(party)) - datetime.now(UTC) < certificates.NOTICE:
        raise InputError(
            f"its certificate is valid only until {ends:%Y-%m-%d}; see `floa deploy renew --help`"
        )


def _data_and_model_fit(party: Party) -> None:
    if party.is_surveyed and not party.proposal:
        if party.config.role != "server":
            exact_answer(party)
        return
    experiment = replace(assemble_party(party, party.config), secrecy=Real(party.folder))
    if party.config.role == "device" and (guard := experiment.guard_of(party.config.device)):
        runs = spent(guard.account)  # the check cannot know whether the last run is to go on
        if objection := replace(guard, run=next(reversed(runs), "")).objection():
            raise InputError(f"it will take no part, since {objection}; {ADVICE}")


def _node_has_its_keys(party: Party) -> None:
    keys.read_key(party.folder / "node.key")
    if party.config.role == "auditor":
        read_signing_key(party.folder)
    protocol = build_protocol(party.settings, own := Real(party.folder))
    protocol.check_key(is_auditor=party.config.role == "auditor")
    if party.config.role == "auditor" and (spec := party.settings.defence).private:
        if (count := len(own.roster(()))) < spec.fewest_contributors:
            raise InputError(
                f"it has approved {count} devices, and a step needs {spec.fewest_contributors}; "
                "see `floa deploy approve --help`"
            )
        if not audits_left(own.ledger, spec.most_audited_rounds):
            raise InputError(ROUNDS_SPENT)
    if not party.approved_apps():
        raise InputError("approved-apps.txt is empty, so this node will run nothing")


def _server_can_start(server: Party) -> None:
    find_nginx()
    with suppress(RunError):  # the port is in use while the server runs
        server.require_can_listen()
    certificate = certificates.read_certificates(server.folder / "server.crt")[0]
    key = load_pem_private_key((server.folder / "server.key").read_bytes(), None)
    if certificate.public_key() != key.public_key():
        raise InputError("server.key does not belong to server.crt")
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    if (host := server.config.endpoint[0]) not in [str(name.value) for name in names]:
        raise InputError(f"server.crt is not for {host}, so nodes will refuse it")
    quorum, count = server.settings.defence.quorum, len(server.roster().active("device"))
    if count < quorum:
        raise InputError(f"quorum is {quorum}, but the roster has {count} devices")
    server.require_enough_sites()


def _ports_differ(parties: Sequence[Party]) -> None:
    port, count = Counter(party.config.port for party in parties).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} parties on this machine have port = {port}")


def _agrees_with(party: Party, server: Party) -> None:
    config, public = party.config, keys.public_text(keys.read_key(party.folder / "node.key"))
    member = next((m for m in server.roster().members.values() if m.node_key == public), None)
    if member is None:
        raise InputError("its key is not in the server's roster")
    if member.revoked:
        raise InputError("its key is revoked")
    if member.role != config.role:
        raise InputError(f"its role is {config.role}, but the server's roster says {member.role}")
    pinned = member.signing_key
    if pinned and pinned != keys.public_text(read_signing_key(party.folder)):
        raise InputError("signing.key is not the one that the server has pinned")
    if party.first_agreement != server.first_agreement:
        raise InputError("its settings.toml or schema.json differs from the server's")
    auditor = auditor_in(server.folder.parent, server.roster())
    is_sealing = auditor and config.role == "device" and party.settings.defence.private
    if auditor and is_sealing and pinned not in auditors_roster.approved(auditor).values():
        raise InputError(UNKNOWN)
    trusts_it = certificates.issuers_of(server, party.folder / "ca.crt")
    if config.address != server.config.address or not trusts_it:
        raise InputError("its address or ca.crt differs from the server's")
    if (app := hash_of(server.folder / "floa-run")) not in party.approved_apps():
        raise InputError(f"approved-apps.txt lacks the server's app, {app}")
