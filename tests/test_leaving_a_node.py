"""Only listed fields and fixed reasons leave a deployed device or auditor."""

import errno
import json
from types import SimpleNamespace

import pytest
import torch
from federation import configure, play, refusals
from flwr.app import Context, RecordDict
from helpers import command
from link import running
from records import patients, saved
from test_trust import node, stamped

from floa_app.deploy import client_app
from floa_app.deploy.party import Party
from floa_app.deploy.supernode import Owner
from floa_app.deploy.trouble import Trouble, TroubleError, told_as
from floa_app.parties.device import Devices
from floa_app.support.errors import blame
from strategies.audit.divergence import DivergedError
from strategies.flower import wire

CELL = "Jane Roe"


def listening(sent):
    """For `play`: note each reply's error, or its header."""

    def around(name, behave):
        def noting(own, request):
            def send(reply):
                told = reply.error.reason if reply.has_error() else wire.from_content(reply.content)
                sent.append((name, getattr(told, "header", told)))
                own.send(reply)

            behave(SimpleNamespace(send=send), request)

        return noting

    return around


def assert_nothing_left(folder, sent, *secrets):
    stored = b"".join(p.read_bytes() for p in (folder / "server").rglob("*") if p.is_file())
    for secret in secrets:
        assert secret.lower() not in json.dumps(sent).lower()
        assert secret.lower().encode() not in stored.lower()
    assert {told for _, told in sent if isinstance(told, str)} <= set(Trouble)


@pytest.fixture
def clinics(init, tmp_path):
    """Four devices and an auditor, of which `bad` has a name where an age belongs."""

    def write(bad, *settings):
        folder = init(f"dataset={saved(patients(), tmp_path / 't.csv')}", *settings)
        table = patients(40).astype({"Age": object})
        table.loc[3, "Age"] = CELL
        configure(folder / bad, data=str(saved(table, tmp_path / "ward-7/patients.csv")))
        return folder

    return write


@pytest.mark.parametrize("private", [[], ["private=true", "hidden-size=512"]])
def test_a_bad_cell_and_its_path_stay_on_the_device(clinics, make_link, private):
    folder, sent = clinics("device-1", *private), []
    run = play(make_link, folder, listening(sent))
    assert refusals(run, 1) == {1: f"the node failed: {Trouble.DATA}"}
    assert_nothing_left(folder, sent, CELL, "ward-7")
    fields = {key for name, told in sent if name == "device-0" for key in told}
    assert fields == {
        "version",
        "holds",
        "report",
        *(("rounds-left", "epsilon") if private else ["encoding"]),
    }


def test_a_bad_cell_stays_with_its_auditor(clinics, make_link):
    folder, sent = clinics("auditor-2", "num-auditors=3", "root-size=20"), []
    configure(folder / "server", data="")
    run = play(make_link, folder, listening(sent))
    assert run.lines("metrics")[0]["auditor-failures"][2].endswith(Trouble.DATA)
    assert_nothing_left(folder, sent, CELL, "ward-7")


def test_the_errors_and_metrics_of_own_code_stay_on_the_node(init, make_link, monkeypatch):
    folder = init("task=telltale:task", "num-auditors=3", "root-size=20", "strategy=fltrust")
    configure(folder / "server", data="")
    sent = []

    def around(name, behave):
        def failing(own, request):
            with monkeypatch.context() as patch:
                if name in ("device-1", "auditor-0") and request.metadata.group_id == "2":
                    patch.setenv("TELLTALE_FAILS", "now")
                behave(own, request)

        return listening(sent)(name, failing)

    run = play(make_link, folder, around)
    told = [(name, own) for name, own in sent if isinstance(own, str)]
    assert told == [
        ("device-1", Trouble.TRAINING),
        ("auditor-0", Trouble.AUDIT),
        ("auditor-0", Trouble.EVALUATION),
    ]
    assert run.summary["skipped-rounds"] == 0
    assert_nothing_left(folder, sent, CELL, "ward-7")


def test_a_simulation_shows_the_error_of_own_code(floa, monkeypatch):
    train = Devices.train
    monkeypatch.setattr(
        Devices,
        "train",
        lambda *own: monkeypatch.setenv("TELLTALE_FAILS", "now") or train(*own),
    )
    run = floa("task=telltale:task", "strategy=fedavg")
    assert (CELL in run.output, "ward-7" in run.output) == (True, True)


@pytest.mark.parametrize("app", ["ours", "another"])
def test_the_details_are_in_the_nodes_own_log_and_status(clinics, make_link, caplog, app):
    folder = clinics("device-1")
    make_link()  # a message needs a run
    party = Party(folder / "device-1")
    run_app = client_app.app if app == "ours" else lambda *_: {}[f"{CELL} ward-7"]
    config = {"party": str(party.folder), **party.config.model_dump(by_alias=True)}
    request = wire.request(wire.to_content(stamped(folder)), 7, "train", 1)
    context = Context(0, 0, config, RecordDict(), {})
    reply = Owner(party).answer(request, lambda: run_app(request, context))
    assert reply.error.reason == (Trouble.DATA if app == "ours" else Trouble.APP)
    for text in (caplog.text, command("status", party.folder).output):
        assert (CELL.lower() in text.lower(), "ward-7" in text) == (True, True)


@pytest.mark.parametrize(
    ("error", "trouble"),
    [
        (OSError(errno.ENOSPC, CELL), Trouble.DISK),
        (PermissionError(errno.EACCES, CELL), Trouble.PERMISSION),
        (torch.OutOfMemoryError(CELL), Trouble.MEMORY),
        (ModuleNotFoundError(CELL), Trouble.PACKAGE),
        (DivergedError(), Trouble.DIVERGED),
        (KeyError(CELL), Trouble.DATA),
    ],
)
def test_the_kind_of_trouble_is_told_even_from_inside_another_error(error, trouble):
    with pytest.raises(TroubleError) as raised, told_as(Trouble.DATA), blame("data"):
        raise error
    assert str(raised.value) == trouble


@pytest.mark.parametrize(
    ("file", "trouble"),
    [
        ("auditor.pub", Trouble.KEYS),
        ("privacy-account.json", Trouble.STATE),
        ("settings.toml", Trouble.FILES),
        ("data.npz", Trouble.DATA),
    ],
)
def test_a_damaged_file_is_told_by_its_kind_and_costs_no_budget(init, file, trouble):
    folder = init(
        "private=true", "hidden-size=64", "privacy-epsilon=8", "fraction-train=1", "strategy=fedavg"
    )
    (folder / "device-0" / file).write_text(CELL)
    with pytest.raises(TroubleError) as raised:
        node(folder / "device-0").train(stamped(folder))
    assert str(raised.value) == trouble
    assert {path.read_text() for path in folder.glob("*/privacy-account.json")} <= {CELL}


def test_parties_of_two_releases_say_so(init, make_link):
    folder = init("fraction-train=1", "num-server-rounds=1")
    with pytest.raises(TroubleError, match="upgrade all parties together"):
        node(folder / "device-0").train(stamped(folder, agreement="13b5076029d10900"))

    def around(name, behave):
        def released(*_):  # what a node of format version 1 makes of today's agreement
            raise ValueError(
                "RefusedError: this node's settings.toml or schema.json differs from the server's"
            )

        return running(released, None) if name == "device-2" else behave

    assert "upgrade all parties together" in refusals(play(make_link, folder, around), 1)[2]
