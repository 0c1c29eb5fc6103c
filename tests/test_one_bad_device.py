"""Whatever one device does on Flower's real grid, the round ends in time and the others count."""

import json
import math
import random
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.app.message import make_message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_id,
    get_object_tree,
)
from helpers import assert_close, normal
from link import running

from strategies import RobustStrategy, serve_auditor
from strategies.flower import wire
from strategies.flower_internals.gate import Gate, ReplyLimit
from strategies.protocol.packets import Packet
from strategies.rules import build

TIMEOUT = 10.0
START = {"w": torch.ones(6), "count": torch.tensor(3)}


def reply_to(request, update):
    state = request.content["arrays"].to_torch_state_dict()
    trained = {"w": state["w"] + update, "count": state["count"] + 1}
    return Message(RecordDict({"arrays": ArrayRecord(trained)}), reply_to=request)


def rewritten(message, **metadata):
    message.metadata.__dict__.update({f"_{name}": value for name, value in metadata.items()})
    return message


def true_envelope(case):
    return {"src_node_id": case.node.id, "reply_to_message_id": case.request.metadata.message_id}


def late(case):
    case.node.link.clock.after(TIMEOUT + case.draws.uniform(1, 9), lambda: case.send(case.reply))


def slow(case):
    case.send(case.reply, pause=case.draws.uniform(TIMEOUT / 3, 2 * TIMEOUT))


def silent(case):
    pass


def lost(case):
    case.node.link.state.deactivate_node(case.node.id)


def crashing(case):
    case.send(Message(Error(2, "trace\nback\nout of battery\x1b[2J"), reply_to=case.request))


def incomplete_tree(case):
    tree = node = get_object_tree(case.reply)
    for _ in range(case.draws.randrange(3)):
        node = node.children[0]
    del node.children[0]
    case.send(case.reply, tree=tree)


def send_raw(case, kind, body, *children):
    """The reply's envelope, around a root object that Flower's classes would never write."""
    root = f"{kind} {','.join(c.object_id for c in children)} {len(body)}".encode() + b"\0" + body
    contents = {i: o.deflate() for c in children for i, o in get_all_nested_objects(c).items()}
    tree = ObjectTree(object_id=get_object_id(root), children=map(get_object_tree, children))
    case.send(case.reply, tree=tree, contents={**contents, tree.object_id: root})


def junk(case):
    kind = case.draws.choice(["Message", "RecordDict", "Array", "ArrayChunk"])
    send_raw(case, kind, case.draws.randbytes(40))


def exploding(case):
    """A megabyte that names itself a hundred thousand times."""
    about = {"dtype": "float32", "shape": [1], "stype": "x", "arraychunk_ids": [0] * 100_000}
    send_raw(case, "Array", json.dumps(about).encode(), ArrayChunk(memoryview(bytes(2**20))))


def unreadable_array(case):
    case.reply.content["arrays"]["w"] = Array("float32", (6,), "numpy.ndarray", b"junk" * 9)
    case.send(case.reply)


def deep_header(case):
    text = '{"holds":' + "[" * (depth := case.draws.randrange(800, 1000)) + "]" * depth + "}"
    case.reply.content["floa"] = ConfigRecord({"json": text})
    case.send(case.reply)


def repeated(case):
    case.send(case.reply)
    for factor in (100, 200):
        case.send(reply_to(case.request, factor * case.update))


def false_name_inside(case):
    case.send(rewritten(case.reply, src_node_id=case.victim), true_envelope(case))


def false_request_inside(case):
    case.send(rewritten(case.reply, reply_to_message_id="0" * 64), true_envelope(case))


def false_name_outside(case):
    case.send(case.reply, {"src_node_id": case.victim})


def guessed_request(case):
    """It knows the victim's node id, and when its request was made to the microsecond."""
    state = case.node.link.state
    for theirs in state.query("SELECT created_at FROM message_ins"):
        guess = make_message(case.request.metadata, case.request.content)
        rewritten(guess, dst_node_id=case.victim, created_at=theirs["created_at"])
        forged = {"src_node_id": case.victim, "reply_to_message_id": guess.object_id}
        case.send(rewritten(case.reply, **forged))


def speaking_as_the_server(case):
    stray = rewritten(case.reply, src_node_id=SUPERLINK_NODE_ID, reply_to_message_id="")
    case.send(stray, pause=case.draws.choice([0, 1000]))


def endless_life(case):
    case.send(case.reply, {"ttl": math.nan})


def false_pieces(case):
    """Every honest reply holds the same counter, which it describes falsely first."""
    tree = get_object_tree(case.reply)
    shared = case.reply.content["arrays"]["count"].object_id
    tree.children.append(ObjectTree(object_id=shared, children=[ObjectTree(object_id="f" * 64)]))
    del tree.children[0]
    case.send(case.reply, tree=tree, pause=1000)


NO_REPLY = "no reply before the deadline"
# For each, how the device's reason starts on Flower's own SuperLink, and behind our gate.
REFUSED = "the node failed: the SuperLink refused its reply"
FAULTS = {
    late: (NO_REPLY, NO_REPLY),
    slow: ("its reply had not fully arrived", NO_REPLY),
    silent: (NO_REPLY, NO_REPLY),
    lost: ("the SuperLink reports: Error: Node Unavailable",) * 2,
    crashing: ("the node failed: out of battery",) * 2,
    incomplete_tree: ("its reply is incomplete", REFUSED),
    junk: ("its reply is not a readable message",) * 2,
    exploding: ("its reply is over the limit",) * 2,
    unreadable_array: ("'w' is not a readable array",) * 2,
    deep_header: ("its header is",) * 2,
    repeated: ("", ""),
    false_name_inside: ("its reply claims to be from another node",) * 2,
    false_request_inside: ("its reply claims to answer another request",) * 2,
    false_name_outside: (NO_REPLY, NO_REPLY),
    guessed_request: (NO_REPLY, NO_REPLY),
    speaking_as_the_server: (NO_REPLY, NO_REPLY),
    endless_life: ("the SuperLink cannot read its reply", NO_REPLY),
    false_pieces: (None, NO_REPLY),  # on Flower's own SuperLink it does cost the others their say
}
CASES = [(fault, gated) for fault in FAULTS for gated in (0, 1) if FAULTS[fault][gated] is not None]


def gate(folder):
    ReplyLimit.for_model(100, len(START)).write(folder)
    return Gate(folder)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("fault", "gated"), CASES, ids=lambda v: getattr(v, "__name__", v))
def test_the_round_ends_by_its_deadline_and_every_honest_update_counts(
    make_link, tmp_path, fault, gated, seed
):
    draws = random.Random(f"{fault.__name__} {seed}")
    link = make_link(gate(tmp_path)) if gated else make_link()
    count = draws.randint(3, 5)
    updates, bad, ids = normal(count, 6, seed=seed), draws.randrange(count), []

    def behave(node, request):
        number = ids.index(node.id)
        reply = reply_to(request, updates[number])
        if number == bad:
            parts = {"node": node, "request": request, "reply": reply, "update": updates[bad]}
            fault(SimpleNamespace(**parts, send=node.send, draws=draws, victim=ids[bad - 1]))
        else:  # at any time, and some of them piece by piece
            delay, pause = draws.uniform(0.1, TIMEOUT - 3), draws.choice([0, 0.1])
            link.clock.after(delay, lambda: node.send(reply, pause=pause))

    ids += [link.connect(behave) for _ in range(count)]
    strategy = RobustStrategy("fedavg")
    result = strategy.start(link.grid, ArrayRecord(START), num_rounds=1, timeout=TIMEOUT)

    assert link.clock.now < TIMEOUT + 2
    reasons = {record.device: record.reason for record in strategy.last_round.records}
    own = reasons.pop(ids[bad])
    assert own.startswith(FAULTS[fault][gated]) and own.isprintable()
    assert bool(own) == (fault is not repeated)
    assert list(reasons.values()) == [""] * (count - 1)
    counted = [k for k in range(count) if k != bad or fault is repeated]
    assert_close(result.arrays.to_torch_state_dict()["w"], 1 + updates[counted].mean(dim=0))


def test_the_gate_refuses_a_reply_over_the_limit_before_it_is_stored(make_link, tmp_path):
    link = make_link(gate(tmp_path))

    def behave(node, request):
        node.send(Message(wire.to_content(Packet({}, {"w": normal(2**21)})), reply_to=request))

    link.connect(behave)
    strategy = RobustStrategy("fedavg", min_available_nodes=1)
    strategy.start(link.grid, ArrayRecord(START), num_rounds=1, timeout=TIMEOUT)
    assert "it is over the limit of 4,194,404 bytes" in strategy.last_round.records[0].reason
    assert link.state.get_run_info(run_ids=[link.run_id])[0].bytes_recv < 10_000


def test_in_a_users_own_loop_a_reply_counts_only_for_its_request(make_link):
    link = make_link()
    ids = sorted(link.connect(lambda node, request: None) for _ in range(3))
    strategy = RobustStrategy("fedavg")
    requests = strategy.configure_train(1, ArrayRecord(START), ConfigRecord(), link.grid)
    link.grid.push_messages(requests)
    honest = [reply_to(request, torch.ones(6)) for request in requests[:2]]
    liar = rewritten(reply_to(requests[2], torch.full((6,), math.nan)), src_node_id=ids[0])
    arrays, _ = strategy.aggregate_train(1, [liar, *honest, liar, reply_to(requests[1], 9)])
    assert arrays.to_torch_state_dict()["w"].tolist() == [2] * 6
    assert [bool(record.reason) for record in strategy.last_round.records] == [False, False, True]


def test_a_subclass_may_send_requests_of_its_own(make_link):
    class Own(RobustStrategy):
        def configure_train(self, *arguments):
            asked = super().configure_train(*arguments)
            return [Message(m.content, m.metadata.dst_node_id, "train.mine") for m in asked]

    link = make_link()
    for _ in range(2):
        link.connect(lambda node, request: node.send(reply_to(request, 1.0)))
    result = Own("fedavg").start(link.grid, ArrayRecord(START), num_rounds=2)
    assert result.arrays.to_torch_state_dict()["w"].tolist() == [3] * 6


def test_a_users_own_grid_keeps_its_way_of_sending(make_link):
    make_link()  # for the identity that Flower gives each message
    grid = SimpleNamespace(
        get_node_ids=lambda: [5, 6],
        send_and_receive=lambda messages, timeout: [reply_to(m, 1.0) for m in messages],
    )
    result = RobustStrategy("median").start(grid, ArrayRecord(START), num_rounds=2)
    assert result.arrays.to_torch_state_dict()["w"].tolist() == [3] * 6


def own_app(link, rule, count=2, **options):
    """Devices that add 1 to every weight, and an auditor. Returns the auditor's id."""
    app = ClientApp()
    app.train()(lambda message, context: reply_to(message, 1.0))
    serve_auditor(app, rule, lambda state, _: {**state, "w": state["w"] + 1}, **options)
    roles = [{"role": "auditor"}, *[{"role": "device"}] * count]
    auditor, *_ = [link.connect(running(app, Context(0, 0, r, RecordDict(), {}))) for r in roles]
    return auditor


@pytest.mark.parametrize(("kappa", "warnings"), [(0.2, 1), (0.3, 0)])
def test_options_that_the_auditor_lacks_draw_one_warning(make_link, caplog, kappa, warnings):
    link = make_link()
    strategy = RobustStrategy(build("fl-oa", kappa=kappa), auditor=own_app(link, "fl-oa"))
    strategy.start(link.grid, ArrayRecord(START), num_rounds=2)
    said = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert ["kappa=0.2" in text and "kappa=0.3" in text for text in said] == [True] * warnings


def test_on_real_nodes_the_strategy_and_the_auditor_draw_from_secrets(make_link):
    drawn = []

    class Drawing(type(build("fedavg"))):
        def judge(self, updates, context):
            drawn.append(context.generator.initial_seed())
            return super().judge(updates, context)

    for at_auditor in (False, True):
        for given in ({}, {}, {"seed": 0}, {"seed": 0}):
            link, Drawing.needs_root = make_link(), at_auditor
            strategy = RobustStrategy(Drawing(), auditor=own_app(link, Drawing(), **given), **given)
            strategy.start(link.grid, ArrayRecord(START), num_rounds=1)
        first, second, seeded, again = drawn[-4:]
        assert len({first, second, seeded}) == 3
        assert seeded == again
