"""Keys made by their owners, renewed keys and certificates, and an auditor that is replaced."""

import json
import os
import shutil
import ssl
from pathlib import Path

import numpy as np
import pytest
from conftest import free_port
from federation import configure, edit, play
from helpers import command
from records import patients, saved

from floa_app.deploy import keys
from floa_app.deploy.party import Party
from floa_app.deploy.starting import started
from floa_app.settings.reading import read_toml


def deploy(*arguments):
    return command("deploy", *arguments)


def join(folder, *options):
    """The three steps, with the operator's `options`."""
    asked = deploy("request", folder, *(own for own in options if own == "--auditor"))
    fingerprint = asked.output.split()[-1].upper().replace("-", " ")
    shutil.rmtree("post", ignore_errors=True)
    request = folder / "request.json"
    done = deploy(
        "approve", "f/server", request, "--output=post", "--fingerprint", fingerprint, *options
    )
    assert done.exit_code == 0, done.output
    sent = [request, *filter(Path.is_file, Path("post").rglob("*"))]
    assert not [path for path in sent if b"PRIVATE KEY" in path.read_bytes()]
    assert deploy("accept", folder, "post").exit_code == 0


def signing_key(folder):
    return f"--key={keys.public_text(keys.read_key(folder / 'signing.key'))}"


def one_more_round(make_link, folder):
    rounds = Party(folder / "server").settings.run.num_server_rounds
    edit(folder / "server/settings.toml", f"rounds = {rounds}", f"rounds = {rounds + 1}")
    return play(make_link, folder)


@pytest.mark.parametrize("option", ["--server-only", "--address=fl.example.org:8443"])
def test_sites_join_with_keys_that_the_operator_never_sees(init, make_link, option):
    init("fraction-train=1").rename("data")
    done = deploy("init", "f", "hidden-size=8", "num-server-rounds=1", option)
    assert (done.exit_code, "floa deploy request" in done.output) == (0, True)
    assert [path.name for path in Path("f").rglob("*.key")] == ["server.key"]
    for name, source in (("north", "device-0"), ("south", "device-1"), ("judge", "auditor-0")):
        join(Path("f", name), *["--auditor"] * (name == "judge"))
        configure(f"f/{name}", data=str(Path("data", source, "data.npz").absolute()))
    assert [path.name for path in Path("f/server").rglob("*.key")] == ["server.key"]
    assert "No problem found in 4" in deploy("check", "f").output
    run = play(make_link, "f")
    assert "south" in (run.folder / "devices.csv").read_text()
    assert command("verify", run.folder, signing_key(Path("f/judge"))).exit_code == 0


def counts(folder="f/server"):
    return {name: own.rows for name, own in Party(Path(folder)).roster().active("device").items()}


def test_a_count_of_rows_is_a_claim_that_the_operator_approves_or_changes(init):
    init("num-devices=1", "fraction-train=1", "weighting=rows")
    assert deploy("rows", "f/server", "device-0", 300).exit_code == 0
    without = deploy("request", "big").output.split()[-1]
    told = deploy("request", "big", "--rows=9400").output.split()[-1]
    approve = "approve", "f/server", "big/request.json", "--fingerprint"
    assert "another fingerprint" in deploy(*approve, without).output
    unseen = deploy(*approve, told)
    assert (unseen.exit_code, "add --rows 9400" in unseen.output) == (2, True)
    said = deploy(*approve, told, "--rows=9400").output
    assert "weighs as 9,400 rows; the other devices have 300" in said
    deploy("request", "big", "--rows=9999")  # too late to count, and no reason to refuse the keys
    assert deploy("accept", "big", "big-approved").exit_code == 0
    deploy("request", "liar", "--rows=1000000")
    assert "as 550 rows" in deploy("approve", "f/server", "liar/request.json", "--rows=550").output
    assert "the others' median, 550" in deploy("add", "f/server", "silent").output
    join(Path("big"), "--replace=big")
    assert counts() == {"device-0": 300, "big": 9400, "liar": 550, "silent": 0}
    assert Party(Path("f/server")).roster().device_rows() == {0: 300, 1: 9400, 2: 550, 3: 550}
    assert "unknown device" in deploy("rows", "f/server", "auditor-0", 5).output
    deploy("revoke", "f/server", "liar")
    assert "it is revoked" in deploy("rows", "f/server", "liar", 5).output
    assert Party(Path("f/server")).roster().device_rows() == {0: 300, 1: 9400, 3: 300}


def test_a_claim_that_nobody_approved_is_not_kept(init):
    init("num-devices=1", "fraction-train=1", "weighting=equal")
    deploy("request", "site", "--rows=9400")
    assert deploy("approve", "f/server", "site/request.json").exit_code == 0
    assert counts()["site"] == 0


def test_a_request_and_a_roster_of_format_version_1_have_no_counts(init):
    roster = init("num-devices=1", "fraction-train=1") / "server/roster.json"
    told = deploy("request", "site").output.split()[-1]
    for path in (roster, Path("site/request.json")):
        stored = json.loads(path.read_text()) | {"format-version": 1}
        for record in stored.get("members", {"": stored}).values():
            del record["rows"]
        path.write_text(json.dumps(stored))
    assert deploy("approve", "f/server", "site/request.json", "--fingerprint", told).exit_code == 0
    assert counts() == {"device-0": 0, "site": 0}
    assert json.loads(roster.read_text())["format-version"] == 2


@pytest.mark.parametrize("observe", [False, True])
def test_the_auditors_sign_the_approved_counts_and_weigh_by_them(init, make_link, observe):
    settings = "num-devices=3 fraction-train=1 num-server-rounds=1 num-auditors=2 weighting=rows"
    folder = init(*settings.split(), "strategy=zeno", "assumed-attackers=0", f"observe={observe}")
    assert counts() == {
        name: len(np.load(folder / name / "data.npz")["targets"]) for name in counts()
    }
    for name, count in zip(list(counts()), (9400, 300, 100), strict=True):
        deploy("rows", "f/server", name, count)
    run = play(make_link, folder)
    lines = run.lines("audit")
    assert [line["weight"] for line in lines] == pytest.approx([0.5, 0.375, 0.125])
    assert [own["rows"] for own in lines[0]["verdicts"].values()] == [[9400, 300, 100]] * 2
    assert command("verify", run.folder).exit_code == 0


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("--address=localhost:8443", 3),
        ("--address=[::1]:8443", 3),
        ("--address=192.0.2.1:8443 --split-data", 0),
        ("--address=0.0.0.0:8443", 0),
        ("--address=192.0.2.1:8443 --all-keys", 3),
    ],
)
def test_init_makes_the_nodes_keys_on_loopback_or_when_asked(floa, options, nodes):
    assert deploy("init", "f", "num-devices=2", *options.split()).exit_code == 0
    assert len(list(Path("f").rglob("node.key"))) == nodes
    assert "not both" in deploy("init", "g", "--all-keys", "--server-only").output


def test_all_that_the_commands_write_is_for_its_owner_alone(init):
    usual = os.umask(0o022)
    try:
        folder = init()
        (folder / "site").mkdir(0o755)
        join(folder / "site")
        assert os.umask(0o022) == 0o022
    finally:
        os.umask(usual)
    assert [path for path in folder.rglob("*") if path.stat().st_mode & 0o077] == []
    (folder / "site").chmod(0o755)  # as out of a zip file
    configure(folder / "site", port=free_port())
    with started(Party(folder / "site")):
        assert (folder / "site").stat().st_mode & 0o777 == 0o700


def test_a_new_federation_on_own_data_has_safe_settings_and_stores_them(floa, tmp_path):
    data = f"dataset={saved(patients(), tmp_path / 't.csv')}"
    assert deploy("init", "f", data, "num-devices=4", "trainer=fedspeed").exit_code == 0
    stored = read_toml(Path("f/device-1/settings.toml"))
    expected = {"attack": "none", "strategy": "fl-oa-cone", "fraction-train": 1, "alpha": 10}
    expected["private"] = True
    assert {key: stored[key] for key in expected} == expected
    party = Party(Path("f/device-1"))
    assert (party.config.format_version, party.schema["format-version"]) == (2, 2)


@pytest.mark.parametrize(("version", "alpha"), [(1, 10), (2, 1)])
def test_a_site_that_joins_reads_the_settings_as_its_federation_does(init, version, alpha):
    server = init("trainer=fedspeed", "alpha=1") / "server"
    edit(server / "schema.json", '"format-version": 2', f'"format-version": {version}')
    join(site := Path("f/site"))
    assert (Party(site).config.format_version, Party(site).settings.training.alpha) == (
        version,
        alpha,
    )
    assert Party(site).agreement == Party(server).agreement


def test_a_federation_of_format_version_1_keeps_equal_weights(init, make_link):
    folder = init("num-devices=2", "fraction-train=1", "strategy=fedavg", "weighting=rows")
    for party in folder.iterdir():
        edit(party / "schema.json", '"format-version": 2', '"format-version": 1')
        edit(party / "settings.toml", 'weighting = "rows"', "")
    assert "have no effect" in deploy("rows", "f/server", "device-0", 9400).output
    assert {line["weight"] for line in play(make_link, folder).lines("audit")} == {0.5}


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"name": "device-0"}, [], "add --replace device-0"),
        ({"name": "server"}, [], "already a party"),
        ({"name": "../x"}, [], "should match pattern"),
        ({"role": "auditor"}, [], "add --auditor"),
        ({"role": "auditor"}, ["--auditor"], "num-auditors is 1"),
        ({}, ["--replace=auditor-0"], "unknown device"),
        ({"node-key": "junk"}, [], "is no request"),
        ({"node-key": "x" * 20_000}, [], "over 10,000 bytes"),
        ({"format-version": 3}, [], "format version 3"),
        ({"rows": -1}, [], "rows"),
        ({"rows": 10**30}, [], "rows"),
        ({"rows": True}, [], "rows"),
        ({}, [f"--rows={10**30}"], "rows"),
        ({"role": "auditor", "rows": 5}, ["--auditor"], "takes no --rows"),
        ({"role": "auditor"}, ["--auditor", "--rows=5"], "takes no --rows"),
        ({}, ["--fingerprint=1234"], "another fingerprint"),
    ],
)
def test_a_bad_request_changes_nothing(init, change, options, cause):
    roster = init() / "server/roster.json"
    before = roster.read_text()
    deploy("request", "site", "--auditor")
    request = json.loads(Path("site/request.json").read_text()) | {"role": "device"} | change
    Path("r.json").write_text("\ufeff" + json.dumps(request))
    done = deploy("approve", "f/server", "r.json", *options)
    assert (done.exit_code, cause in done.output) == (2, True), done.output
    assert (roster.read_text(), list(Path().glob("*-approved"))) == (before, [])


def test_a_site_takes_neither_anothers_key_nor_anothers_approval_nor_an_attack(init):
    init()
    for name in ("a", "b"):
        deploy("request", name)
    deploy("approve", "f/server", "a/request.json")
    edit(Path("a/request.json"), '"a"', '"thief"')
    assert "already had the key" in deploy("approve", "f/server", "a/request.json").output
    edit(Path("a/request.json"), '"thief"', '"a"')
    assert "another request" in deploy("accept", "b", "a-approved").output
    configure("a-approved", attack="sign-flip", data="/etc/passwd")
    deploy("accept", "a", "a-approved")
    assert (Party(Path("a")).config.attack, Party(Path("a")).config.data) == ("none", "")


def test_a_run_outlives_new_keys_and_a_new_auditor_and_verify_follows(init, make_link):
    folder = init("fraction-train=1", "num-server-rounds=1", "checkpoint-every=1")
    first, committed = signing_key(folder / "auditor-0"), play(make_link, folder).lines("audit")
    join(folder / "device-1", "--replace=device-1")
    join(folder / "auditor-0", "--auditor", "--replace=auditor-0")
    assert signing_key(folder / "auditor-0") != first
    run = one_more_round(make_link, folder)
    verified = command("verify", run.folder, first)
    assert verified.exit_code == 0
    assert "From round 2, 'auditor-0' has a new key" in verified.output

    join(folder / "other", "--auditor", "--replace=auditor-0")
    (folder / "auditor-0").rename("gone")
    configure(folder / "other", data=str(Path("gone/data.npz").absolute()))
    run = one_more_round(make_link, folder)
    assert [line["admitted"] for line in run.lines("metrics")] == [4, 4, 4]
    assert run.lines("audit")[:4] == committed
    assert "give its key too" in command("verify", run.folder, first).output
    verified = command("verify", run.folder, first, signing_key(folder / "other"))
    assert verified.exit_code == 0
    assert "From round 3, 'other' audits in place of 'auditor-0'" in verified.output

    record = json.loads((path := run.folder / "run.json").read_text())
    record["auditor-changes"][0]["endorsements"] = {"auditor-0": "00"}
    path.write_text(json.dumps(record))
    assert command("verify", run.folder, first, signing_key(folder / "other")).exit_code == 1

    run = play(make_link, folder, resume_from=1)
    assert "From round 2, 'other'" in command("verify", run.folder).output


def trusts(node, server):
    """By a real handshake, in memory."""
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(server / "server.crt", server / "server.key")
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    asking = ssl.create_default_context(cafile=node / "ca.crt")
    ends = asking.wrap_bio(back, there, False, "127.0.0.1"), serving.wrap_bio(there, back, True)
    for end in (*ends, ends[0]):
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLCertVerificationError:
            return False
    return ends[0].getpeercert() is not None


def test_a_certificate_is_renewed_with_no_moment_in_which_a_ready_node_is_shut_out(init):
    server, ready, late = (init() / "server", Path("f/device-0"), Path("f/device-1"))
    assert "without --switch first" in deploy("renew", server, "--switch").output
    deploy("renew", server)
    shutil.copy(server / "ca.crt", ready)
    deploy("renew", server)
    assert (trusts(ready, server), trusts(late, server)) == (True, True)
    assert deploy("renew", server, "--switch").exit_code == 0
    assert (trusts(ready, server), trusts(late, server)) == (True, False)
    found = deploy("check", "f").output
    assert ("device-1: its address or ca.crt" in found, "device-0" in found) == (True, False)
