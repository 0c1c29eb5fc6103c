"""A deployment's rounds, without its processes."""

import json
import shutil

import numpy as np
import pytest
from conftest import SMALL_FEDERATION as SMALL
from federation import configure, edit, play, refusals
from helpers import assert_close, command

from floa_app.deploy import keys
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.party import Party
from floa_app.runs import trail
from floa_app.support.errors import RunError


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=fl-oa-cone num-auditors=3 trainer=feddyn upload=int8 partition=dirichlet",
        "strategy=flame fraction-train=0.75 trainer=fedspeed server-optimizer=yogi",
    ],
)
def test_a_deployment_and_a_simulation_give_the_same_model_from_the_same_draws(
    init, make_link, floa, monkeypatch, settings
):
    folder = init(*settings.split(), "seed=3")
    for module in ("server_app", "node"):
        monkeypatch.setattr(f"floa_app.deploy.{module}.secret_seed_of", lambda *_: 3)
    # A simulation numbers its auditors' draws, and each real one has a secret instead.
    monkeypatch.setattr("strategies.audit.root.Root._seed", lambda self, *_: self.round)
    deployed, simulated = play(make_link, folder), floa(*SMALL, *settings.split(), "seed=3")
    assert_close(deployed.weights, simulated.weights)
    for key in ("device", "weight"):
        assert_close(*([line[key] for line in run.lines("audit")] for run in (deployed, simulated)))
    assert deployed.summary["accuracy"] == pytest.approx(simulated.summary["accuracy"])


def test_each_finding_is_signed(init, make_link):
    folder = init("strategy=fl-oa-cone", "num-auditors=3", "fraction-train=1")
    run = play(make_link, folder)
    assert "6 signatures are intact" in command("verify", run.folder).output
    table = (run.folder / "devices.csv").read_text().splitlines()
    assert (len(table), "attacker" in table[0]) == (5, False)
    assert table[1].startswith("0,device-0,2,")
    assert "--data" in command("inspect", run.folder).output
    data = folder / "auditor-0/data.npz"
    assert "100 clean examples" in command("inspect", run.folder, "--data", data).output

    # The last round, so that only the signatures can tell.
    lines = [{k: v for k, v in n.items() if k not in ("line", "hash")} for n in run.lines("audit")]
    for forged in ({"cleansed": {"unlearnt": 0}}, {"finding": "suspect"}):
        head, chained = trail.extend(trail.LogEnd(), [*lines[:4], lines[4] | forged, *lines[5:]])
        (run.folder / "audit.jsonl").write_text("".join(f"{json.dumps(n)}\n" for n in chained))
        (run.folder / "summary.json").write_text(
            json.dumps(run.summary | {"audit-hash": head.hash})
        )
        assert "line 5 was changed" in command("verify", run.folder).output


def selections(run):
    return [(line["round"], line["device"]) for line in run.lines("audit")]


def test_the_servers_draws_come_from_its_secret_which_survives_a_restart(init, make_link, floa):
    settings = ["strategy=fedavg", "num-devices=20", "fraction-train=0.1", "num-server-rounds=4"]
    folder = init(*settings, "checkpoint-every=1")
    assert not list(folder.rglob("draws.key"))
    first = selections(play(make_link, folder))
    assert first != selections(floa(*SMALL, *settings))
    assert selections(play(make_link, folder, resume_from=2)) == first
    keys = {p.parent.name: p.stat().st_mode & 0o777 for p in folder.rglob("draws.key")}
    assert keys == {"server": 0o600, "auditor-0": 0o600}
    (folder / "server/draws.key").unlink()
    assert selections(play(make_link, folder, resume_from=2))[4:] != first[4:]


def test_an_auditors_draws_come_from_its_own_secret(init, make_link):
    folder = init("fraction-train=1", "checkpoint-every=1")

    def scores():
        return [line["score"] for line in play(make_link, folder, resume_from=1).lines("audit")]

    first = [line["score"] for line in play(make_link, folder).lines("audit")]
    assert scores() == first
    (folder / "auditor-0/draws.key").unlink()
    assert scores()[4:] != first[4:]


def test_each_auditor_uses_all_of_its_own_data(init):
    party = Party(init("num-auditors=3", "root-size=30") / "auditor-1")
    (rows,) = assemble_party(party, party.config).roots
    assert rows.tolist() == list(range(len(np.load(party.folder / "data.npz")["targets"])))


def test_impostors_a_revoked_device_and_a_lost_auditor_cost_only_themselves(init, make_link):
    folder = init("fraction-train=1", "num-auditors=5", "round-timeout=10")
    configure(folder / "server", data="")
    configure(folder / "device-3", role="auditor")
    (folder / "auditor-2/signing.key").unlink()
    keys.new_signing_key(folder / "auditor-2/signing.key")

    def around(name, behave):
        def changed(node, request):
            if request.metadata.group_id == "2" and name == "auditor-0":
                node.link.state.deactivate_node(node.id)
                return
            if request.metadata.group_id == "2" and name == "device-1":
                command("deploy", "revoke", folder / "server", name)
            behave(node, request)

        return changed

    run = play(make_link, folder, around)
    assert refusals(run, 1).keys() == {3}
    assert "config says auditor" in refusals(run, 1)[3]
    assert refusals(run, 2)[1] == "revoked"
    first, second = (line["auditor-failures"] for line in run.lines("metrics"))
    assert first == ["", "", "the signature is not the auditor's", "", ""]
    assert second[0].startswith("the SuperLink reports: Error: Node Unavailable")
    assert (run.summary["root-accuracy"] > 15, run.summary["accuracy"]) == (True, None)
    assert "7 signatures are intact" in command("verify", run.folder).output


def test_a_model_that_diverges_fails_the_run_by_the_auditors_evaluation(init, make_link):
    folder = init("strategy=fedavg", "num-server-rounds=1", "server-learning-rate=1e6")
    configure(folder / "server", data="")
    for device in folder.glob("device-*"):
        configure(device, attack="gaussian", attack_options="std=1e16")
    with pytest.raises(RunError, match="the loss is not finite;"):
        play(make_link, folder)
    assert json.loads((folder / "server/run/summary.json").read_text())["status"] == "failed"


def test_an_auditor_with_another_f_draws_a_warning(init, make_link, caplog):
    folder = init("strategy=zeno", "fraction-train=1", "assumed-attackers=1")
    edit(folder / "auditor-0/settings.toml", "assumed-attackers = 1", "assumed-attackers = 2")
    play(make_link, folder)
    (warning,) = [r.getMessage() for r in caplog.records if "Warning" in r.getMessage()]
    assert "auditor-0 runs Zeno with [f=2 rho=0.0005]" in warning
    assert "[f=1 rho=0.0005]" in warning


def test_a_device_that_is_added_takes_part_after_a_restart(init, make_link):
    folder = init("fraction-train=1", "num-server-rounds=1")
    committed = (play(make_link, folder).folder / "audit.jsonl").read_bytes()
    assert command("deploy", "add", folder / "server", "late", "--data", "data.npz").exit_code == 0
    shutil.copy(folder / "device-0/data.npz", folder / "late")
    edit(folder / "server/settings.toml", "num-server-rounds = 1", "num-server-rounds = 2")
    run = play(make_link, folder)
    assert [line["admitted"] for line in run.lines("metrics")] == [4, 5]
    assert (run.folder / "audit.jsonl").read_bytes().startswith(committed)
