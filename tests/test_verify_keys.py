"""`floa verify --key`, against someone who can rewrite the whole run folder."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
from federation import edit
from helpers import command
from release.seeded_keys import public_key, seeded_key

from floa_app.runs import trail
from strategies.audit import signing
from strategies.protocol.packets import Packet

RUN = Path(__file__).parent / "release/v1/federation/server/run"
REAL, FORGERS = ([f"{role}-{k}" for k in range(n)] for role, n in (("auditor", 3), ("forger", 4)))


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(RUN, tmp_path / "run"))


def verify(run, names, *more):
    keys = [f"--key={public_key(name, 'signing.key')}" for name in names]
    done = command("verify", run, *keys, *more)
    return done.exit_code, done.output


def amend(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(run, signers, named, **signed):
    """Give each round to device 0, signed by that round's `signers`, and mend all hashes."""
    old = map(json.loads, (run / "audit.jsonl").read_text().splitlines())
    head, chained = trail.LogEnd(), []
    for round_, group in groupby(old, key=lambda line: line["round"]):
        lines = [{k: v for k, v in line.items() if k not in ("line", "hash")} for line in group]
        header = lines[0]["verdicts"]["auditor-0"] | {"scores": [1, 0, 0], "scales": [1, 0, 0]}
        del header["signature"]
        bound = {"log-hash": head.hash, **signed}
        lines[0]["verdicts"] = {
            name: signing.sign(Packet(header), bound, seeded_key(name, "signing.key")).header
            for name in signers[round_ - 1]
        }
        for line, share in zip(lines, (1, 0, 0), strict=True):
            line |= {"score": share, "weight": share, "scale": share}
        head, new = trail.extend(head, lines)
        chained += new
    (run / "audit.jsonl").write_text("".join(json.dumps(line) + "\n" for line in chained))
    amend(run / "summary.json", {"audit-hash": head.hash})
    amend(run / "run.json", {"auditor-keys": {n: public_key(n, "signing.key") for n in named}})


def test_keys_that_were_added_to_outvote_the_auditors_are_a_finding(run):
    rewrite(run, [FORGERS, FORGERS], REAL + FORGERS)
    code, output = verify(run, [])
    assert (code, "Not proved: that the keys in run.json" in output) == (0, True)
    assert verify(run, REAL) == (
        1,
        "Error: run.json names 'forger-0', whose key is not one of the auditors'\n",
    )
    edit(run / "settings.toml", "num-auditors = 3", "num-auditors = 7")
    assert verify(run, REAL) == (
        1,
        "Error: none of the given keys has signed anything in this log\n",
    )


def test_the_auditors_own_count_shows_that_every_key_is_given(run):
    rewrite(run, [REAL + FORGERS, FORGERS], REAL + FORGERS, **{"panel-size": 3})
    edit(run / "settings.toml", "num-auditors = 3", "num-auditors = 7")
    assert "names 'forger-0'" in verify(run, REAL)[1]


def test_in_a_log_without_that_count_the_user_can_say_so(run):
    rewrite(run, [REAL + FORGERS, FORGERS], REAL + FORGERS)
    edit(run / "settings.toml", "num-auditors = 3", "num-auditors = 7")
    code, output = verify(run, REAL)
    assert (code, "could have decided 2 of 2 rounds" in output) == (0, True)
    assert verify(run, REAL, "--all-keys")[0] == 1


def test_a_round_needs_a_majority_of_the_auditors(run):
    rewrite(run, [REAL, REAL[:1]], REAL)
    assert "line 4 was changed: its scores lack" in verify(run, REAL)[1]


def test_auditors_cannot_be_dropped_to_leave_a_majority_of_one(run):
    rewrite(run, [REAL[:1], REAL[:1]], REAL[:1], **{"panel-size": 3})
    assert "signed that they are 3" in verify(run, REAL[:1])[1]


def test_one_key_cannot_vote_under_several_names(run):
    rewrite(run, [REAL[:1], REAL[:1]], REAL[:1])
    key = public_key("auditor-0", "signing.key")
    amend(run / "run.json", {"auditor-keys": {"auditor-0": key, "again": key + " comment"}})
    assert verify(run, REAL[:1])[0] == 1


@pytest.mark.parametrize(("given", "decided"), [(1, 2), (2, 0)])
def test_with_only_some_keys_it_says_what_it_could_not_prove(run, given, decided):
    code, output = verify(run, REAL[:given])
    assert code == 0
    assert "'auditor-2' are auditors', since only run.json says so" in output
    assert f"could have decided {decided} of 2 rounds" in output
    assert "first 3 lines" in output


def test_keys_as_people_paste_them(run):
    pasted = [f"--key= {public_key(name, 'signing.key')} me@site\r\n" for name in REAL]
    said = command("verify", run, *pasted).output
    assert said.startswith("6 lines and 6 signatures are intact.") and "key" not in said
    assert "is not an OpenSSH public key" in command("verify", run, "--key=abc").output
    assert "does not name the key" in verify(run, FORGERS[:1])[1]


@pytest.mark.parametrize("second", [REAL[:1], [REAL[0], *FORGERS[:2]]])
def test_a_change_of_auditors_cannot_hand_a_round_to_one_of_them_or_to_strangers(run, second):
    rewrite(run, [REAL, second], REAL)
    keys = {name: public_key(name, "signing.key") for name in second}
    amend(run / "run.json", {"auditor-changes": [{"round": 2, "keys": keys}]})
    assert verify(run, REAL)[0] == 1
