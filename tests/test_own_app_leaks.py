"""In someone's own Flower app: what leaves a node, and who gets the updates."""

import sys

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid
from link import running
from test_any_app import simulated

from floa_app.simulation.shared_nodes import SharedNodes
from floa_app.support.errors import InputError
from strategies import RobustStrategy, find_auditor, make_auditor_key, private_mod, serve_auditor
from strategies.flower import wire
from strategies.flower_internals.grids import is_simulation
from strategies.protocol.packets import RefusedError
from strategies.rules.fltrust import FLTrust

SIZE = 3000
SECRET = "Ada Lovelace in /srv/ward-7.csv"
KINDS = ["train", "train.custom", "evaluate", "query", "query.audit", "query.role"]


def node(**config):
    return Context(0, 0, config, RecordDict(), {})


@pytest.fixture
def ask(make_link, tmp_path):
    """What the server receives from a private device with this handler."""

    def asked(kind, handler, key=None, size=SIZE, **options):
        link, mod = make_link(), private_mod(key or make_auditor_key(tmp_path), **options)
        device = link.connect(running(lambda *own: mod(*own, handler), node()))
        content = {"arrays": ArrayRecord({"w": torch.zeros(size)}), "config": ConfigRecord()}
        ids = link.grid.push_messages([Message(RecordDict(content), device, kind, group_id="1")])
        (reply,) = link.grid.pull_messages(ids)
        return reply

    return asked


def replying(**records):
    return lambda message, context: Message(RecordDict(records), reply_to=message)


def ones(name="w"):
    return ArrayRecord({name: torch.ones(SIZE)})


@pytest.mark.parametrize("kind", KINDS)
def test_no_clear_array_leaves_whatever_is_asked(ask, kind):
    reply = ask(kind, replying(arrays=ones()))
    if kind.startswith("train"):
        (sent,) = wire.from_content(reply.content).tensors.values()
        assert sent.unique().numel() > SIZE
    else:
        assert "sends arrays only from training" in reply.error.reason


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("listed", [[], ["loss", "update", "absent"]])
def test_only_listed_numbers_leave_beside_the_share(ask, kind, listed):
    trains = kind.startswith("train")
    records = {
        SECRET: MetricRecord({"loss": 0.5, "update": [1.0] * SIZE, SECRET: 7}),
        "more": MetricRecord({"age": 36}),
        "config": ConfigRecord({"note": SECRET, "weights": bytes(SIZE)}),
        "arrays": ones() if trains else ArrayRecord(),
    }
    sent = dict(ask(kind, replying(**records), metrics=listed).content)
    assert dict(sent.pop("metrics", {})) == ({"loss": 0.5} if listed else {})
    if trains:
        assert dict(sent.pop("floa")) == {"json": '{"version": 1, "holds": "share"}'}
        assert list(sent.pop("arrays")) == ["update"]
    assert sent == {}


def test_one_metrics_name_is_not_taken_for_its_letters(tmp_path):
    with pytest.raises(ValueError, match="a list of names"):
        private_mod(tmp_path, metrics="loss")


def raising(error):
    def fail(*_):
        raise error

    return fail


FAILURES = {
    "exception": raising(KeyError(SECRET)),
    "one of ours": raising(RefusedError(SECRET)),
    "exit": lambda *_: sys.exit(SECRET),
    "error": lambda message, _: Message(Error(1815, SECRET), reply_to=message),
}


@pytest.mark.parametrize("kind", ["train", "evaluate", "query.audit"])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_devices_failure_has_a_fixed_reason_and_its_cause_in_its_own_log(
    ask, caplog, kind, failure
):
    error = ask(kind, FAILURES[failure]).error
    assert error.reason == "this private device failed; its own log has the cause"
    assert error.code != 1815
    assert SECRET in caplog.text


def test_what_the_mod_itself_refuses_names_no_array_and_no_file(ask, caplog, tmp_path):
    extra = ArrayRecord({**ones(), **ones(SECRET)})
    assert "Ada" not in ask("train", replying(arrays=extra)).error.reason
    assert SECRET in caplog.text
    assert "ward" not in ask("train", replying(), key=tmp_path / "ward.pub").error.reason
    assert "ward.pub" in caplog.text
    small = replying(arrays=ArrayRecord({"w": torch.ones(10)}))
    assert "so small a model" in ask("train", small, size=10).error.reason


def connected(link, app, roles):
    @app.train()
    def train(message, context):
        weights = message.content["arrays"].to_torch_state_dict()["w"] + 1 + torch.rand(SIZE)
        return Message(RecordDict({"arrays": ArrayRecord({"w": weights})}), reply_to=message)

    return [link.connect(running(app, role)) for role in roles]


def one_round(link, strategy):
    strategy.start(link.grid, ArrayRecord({"w": torch.zeros(SIZE)}), num_rounds=1)
    return strategy.last_round


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("failing", ["train", "data", "is_auditor"])
def test_an_auditors_failure_tells_the_server_nothing_of_the_root_data(
    make_link, caplog, tmp_path, private, failing
):
    link, fail = make_link(), raising(ValueError(SECRET))
    app = ClientApp(mods=[private_mod(make_auditor_key(tmp_path))] if private else [])
    given = {"model": torch.nn.Linear(1, 1)} if failing == "data" else {"train": lambda s, _: s}
    serve_auditor(app, "fltrust", **given | {failing: fail}, private=tmp_path if private else None)
    auditor, *_ = connected(link, app, [node(role="auditor"), node(), node(), node()])
    result = one_round(link, RobustStrategy("fltrust", auditor=auditor, private=private))
    assert result.skipped.endswith("the node failed: the auditor failed; its own log has the cause")
    assert SECRET in caplog.text


def test_an_auditor_still_says_what_is_wrong_with_the_request(make_link):
    link, app = make_link(), ClientApp()
    serve_auditor(app, "fl-oa", lambda state, _: state)
    auditor, *_ = connected(link, app, [node(role="auditor"), node(), node()])
    assert (
        "the auditor runs FLOA"
        in one_round(link, RobustStrategy("fltrust", auditor=auditor)).skipped
    )


def test_a_real_node_that_claims_the_role_is_not_even_asked(make_link):
    link, asked = make_link(), []
    link.connect(lambda _, request: asked.append(request))
    with pytest.raises(ValueError, match="pass auditor=<node id>"):
        find_auditor(link.grid, timeout=1)
    with pytest.raises(InputError, match="on real nodes, use `floa deploy`"):
        SharedNodes(None, link.grid, None, 1)
    assert asked == []


def test_only_what_flower_gives_the_server_makes_a_simulation(make_link):
    state = LinkStateFactory(":flwr-in-memory:", NoOpFederationManager(), ObjectStoreFactory())
    link = make_link()
    assert [is_simulation(own) for own in (InMemoryGrid(state), link.grid, object())] == [1, 0, 0]
    assert is_simulation(simulated(link).grid)


@pytest.mark.parametrize("is_real", [True, False])
def test_a_real_auditor_draws_from_a_secret_though_its_config_is_a_simulations(make_link, is_real):
    drawn = set()

    class Drawing(FLTrust):
        def judge(self, updates, context):
            drawn.add(context.generator.initial_seed())
            return super().judge(updates, context)

    for _ in range(2):
        link, app = make_link() if is_real else simulated(make_link()), ClientApp()
        serve_auditor(app, Drawing(), lambda state, _: {"w": state["w"] + 1})
        roles = [node(**{"partition-id": k, "num-partitions": 3}) for k in range(3)]
        one_round(link, RobustStrategy(Drawing(), auditor=connected(link, app, roles)[-1]))
    assert len(drawn) == (2 if is_real else 1)
