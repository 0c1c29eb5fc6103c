"""`private=true` in a simulation, in a deployment and in someone's own Flower app."""

import json
import re
import shutil

import numpy as np
import pytest
from conftest import PROJECT
from federation import edit, play, refusals
from helpers import assert_close, command
from test_any_app import PLAIN, trained
from test_joining import deploy, join
from test_resume import resume

import floa_app
from floa_app.deploy.node import DeployedNode
from floa_app.deploy.party import Party
from strategies import RobustStrategy, make_auditor_key, make_device_key
from strategies.flower import wire
from strategies.private.shares import LENGTH, Masker, rounded
from strategies.protocol.encodings import encode_upload

PRIVATE = ["private=true", "hidden-size=48", "fraction-train=1"]


@pytest.mark.parametrize("strategy", ["fedavg", "fltrust"])
def test_a_private_run_gives_the_clear_runs_model(floa, monkeypatch, strategy):
    monkeypatch.setattr("strategies.private.directions.hide_examples", lambda *_: 0.0)
    settings = f"strategy={strategy}", "attack-fraction=0.2"
    clear, private = floa(*settings), floa(*settings, "private=true")
    assert_close(private.weights, clear.weights, 2e-3)


def test_the_private_cone_audit_learns_against_half_and_repeats_to_the_byte(floa):
    settings = {"strategy": "fl-oa-cone", "num_server_rounds": 8, "private": True}
    result = floa_app.run(**settings, progress=False, output_dir="a")
    assert result.summary["final"]["accuracy"] > 70
    assert result.summary["attacker-weight"] < 0.05
    run = floa("strategy=fl-oa-cone", "private=true", "num-server-rounds=5")
    assert resume(floa, run, "num-server-rounds=8").code == 0
    models = (folder / "model.safetensors" for folder in (result.folder, run.folder))
    assert len({path.read_bytes() for path in models}) == 1


@pytest.mark.parametrize("attack", ["focused-flip", "neurotoxin"])
def test_a_masked_update_shows_an_imbalance_that_training_cannot_have(floa, attack):
    settings = {"strategy": "fl-oa-cone", "num_server_rounds": 4, "fraction_train": 1}
    result = floa_app.run(**settings, attack=attack, private=True, progress=False)
    devices = result.devices
    assert devices.why.str.contains("changed the output layer").tolist() == [*devices.attacker]


def test_batchnorm_statistics_come_from_the_root_data(floa):
    run = floa("model=mine:with_batchnorm", "private=true", "strategy=fedavg", "attack=none")
    state = floa_app.load(run.folder).model.state_dict()
    assert all(own.any() for name, own in state.items() if name.endswith("running_mean"))
    assert run.summary["skipped-rounds"] == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("strategy=fl-oa", "reads the updates' values"),
        ("strategy=nnm+fedavg", "reads the updates' values"),
        ("upload=int8", "needs all its 32 bits"),
        ("num-auditors=3", "several auditors"),
        ("observe=true", "cannot go with observe"),
        ("strategy-options=groups=31", "30 at most"),
        ("hidden-size=8 num-server-rounds=60", "a model of 610 weights hides 305"),
        ("num-devices=4 fraction-train=0.5", "devices in a round, not 2"),
        ("fewest-contributors=2", "fewest-contributors"),
    ],
)
def test_what_cannot_run_privately_is_refused_at_the_start(floa, settings, cause):
    run = floa("private=true", "strategy=fl-oa-cone", *settings.split())
    assert (run.code, cause in " ".join(run.output.split())) == (2, True), run.output


@pytest.fixture
def updates(monkeypatch):
    """Each update as its device has it, before it is masked or encoded."""
    seen, mask = [], Masker.mask

    def noting(self, update, *arguments):
        seen.append(update.clone())
        return mask(self, update, *arguments)

    def noting_a_clear_one(update, *arguments):
        seen.append(update.clone())
        return encode_upload(update, *arguments)

    monkeypatch.setattr(Masker, "mask", noting)
    monkeypatch.setattr("strategies.audit.protocol.encode_upload", noting_a_clear_one)
    return seen


def gives_away(content, update):
    """Whether these bytes hold the update's last values, as floats or scaled to whole numbers."""
    tail = update[-200:].numpy()
    if tail[:4].tobytes() in content or f"{tail[0]:.8f}"[:-1].encode() in content:
        return True
    whole = rounded(update, LENGTH, bytes(32))[-200:]
    for start in range(4):
        words = np.frombuffer(content[start:][: (len(content) - start) // 4 * 4], "<i4")
        for at in np.flatnonzero(abs(words[: len(words) - 199] - whole[0]) <= 1):
            if (abs(words[at : at + 200] - whole) <= 1).all():
                return True
    return False


@pytest.mark.parametrize("private", [False, True])
def test_no_update_is_in_any_message_or_file_outside_its_device(
    init, make_link, updates, monkeypatch, private
):
    folder = init(*PRIVATE[not private :], "strategy=fl-oa-cone")
    sent, to_content = [], wire.to_content

    def noting(packet):
        sent.append(json.dumps(packet.header).encode())
        sent.extend(own.numpy().tobytes() for own in packet.tensors.values())
        return to_content(packet)

    monkeypatch.setattr(wire, "to_content", noting)
    run = play(make_link, folder)
    assert (run.summary["skipped-rounds"], len(updates)) == (0, 8)
    assert "2 signatures are intact" in command("verify", run.folder).output
    files = [
        path.read_bytes()
        for party in ("server", "auditor-0")
        for path in (folder / party).rglob("*")
        if path.is_file() and path.suffix != ".npz"
    ]
    everything = b"".join([*sent, *files])
    assert [gives_away(everything, update) for update in updates] == [not private] * 8


def test_a_repeated_round_has_fresh_updates_and_masks(init, make_link, updates):
    folder = init(*PRIVATE, "strategy=fedavg", "checkpoint-every=1")
    play(make_link, folder)
    again = play(make_link, folder, resume_from=1)
    assert (again.summary["skipped-rounds"], len(updates)) == (0, 12)
    assert len({update.numpy().tobytes() for update in updates}) == 12
    assert (folder / "auditor-0/opened-masks.sqlite").exists()


def test_a_private_device_masks_its_update_though_the_server_wants_it_clear(
    init, make_link, monkeypatch
):
    folder = init(*PRIVATE, "strategy=fltrust")
    for party in ("server", "auditor-0", "device-1", "device-2", "device-3"):
        edit(folder / party / "settings.toml", "private = true", "private = false")
    assert "differs from the server's" in refusals(play(make_link, folder), 1)[0]

    shutil.rmtree(folder / "server/run")
    check, agreement = DeployedNode._check, Party(folder / "device-0").agreement

    def told_that_all_agree(node, request, role):
        own = {"agreement": agreement} if node._party.folder.name == "device-0" else {}
        return check(node, request.with_header(own), role)

    monkeypatch.setattr(DeployedNode, "_check", told_that_all_agree)
    assert refusals(play(make_link, folder), 1) == {0: "it is masked, and this run is not private"}


def test_an_owner_may_ask_for_more_contributors(init, make_link):
    folder = init(*PRIVATE, "strategy=fedavg")
    edit(folder / "device-2/settings.toml", "contributors = 3", "contributors = 5")
    lines = play(make_link, folder).lines("audit")[:4]
    assert [line["weight"] for line in lines] == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3])
    assert lines[2]["reason"] == "fewer than 5 devices would carry the step"


def test_the_operator_never_holds_the_auditors_key_and_owners_pin_its_half(init, make_link):
    created = deploy("init", "g", *PRIVATE, "strategy=fedavg", "num-devices=3", "--split-data")
    assert "can read the auditor's sealing.key" in " ".join(created.output.split())
    folder = init(*PRIVATE, "strategy=fedavg")
    assert deploy("revoke", folder / "server", "device-0").exit_code == 0
    for name in ("auditor-0", "device-0"):
        shutil.move(folder / name, f"old-{name}")
    replacing = ["--auditor", "--replace=auditor-0"]
    for name, old, options in (("lab", "auditor-0", replacing), ("clinic", "device-0", [])):
        join(folder / name, *options)
        shutil.copy(f"old-{old}/data.npz", folder / name)
        edit(folder / name / "party.toml", 'data = ""', 'data = "data.npz"')
    assert [path.parent.name for path in folder.rglob("sealing.key")] == ["lab"]
    assert (folder / "lab/sealing.key").stat().st_mode & 0o777 == 0o600
    assert "needs auditor.pub" in deploy("check", folder / "clinic").output

    assert "it has approved 0 devices" in deploy("check", folder / "lab").output
    for name in ("clinic", "device-1", "device-2", "device-3"):
        (folder / "lab/devices").mkdir(exist_ok=True)
        shutil.copy(make_device_key(folder / name), folder / f"lab/devices/{name}.pub")
    for name in ("clinic", "device-1", "device-2"):
        shutil.copy(folder / "lab/auditor.pub", folder / name)
    assert deploy("check", folder / "clinic").exit_code == 0
    reasons = [line["reason"] for line in play(make_link, folder).lines("audit")[:4]]
    assert sorted("does not open" in reason for reason in reasons) == [False] * 3 + [True]


def private_app():
    guide = (PROJECT / "docs/privacy.md").read_text().split("## In your own Flower app")[1]
    beside, inside = re.findall(r"```python\n(.*?)```", guide, re.S)[:2]
    imports, client, *serving = beside.strip().split("\n\n")
    return (
        PLAIN.replace("client = ClientApp()", f"{imports}\n{client}")
        .replace("(3, 8)", "(3, 512)")
        .replace("(8, 3)", "(512, 3)")
        .replace("part < 2", "part < 1")
        .replace("eta=0.1", "eta=0.01")
        .replace("def main", "\n".join([*serving, "def main"]))
        .replace("    strategy = FedAdam", "    own = FedAdam")
        .replace("    return strategy", f"    {inside}    return strategy")
    )


def test_the_guides_own_app_trains_privately_and_keeps_its_metrics(floa, make_link):
    make_auditor_key("keys")
    result = trained(private_app(), make_link())
    assert result.evaluate_metrics_clientapp[4]["eval_acc"] > 0.8
    assert result.train_metrics_clientapp[4]["train_loss"] < 0.6


def test_the_strategy_refuses_what_cannot_be_private():
    with pytest.raises(ValueError, match="Median reads the updates' values"):
        RobustStrategy("median", private=True, auditor=1)
    with pytest.raises(ValueError, match="private needs an auditor"):
        RobustStrategy("fedavg", private=True)
