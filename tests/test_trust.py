"""What a deployment refuses, without its processes: folders, keys, requests and verdicts."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from federation import edit
from flwr.supercore.fab import Fab
from flwr.supernode.start_client_internal import _verify_fab
from helpers import assert_close
from PIL import Image
from typer.testing import CliRunner

from floa_app.cli.main import app
from floa_app.data.schema import read_own_data
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.node import DeployedNode
from floa_app.deploy.party import Party
from floa_app.deploy.supernode import Owner
from floa_app.support.errors import InputError
from strategies.audit import signing
from strategies.audit.messages import AuditRequest
from strategies.flower_internals.supernode import SuperNode
from strategies.protocol.packets import Failure, Packet


def deploy(*arguments):
    return CliRunner().invoke(app, ["deploy", *map(str, arguments)])


@pytest.fixture
def federation(tmp_path, floa):
    assert deploy("init", tmp_path / "f", "num-devices=3", "--split-data").exit_code == 0
    return tmp_path / "f"


def node(folder, **config):
    return DeployedNode(
        {"party": str(folder), **Party(folder).config.model_dump(by_alias=True), **config}
    )


def stamped(federation, packet=None, **changes):
    server = Party(federation / "server")
    packet = packet or assemble_party(server, server.config).initial_model.pack()
    envelope = {
        "experiment": "0" * 16,
        "agreement": server.agreement,
        "round": 1,
        "committed": 0,
        "nonce": "n",
    }
    return Packet(
        {**envelope, "checkpoints": [], "rewinds": [0], "log-hash": "", **packet.header, **changes},
        packet.tensors,
    )


def test_each_folder_holds_only_its_own_secrets(federation):
    secrets = {
        str(p.relative_to(federation))
        for p in federation.rglob("*")
        if p.is_file() and b"PRIVATE KEY" in p.read_bytes()
    }
    nodes = {f"{name}/node.key" for name in ("auditor-0", "device-0", "device-1", "device-2")}
    signers = {own.replace("node.key", "signing.key") for own in nodes}
    assert secrets == {"server/server.key", *signers, *nodes}
    assert len({(federation / name).read_bytes() for name in secrets}) == 9
    assert {(federation / name).stat().st_mode & 0o777 for name in secrets} == {0o600}
    assert all(
        (party / "start.sh").exists() and list(party.glob("*.service"))
        for party in federation.iterdir()
    )
    assert "No problem" in deploy("check", federation).output


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "device-1/node.key").chmod(0o644), "device-1: others can read node.key"),
        (lambda f: (f / "device-1/data.npz").unlink(), "does not exist"),
        (
            lambda f: np.savez(f / "device-1/data.npz", inputs=np.ones((2, 5)), targets=[0, 1]),
            "has shape [5]",
        ),
        (
            lambda f: np.savez(f / "device-1/data.npz", inputs=np.ones((1, 1, 8, 8)), targets=[10]),
            "outside",
        ),
        (
            lambda f: edit(f / "device-1/party.toml", 'role = "device"', 'role = "auditor"'),
            "roster says device",
        ),
        (lambda f: edit(f / "device-1/party.toml", "data =", "dat ="), "did you mean 'data'"),
        (lambda f: edit(f / "device-1/party.toml", '"none"', '"alie"'), "only a simulation"),
        (
            lambda f: edit(f / "device-1/settings.toml", "local-steps = 5", "local-steps = 6"),
            "differs from the server's",
        ),
        (lambda f: (f / "device-1/approved-apps.txt").write_text("00"), "lacks the server's app"),
        (
            lambda f: edit(f / "server/party.toml", "127.0.0.1", "example.org"),
            "not for example.org",
        ),
        (lambda f: deploy("revoke", f / "server", "device-2"), "device-2: its key is revoked"),
    ],
)
def test_check_explains_what_is_wrong(federation, damage, cause):
    damage(federation)
    result = deploy("check", federation)
    assert result.exit_code == 2
    assert cause in result.output


def test_names_and_addresses_stay_out_of_paths_and_configuration(federation, tmp_path):
    assert deploy("add", federation / "server", "../escape").exit_code == 2
    assert deploy("add", federation / "server", "device-0").exit_code == 2
    assert deploy("init", tmp_path / "g", "--address", "x:1; include /etc/passwd").exit_code == 2
    assert deploy("init", federation).exit_code == 2
    assert "did you mean 'device-2'" in deploy("revoke", federation / "server", "device2").output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f"]


def test_a_deployed_device_trains_as_its_config_says_and_no_more(federation):
    honest = node(federation / "device-0").train(stamped(federation)).tensors["update"]
    orders = {
        "attack": "sign-flip",
        "task": "os:system",
        "data": "/etc/passwd",
        "workspace": "/",
        "devices": [1],
    }
    assert torch.equal(
        node(federation / "device-0").train(stamped(federation, **orders)).tensors["update"], honest
    )
    assert_close(
        node(federation / "device-0", attack="sign-flip")
        .train(stamped(federation))
        .tensors["update"],
        -honest,
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"experiment": "../../escape"}, "experiment"),
        ({"round": "1/../x"}, "round"),
        ({"agreement": "other"}, "differs"),
        ({"layers": {"w": [4810]}}, "another model"),
    ],
)
def test_a_node_refuses_a_request_that_does_not_fit(federation, changes, cause):
    with pytest.raises(ValueError, match=cause):
        node(federation / "device-0").train(stamped(federation, **changes))


def test_a_node_that_missed_a_rewind_forgets_the_abandoned_rounds(federation):
    def update(round_, rewinds):
        return (
            node(federation / "device-0")
            .train(stamped(federation, round=round_, rewinds=rewinds))
            .tensors["update"]
        )

    fresh = update(3, [0])
    assert torch.equal(update(3, [0]), fresh)
    shutil.rmtree(federation / "device-0/state")
    update(2, [0])
    assert not torch.equal(update(3, [0]), fresh)
    assert torch.equal(update(3, [0, 1]), fresh)


def test_forged_replayed_and_misdirected_verdicts_are_refused(federation):
    server = Party(federation / "server")
    model, public = (
        assemble_party(server, server.config).initial_model,
        server.roster().members["auditor-0"].signing_key,
    )
    uploads = [node(federation / f"device-{k}").train(stamped(federation)) for k in (0, 1)]
    request = AuditRequest(1, "FLOA", model, {0: uploads[0]})

    def bound(other):
        return signing.binding(stamped(federation, other.pack()))

    verdict = node(federation / "auditor-0").audit(stamped(federation, request.pack()))
    assert signing.authentic(verdict, bound(request), public) is verdict
    refusals = {
        "wrong nonce": (verdict, replace(request, nonce="later")),
        "wrong round": (verdict, replace(request, round=2)),
        "wrong digests": (verdict, replace(request, uploads={0: uploads[1]})),
        "wrong model-digest": (
            verdict,
            replace(request, model=replace(model, weights=-model.weights)),
        ),
        "wrong reply-digest": (Packet(verdict.header, {"step": model.weights}), request),
        "not the auditor's": (Packet({**verdict.header, "scores": [1.0]}), request),
        "signature is not": (
            signing.sign(Packet({"scores": [1.0]}), bound(request), Ed25519PrivateKey.generate()),
            request,
        ),
    }
    for cause, (reply, asked) in refusals.items():
        refused = signing.authentic(reply, bound(asked), public)
        assert isinstance(refused, Failure)
        assert cause in refused.reason


def test_only_an_approved_app_passes_flowers_own_check(federation):
    party = Party(federation / "device-0")
    node = SuperNode(Owner(party).approves, print, print)
    good = hashlib.sha256(b"good").hexdigest()
    (party.folder / "approved-apps.txt").write_text(f"\ufeff {good.upper()}  # ours\r\n")
    fabs = [
        Fab(good, b"good", {}),
        Fab(good, b"evil", {}),
        Fab(hashlib.sha256(b"evil").hexdigest(), b"evil", {"owner": "{}"}),
        Fab(hashlib.sha256(b"evil").hexdigest(), b"good", {}),
    ]
    passed = [_verify_fab(node.vetted(fab), node.trusted_entities()) for fab in fabs]
    assert passed == [True, False, False, False]


def test_nodes_read_their_own_tables_by_the_federations_schema(tmp_path, floa):
    pd.DataFrame(
        {"x": range(200), "site": ["a", "b"] * 100, "label": ["no"] * 100 + ["yes"] * 100}
    ).to_csv("all.csv")
    settings = "dataset=all.csv", "keep-columns=x", "model=mlp", "num-devices=2", "root-size=10"
    assert deploy("init", "f", *settings, "private=false").exit_code == 0
    schema = Party(tmp_path / "f/device-0").schema
    x = schema["preprocessing"]["features"][1]
    (tmp_path / "own.csv").write_text("LABEL;x;site\nyes;1,5;b\n")
    own = read_own_data(tmp_path / "own.csv", schema).train
    assert own.targets.tolist() == [1]
    assert_close(own.inputs, [[0, 1, (1.5 - x["mean"]) / x["std"]]])
    (tmp_path / "own.csv").write_text("label,x,site\nmaybe,1,b\n")
    with pytest.raises(InputError, match="'maybe' is a label that"):
        read_own_data(tmp_path / "own.csv", schema)


def test_a_node_with_one_class_of_images_gets_the_federations_numbering(federation, tmp_path):
    schema = json.loads((federation / "device-0/schema.json").read_text())
    (tmp_path / "own/7").mkdir(parents=True)
    Image.new("L", (16, 16), 12).save(tmp_path / "own/7/a.png")
    inputs, targets = read_own_data(tmp_path / "own", schema).sample(1)
    (mean,), (std,) = schema["preprocessing"]["mean"], schema["preprocessing"]["std"]
    assert targets.tolist() == [7]
    assert_close(inputs, torch.full((1, 1, 8, 8), (12 - mean) / std))
