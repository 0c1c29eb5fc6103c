"""Flower's internals are used in one package, which refuses to start if one has changed."""

import ast
import importlib
import re
import runpy
import sys
import tomllib
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import uvicorn
from conftest import PROJECT
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import strategy as flowers
from flwr.supercore import sql_mixin
from flwr.supercore.constant import TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink import config_loader
from flwr.superlink.grid import HttpGrid, InMemoryGrid
from flwr.superlink.routers.fleet import router as fleet
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.supernode import start_client_internal as node_loop
from flwr.supernode.fleet_http_client import FleetHttpClient
from helpers import command
from link import sql_state

from floa_app.deploy import starting
from floa_app.deploy.live import Live
from floa_app.deploy.party import Party
from floa_app.deploy.supernode import Owner
from strategies.flower.guarded_grid import GuardedGrid
from strategies.flower_internals import grids, hooks, superlink, supernode, waiting_room
from strategies.flower_internals.bundles import hash_of
from strategies.flower_internals.control import Control
from strategies.flower_internals.hooks import HookError
from strategies.flower_internals.privacy_wrappers import refuse_privacy_wrappers
from strategies.flower_internals.shelf import Shelf, ShelfStore

PACKAGE = PROJECT / "strategies" / "flower_internals"
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}
DOCUMENTED = {
    "flwr.common.log",
    "flwr.clientapp.typing.ClientAppCallable",
    "flwr.clientapp.typing.Mod",
}
PATCHED = [
    (fleet_handlers, "push_messages"),
    (fleet_handlers, "push_object"),
    (sql_mixin, "SQLITE_PRAGMAS"),
    (uvicorn, "run"),
    (node_loop, "_init_connection"),
    (node_loop, "_push_messages"),
]
WRAPPERS = [name for name in flowers.__all__ if name.startswith("DifferentialPrivacy")]


def internals_in(file):
    """The dotted name of all that a file imports from Flower, and that is not public."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (own.name for own in node.names if own.name.split(".")[0] == "flwr")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "flwr":
            known = importlib.import_module(node.module).__all__ if node.module in PUBLIC else ()
            names = {f"{node.module}.{own.name}" for own in node.names if own.name not in known}
            yield from sorted(names - DOCUMENTED - PUBLIC)


def refusal(hook):
    return pytest.raises(HookError, match=rf"{re.escape(hook)}.*needs Flower 1\.42: pip install")


def start(module):
    """Import a module afresh, and install its hooks."""
    names = runpy.run_path(PACKAGE / f"{module}.py", run_name=superlink.__name__)
    if module == "superlink":
        names["install_hooks"](
            SimpleNamespace(push_messages=print, push_object=print, objects=None)
        )
    if module == "supernode":
        names["SuperNode"](bool, print, print).install_hooks()


@pytest.fixture(autouse=True)
def _flower_is_left_unpatched(monkeypatch):
    for module, name in [*PATCHED, (config_loader, "ObjectStoreFactory")]:
        monkeypatch.setattr(module, name, getattr(module, name))


def test_no_other_package_imports_flowers_internals():
    files = [
        f for own in ("floa_app", "strategies", "attacks") for f in (PROJECT / own).rglob("*.py")
    ]
    assert {file.parent for file in files if any(internals_in(file))} == {PACKAGE}


def test_the_release_that_a_refusal_names_is_the_pinned_one():
    required = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any(own.startswith(f"flwr[simulation]>={hooks.NEEDED},<") for own in required)


@pytest.mark.parametrize(
    "module", sorted(f.stem for f in PACKAGE.glob("*.py") if any(internals_in(f)))
)
def test_start_up_refuses_when_any_import_is_renamed(module, monkeypatch, tmp_path):
    start(module)
    for hook in internals_in(PACKAGE / f"{module}.py"):
        owner, _, name = hook.rpartition(".")
        with monkeypatch.context() as renamed, refusal(name):
            renamed.delattr(importlib.import_module(owner), name)
            renamed.delitem(sys.modules, hook, raising=False)
            renamed.setattr(sys.modules[owner], "__path__", [], raising=False)  # nor as a file
            hash_of(tmp_path) if module == "bundles" else start(module)


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        *(("superlink", *own) for own in PATCHED[:4]),
        *(("supernode", *own) for own in PATCHED[4:]),
        *(("privacy_wrappers", flowers, name) for name in WRAPPERS),
        ("superlink", sql_mixin, "_set_sqlite_pragmas"),
        ("superlink", superlink._command, "_run_superlink_http_api"),
        ("supernode", FleetHttpClient, "DeactivateNode"),
        ("downloads", HttpGrid, "_runtime_client"),
        ("downloads", RuntimeHttpClient, "PullObject"),
        ("worker", RuntimeHttpClient, "AcquireTask"),
        ("worker", importlib.import_module("flwr.supernode.runtime.run_clientapp"), "push_message"),
        ("control", ControlHttpClient, "UnregisterNode"),
    ],
    ids=lambda own: getattr(own, "__name__", own),
)
def test_start_up_refuses_when_a_hook_is_renamed(module, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with refusal(name):
        start(module)


@pytest.mark.parametrize("name", ["task_store", "lock_task_store"])
def test_a_node_refuses_when_its_state_is_renamed(name, monkeypatch):
    state = SimpleNamespace(task_store={}, lock_task_store=None)
    delattr(state, name)
    monkeypatch.setattr(supernode.NodeStateFactory, "state", lambda _: state)
    with refusal(f"'{name}'"):
        start("supernode")


@pytest.mark.parametrize(
    ("module", "user", "name"),
    [
        ("superlink", fleet.fleet_push_messages, "push_messages"),
        ("superlink", fleet.fleet_push_object, "push_object"),
        ("superlink", fleet.fleet_push_object, "fleet_handlers"),
        ("superlink", sql_mixin._set_sqlite_pragmas, "SQLITE_PRAGMAS"),
        ("superlink", superlink._command._run_superlink_http_api, "run"),
        ("supernode", node_loop.start_client_internal, "_init_connection"),
        ("supernode", node_loop.start_client_internal, "_push_messages"),
    ],
    ids=lambda own: getattr(own, "__name__", own),
)
def test_start_up_refuses_when_flower_keeps_a_hook_but_uses_another(
    module, user, name, monkeypatch
):
    names = tuple(f"new_{own}" if own == name else own for own in user.__code__.co_names)
    monkeypatch.setattr(user, "__code__", user.__code__.replace(co_names=names))
    with refusal(f"{user.__name__} does not use"):
        start(module)


@pytest.mark.parametrize(
    "path",
    [
        *(f"/v1/fleet/{own}" for own in ("push-messages", "push-object", "pull-messages")),
        "/v1/fleet/confirm-message-received",
        *(f"/v1/runtime/{own}" for own in ("push-messages", "pull-messages")),
    ],
)
def test_the_superlink_refuses_when_a_route_is_renamed(path, monkeypatch):
    runtime = superlink.runtime_router
    (route,) = (own for own in (*fleet.router.routes, *runtime.routes) if own.path == path)
    monkeypatch.setattr(route, "path", f"{path}-v2")
    with refusal(path):
        start("superlink")


def test_flower_goes_through_each_of_the_superlinks_hooks(tmp_path, monkeypatch):
    served = []
    monkeypatch.setattr(uvicorn, "run", lambda app, **_: served.append(app))
    monkeypatch.setattr("flwr.superlink.main.create_app", lambda *_: None)
    gate = SimpleNamespace(push_messages=lambda **_: "envelope", push_object=lambda **_: "piece")
    gate.objects = ShelfStore(Shelf(tmp_path))
    superlink.install_hooks(gate)
    assert config_loader.ObjectStoreFactory("any.db").store() is gate.objects
    assert fleet.fleet_push_messages(None, None) == "envelope"
    assert fleet.fleet_push_object(None, None) == "piece"
    where = SimpleNamespace(host="", port=0, ssl_keyfile=None, ssl_certfile=None)
    superlink._command._run_superlink_http_api(where)
    assert [type(own) for own in served] == [waiting_room.WaitingRoom]
    assert sql_state(tmp_path / "state.db").query("PRAGMA busy_timeout") == [{"timeout": 25_000}]


def test_a_node_forgets_its_finished_tasks_and_no_others(monkeypatch):
    supernode.SuperNode(bool, print, print).install_hooks()
    state = supernode.NodeStateFactory(supernode.ObjectStoreFactory()).state()
    state.task_store |= {1: SimpleNamespace(finished_at="now"), 2: SimpleNamespace(finished_at="")}
    pushed = []
    monkeypatch.setattr(supernode, "_push_messages", lambda state: pushed.extend(state.task_store))
    node_loop._push_messages(state=state)
    assert (pushed, list(state.task_store)) == ([1, 2], [2])


def test_a_nodes_connection_vets_apps_waits_for_mail_and_wakes_the_worker(monkeypatch):
    def ended(*_):
        raise supernode.RunNotRunningException

    mail, seen = iter([None, "message"]), []
    forged = supernode.Fab("hash", b"app", {"owner": "{}"})
    calls = 7, mail.__next__, None, None, lambda *_: forged, ended, None, lambda *_: None
    monkeypatch.setattr(supernode, "_init_connection", lambda **_: nullcontext(calls))
    monkeypatch.setattr(supernode, "_sign_off", lambda id_, _: seen.append(f"signed off {id_}"))
    monkeypatch.setattr(supernode, "_push_messages", lambda state: seen.append("send"))
    supernode.SuperNode(
        lambda _: False, seen.append, lambda _: seen.append("work"), 5
    ).install_hooks()
    with node_loop._init_connection() as (_, receive, _, _, get_fab, pull, _, confirm):
        assert receive() == "message"
        assert "owner" not in get_fab("hash", 1).verifications
        with pytest.raises(RuntimeError, match="has ended"):
            pull(1, "piece")
        confirm(1, "message")
        for _ in range(2):
            node_loop._push_messages(
                state=SimpleNamespace(task_store={}, lock_task_store=nullcontext())
            )
    assert seen == ["signed off 5", 7, 7, 7, "work", "send", "send"]


@pytest.fixture
def device(floa):
    command("deploy", "init", "f", "num-devices=1", "--split-data")
    return Party(Path("f/device-0").absolute())


def test_a_node_says_why_it_cannot_start_and_does_not_try_again(device, monkeypatch):
    @contextmanager
    def in_this_process(arguments, *_):
        monkeypatch.setattr(sys, "argv", ["", *arguments[4:]])
        importlib.import_module(arguments[3]).main()
        yield SimpleNamespace(wait=int)

    monkeypatch.setattr(starting, "running", in_this_process)
    monkeypatch.setattr(starting, "_why_it_ended", lambda _: pytest.fail("it tries again"))
    monkeypatch.delattr(node_loop, "_init_connection")
    done = command("deploy", "start", device.folder)
    assert done.exit_code == 2
    assert re.search(r"_init_connection.*needs Flower 1\.42", done.output)


def test_a_refused_app_is_in_the_nodes_status_until_an_approved_one_comes(device):
    owner, (approved,) = Owner(device), device.approved_apps()
    assert not owner.approves("0" * 64)
    assert "not in approved-apps.txt" in Live(device.folder).facts["error"]
    assert owner.approves(approved)
    assert not Live(device.folder).facts["error"]


def test_a_node_loads_nothing_that_only_the_server_needs(sandbox):
    program = (
        "import sys, floa_app.deploy.starting; assert 'flwr' not in sys.modules;"
        "from strategies.flower_internals import failures, supernode, worker;"
        "print([own for own in sys.modules if own.startswith('strategies.flower_internals.')])"
    )
    done = sandbox.run(sys.executable, "-c", program, cwd=PROJECT)
    loaded = {own.rpartition(".")[2] for own in ast.literal_eval(done.output)}
    assert loaded == {"failures", "hooks", "inflating", "supernode", "worker"}


def test_a_simulation_is_known_inside_our_own_wrapper():
    grid = InMemoryGrid(SimpleNamespace(state=lambda: None))
    grid._run = SimpleNamespace(primary_task_type=TaskType.SERVER_APP)
    assert grids.is_simulation(GuardedGrid(grid))


def test_the_superlink_admits_only_the_keys_given():
    calls, control = Mock(), Control("127.0.0.1:1", None)
    listed = [(1, b"kept", "online"), (2, b"revoked", "offline"), (3, b"back", "unregistered")]
    calls.ListNodes().nodes_info = [Mock(node_id=n, public_key=k, status=s) for n, k, s in listed]
    control._client = calls
    assert control.admit_only([b"kept", b"back", b"new"]) == ([b"revoked"], [b"back", b"new"])
    assert [own.args[0].node_id for own in calls.UnregisterNode.mock_calls] == [2]
    assert [own.args[0].public_key for own in calls.RegisterNode.mock_calls] == [b"back", b"new"]


@pytest.mark.parametrize("name", WRAPPERS)
def test_each_privacy_wrapper_is_noticed_among_the_callers(name):
    inner = SimpleNamespace(configure_train=lambda *_: refuse_privacy_wrappers() or [])
    options = {"clipping_norm": 1} if "Fixed" in name else {"clipped_count_stddev": 9}
    wrapper = getattr(flowers, name)(inner, noise_multiplier=1, num_sampled_clients=2, **options)
    assert inner.configure_train() == []
    with pytest.raises(ValueError, match="equal weights"):
        wrapper.configure_train(1, ArrayRecord(), ConfigRecord(), None)
