"""Status, metrics, logs, the small install, and conditions that a party must live with."""

import asyncio
import errno
import json
import re
import ssl
import subprocess
import sys
import threading
import time
from datetime import timedelta
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from conftest import PROJECT, free_port
from federation import configure, edit, play, refusals
from filelock import FileLock
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.proto.runtime_pb2 import PushAppMessagesRequest
from helpers import assert_close, command
from prometheus_client.parser import text_string_to_metric_families
from records import patients, saved
from test_trust import node, stamped

import floa_app
from floa_app.deploy import certificates, starting, templates
from floa_app.deploy.live import Live
from floa_app.deploy.logs import Log
from floa_app.deploy.party import Party
from floa_app.status.health import Watcher
from floa_app.status.metrics import serving_metrics
from strategies.flower_internals import waiting_room


def status(folder):
    done = command("status", folder, "--json")
    facts = json.loads(done.output)
    assert done.exit_code == command("status", folder).exit_code == (not facts["healthy"])
    return facts


def test_a_runs_status_has_its_round_its_suspects_and_who_was_refused(floa, tmp_path):
    data = f"dataset={saved(patients(), tmp_path / 't.csv')}", "site-column=clinic", "root-size=30"
    attack = "attack=label-flip", "attack-sites=zürich", "num-server-rounds=12"
    run = floa(*data, *attack, "strategy=fl-oa-cone", "fraction-train=1")
    facts = status(run.folder)
    assert (facts["healthy"], facts["state"], facts["round"]) == (True, "finished", 12)
    assert facts["checkpoint"]["round"] == 12
    assert [own["name"] for own in facts["suspects"] + facts["refused"]] == ["Zürich"] * 2
    assert "Suspect      Zürich (2)" in command("status", run.folder, "--watch").output

    (run.folder / "summary.json").unlink()
    assert status(run.folder)["problems"] == ["it is not running"]
    with FileLock(run.folder / ".lock"), (run.folder / "metrics.jsonl").open("a") as log:
        print('{"round": 13, "half a li', end="", file=log, flush=True)
        assert [status(run.folder)[key] for key in ("healthy", "round")] == [True, 12]
    assert (
        "every round was skipped" in status(floa("attack=nan", "attack-fraction=1").folder)["error"]
    )
    assert command("status", tmp_path).exit_code == 2


def test_a_watcher_follows_a_run_that_goes_back(floa):
    run = floa("checkpoint-every=1", "num-server-rounds=4")
    watcher = Watcher(run.folder)
    assert watcher.look()["round"] == 4
    command("run", f"output-dir={run.folder}", "resume-from=2", "num-server-rounds=3")
    assert watcher.look()["round"] == 3


def test_a_servers_status_and_metrics_in_mid_round(init, make_link):
    server, seen = init("fraction-train=1", "round-timeout=5") / "server", {}
    configure(server, metrics_port=(port := free_port()))
    assert status(server)["problems"] == ["it is not running"]

    def around(name, behave):
        def changed(own, request):
            if name == "auditor-0" and request.metadata.group_id == "2" and not seen:
                seen["status"] = status(server)
                seen["metrics"] = httpx.get(f"http://127.0.0.1:{port}", trust_env=False).text
            if name != "device-3":
                behave(own, request)

        return changed

    with FileLock(server / ".start.lock"), serving_metrics(Party(server)):
        play(make_link, server.parent, around)
    facts = seen["status"]
    assert (facts["healthy"], facts["phase"], facts["awaited"]) == (True, "auditing", ["auditor-0"])
    assert [own["name"] for own in facts["refused"] if own["late"]] == ["device-3"]
    values = {m.name: m.samples[0].value for m in text_string_to_metric_families(seen["metrics"])}
    names = ("healthy", "round", "connected_nodes", "late_updates")
    assert [values[f"floa_{name}"] for name in names] == [1, 1, 5, 1]
    assert [status(own)["state"] for own in (server, server / "run")] == ["finished"] * 2


def test_figures_on_the_root_data_are_named_so_in_the_status_and_the_metrics(init, make_link):
    server = init("fraction-train=1") / "server"
    configure(server, data="", metrics_port=(port := free_port()))
    run = play(make_link, server.parent)
    assert {"root-accuracy", "root-loss"} <= (figures := status(server)["evaluation"]).keys()
    assert all(name.startswith("root-") for name in figures)
    assert "root-accuracy" in command("status", server).output
    with serving_metrics(Party(server)):
        text = httpx.get(f"http://127.0.0.1:{port}", trust_env=False).text
    values = {m.name: m.samples[0].value for m in text_string_to_metric_families(text)}
    assert "floa_model_accuracy" not in values

    root, module = np.load(server.parent / "auditor-0/data.npz"), floa_app.load(run.folder).model
    right = module(torch.from_numpy(root["inputs"])).argmax(1).numpy() == root["targets"]
    assert values["floa_model_root_accuracy"] == pytest.approx(100 * right.mean())

    (run.folder / "summary.json").write_text(json.dumps(run.summary | {"status": "resumed"}))
    assert status(server)["state"] == "stopped"


def test_whatever_a_party_starts_sends_no_telemetry_and_has_a_place_for_downloads(
    init, monkeypatch
):
    folder, off = init() / "device-0", {"FLWR_TELEMETRY_ENABLED=0", "FLWR_DISABLE_UPDATE_CHECK=1"}
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.delenv("FLWR_DISABLE_UPDATE_CHECK")
    assert off <= {f"{k}={v}" for k, v in starting._environment(Party(folder)).items()}
    Path("floa").write_text("#!/bin/sh\nenv\n")
    Path("floa").chmod(0o700)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    assert off <= set(subprocess.check_output([folder / "start.sh"], text=True).splitlines())

    unit = (folder / "floa-device-0.service").read_text()
    given = " ".join(re.findall("^Environment=(.*)", unit, re.M)).split()
    (writable,) = re.findall("^ReadWritePaths=(.*)", unit, re.M)
    code = "import huggingface_hub.constants as c; print(c.HF_HUB_CACHE, c.HF_XET_CACHE)"
    environment = dict(own.split("=") for own in given) | {"HOME": "/home/floa"}
    caches = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert off <= set(given)
    assert [Path(own).is_relative_to(writable) for own in caches.split()] == [True, True]


def test_a_node_is_healthy_only_in_contact_and_with_a_certificate_that_lasts(init, monkeypatch):
    folder = init() / "device-0"
    with FileLock(folder / ".start.lock"):
        Live(folder).update({"contact": time.time() - 100})
        assert status(folder)["problems"] == ["it has no contact with the server"]
        Live(folder).update({"working": True})
        assert status(folder)["healthy"]
        monkeypatch.setattr(certificates, "_LIFETIME", timedelta(days=20))
        (folder / "soon").mkdir()
        certificates.new_certificates(folder / "soon", "localhost")
        (folder / "soon/ca.crt").replace(folder / "ca.crt")
        assert "valid only until" in status(folder)["problems"][0]


def test_status_and_a_nodes_supervisor_do_without_pytorch():
    code = "import sys, floa_app.status.metrics, floa_app.deploy.starting; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "flwr"} & set(loaded)


def test_logs_have_times_and_a_bound_and_a_strangers_text_stays_one_line(init):
    folder = init() / "device-0"
    configure(folder, log_format="json", log_megabytes=0.03)
    log = Log(Party(folder), shown=False)
    for number in range(2000):
        log(f'\x1b[91mERROR \x1b[0m:     line {number} %s\r\x07"forged\n')
    log.close()
    assert 20_000 < sum(path.stat().st_size for path in folder.glob("floa.log*")) <= 30_000
    last = json.loads((folder / "floa.log").read_text().splitlines()[-1])
    assert (last["level"], last["message"]) == ("ERROR", 'line 1999 %s  "forged')
    assert last["time"].startswith(time.strftime("%Y-", time.gmtime()))


@pytest.mark.parametrize(
    ("ahead", "words"), [(0, "No problem"), (5, "s ahead of the server's"), (-400, "s behind")]
)
def test_check_online_names_the_clock(floa, ahead, words):
    class Late(BaseHTTPRequestHandler):
        def date_time_string(self, timestamp=None):
            return formatdate(time.time() - ahead, usegmt=True)

    with HTTPServer(("127.0.0.1", 0), Late) as server:
        address = f"--address=127.0.0.1:{server.server_port}"
        command("deploy", "init", "f", "num-devices=1", "--split-data", address)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("f/server/server.crt", "f/server/server.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert words in command("deploy", "check", "f/device-0", "--online").output


def test_a_low_port_ipv6_and_many_nodes_in_the_generated_files(floa, monkeypatch):
    assert (
        command("deploy", "init", "f", "--server-only", "--address=[2001:DB8::1]:443").exit_code
        == 0
    )
    server = Party(Path("f/server"))
    assert "CAP_NET_BIND_SERVICE" in Path("f/server/floa-server.service").read_text()
    text = templates.nginx_configuration(server.config, nodes=3000)
    assert "listen [::]:443 ssl" in text
    limits = [int(text.split(key)[1].split(";")[0]) for key in ("conn nodes", "worker_connections")]
    assert 3 * 3000 <= limits[0] <= limits[1] / 2

    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr("socket.create_server", refuse)
    assert "may not listen on port 443" in command("deploy", "check", "f").output
    assert "[ADDRESS]:PORT" in command("deploy", "init", "g", "--address=2001:db8::1").output


def test_a_full_disk_costs_a_device_its_round_and_no_state(init, make_link, monkeypatch):
    folder, write = init("fraction-train=1", "num-server-rounds=3"), Path.write_bytes

    def full(path, content):
        if path.name.startswith(".device-1.2."):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", full)
    run = play(make_link, folder)
    assert "No space left" in refusals(run, 2)[1]
    assert [line["admitted"] for line in run.lines("metrics")] == [4, 3, 4]
    states = sorted(path.name for path in folder.glob("device-1/state/*/*.safetensors"))
    assert states == ["device-1.1.safetensors", "device-1.3.safetensors"]


def test_a_node_keeps_its_data_loaded_until_the_file_changes(init, monkeypatch):
    folder, reads, load = init("trainer=sgd"), [], np.load
    device, request = node(folder / "device-0"), stamped(folder)
    monkeypatch.setattr(np, "load", lambda *a, **k: reads.append(1) or load(*a, **k))
    first, once = device.train(request).tensors["update"], len(reads)
    assert torch.equal(device.train(request).tensors["update"], first)
    assert len(reads) == once
    (folder / "device-1/data.npz").replace(folder / "device-0/data.npz")
    assert not torch.equal(device.train(request).tensors["update"], first)
    edit(folder / "device-0/settings.toml", "local-steps = 5", "local-steps = 6")
    with pytest.raises(ValueError, match="differs from the server's"):
        device.train(request)


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=fl-oa",
        "strategy=fl-oa upload=int8 num-auditors=2",
        "strategy=median",
        "strategy=krum",
    ],
)
def test_updates_on_disk_and_in_pieces_give_the_same_model(init, make_link, monkeypatch, settings):
    folder = init(*settings.split(), "fraction-train=1", "num-devices=5", "checkpoint-every=1")
    in_memory, kinds = play(make_link, folder).weights, []
    monkeypatch.setattr("strategies.protocol.spool.IN_MEMORY", 3000)
    monkeypatch.setattr("strategies.protocol.spool._FILE_SIZE", 6000)
    monkeypatch.setattr("strategies.protocol.updates._VALUES_IN_A_BLOCK", 1000)
    monkeypatch.setattr("floa_app.deploy.pieces.PIECE_SIZE", 2000)
    if "krum" not in settings:
        monkeypatch.setattr("strategies.protocol.updates.Admitted.matrix", None)

    def around(name, behave):
        return lambda own, request: (
            kinds.append(request.metadata.message_type) or behave(own, request)
        )

    run = play(make_link, folder, around, resume_from=1)
    assert_close(run.weights, in_memory)
    assert (kinds.count("query.gather") > 1) == ("fl-oa" in settings)
    assert command("verify", run.folder).exit_code == 0


def test_an_auditor_that_lost_a_piece_gives_no_verdict(init, make_link, monkeypatch):
    from floa_app.deploy import client_app

    monkeypatch.setattr("floa_app.deploy.pieces.PIECE_SIZE", 2000)

    def around(name, behave):
        def restarted(own, request):
            if (request.metadata.message_type, request.metadata.group_id) == ("query.audit", "1"):
                client_app._node.cache_clear()
            behave(own, request)

        return restarted

    first, second = play(make_link, init("fraction-train=1"), around).lines("metrics")
    assert ("lacks earlier pieces" in first["skipped"], second["skipped"]) == (True, "")


def test_an_idle_node_is_answered_when_it_has_mail_and_a_stranger_at_once(monkeypatch):
    monkeypatch.setattr(waiting_room, "LONGEST_WAIT", 600)

    async def superlink(scope, receive, send):
        asked = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200 if asked else 401})
        await send({"type": "http.response.body", "body": b""})

    async def scene():
        transport = httpx.ASGITransport(waiting_room.WaitingRoom(superlink))
        async with httpx.AsyncClient(transport=transport, base_url="http://test/v1") as client:
            asks = [PullMessagesRequest(node={"node_id": k}).SerializeToString() for k in (7, 8)]
            polls = [
                asyncio.create_task(client.post("/fleet/pull-messages", content=own))
                for own in (*asks, b"")
            ]
            await polls[2]
            mail = PushAppMessagesRequest(messages_list=[{"metadata": {"dst_node_id": 7}}])
            await client.post("/runtime/push-messages", content=mail.SerializeToString())
            early = asyncio.create_task(client.post("/fleet/confirm-message-received"))
            await client.post("/fleet/send-node-heartbeat")
            await asyncio.sleep(0.1)
            before = [own.done() for own in (*polls, early)]
            await client.post("/runtime/pull-messages")
            await asyncio.wait_for(asyncio.gather(polls[0], early), 60)
            return before, [own.done() for own in polls]

    assert asyncio.run(scene()) == ([False, False, True, False], [True, False, True])


SMALL_NODE = """
import sys
from pathlib import Path
import floa_app.deploy.supernode, floa_app.status.metrics
from strategies.flower_internals import supernode, worker
from floa_app.deploy.checking import parties_in, problems
from floa_app.deploy.assembly import assemble_party
from floa_app.deploy.node import DeployedNode
from floa_app.deploy.party import Party
from floa_app.deploy.site_survey import answer_of
from floa_app.support.errors import describe
from strategies.audit.messages import AuditRequest

for folder in map(Path, sys.argv[1:]):
    parties = [Party(folder / name) for name in ("device-0", "auditor-0")]
    assert not list(problems(parties))
    device, auditor = (
        DeployedNode({"party": str(p.folder), **p.config.model_dump(by_alias=True)})
        for p in parties
    )
    model = assemble_party(parties[0], parties[0].config).initial_model
    envelope = {"experiment": "0" * 16, "agreement": parties[0].agreement, "round": 1}
    envelope |= {"checkpoints": [], "rewinds": [0], "log-hash": ""}
    answer_of(parties[0], is_sent=True)
    upload = device.train(model.pack().with_header(envelope))
    rule = assemble_party(parties[1], parties[1].config).make_rule().name
    request = AuditRequest(1, rule, model, {0: upload, 1: upload}).pack()
    print(rule, len(auditor.audit(request.with_header(envelope)).header["scores"]))
try:
    import openpyxl
except ImportError as error:
    print(describe(error))
"""


def test_the_small_install_trains_and_audits_tables_and_images(floa, tmp_path):
    data = saved(patients(), tmp_path / "t.csv")
    command("deploy", "init", "table", f"dataset={data}", "num-devices=1", "private=false")
    for name in ("device-0", "auditor-0"):
        configure(f"table/{name}", data=str(data))
    command(
        "deploy", "init", "images", "model=cnn", "image-size=32", "num-devices=1", "--split-data"
    )
    Path("node.py").write_text(SMALL_NODE)
    start = [sys.executable, PROJECT / "tests/small_install.py", "node.py", "table", "images"]
    done = subprocess.run(start, capture_output=True, text=True)
    assert done.stdout.splitlines()[:2] == ["ConeAudit 2", "FLOA 2"], done.stderr
    assert done.stdout.endswith("pip install openpyxl\n")
