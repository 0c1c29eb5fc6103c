"""Admission, encodings, buffers and the exchange with the auditor."""

import io
import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.serde import recorddict_to_proto
from helpers import QuadraticRoot, assert_close, normal

from floa_app.training.state import MemoryStore
from strategies.audit.auditor import Auditor
from strategies.audit.judge import AuditorLostError, Judge
from strategies.audit.messages import AuditRequest
from strategies.audit.protocol import Clear, valid_replies
from strategies.flower import wire
from strategies.protocol.admission import admit_all
from strategies.protocol.buffers import combine_buffers, plausible_buffers
from strategies.protocol.encodings import ENCODINGS, encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, RefusedError
from strategies.results import RoundResult
from strategies.round import Server, play_round
from strategies.rules import RULES, Context, build
from strategies.rules.base import decide
from strategies.server_steps import DriftCorrection

BUFFERS = {"bn.running_var": torch.ones(2), "bn.num_batches_tracked": torch.tensor(4)}
MODEL = GlobalModel.of({"w": torch.ones(2, 2), "b": torch.ones(1), **BUFFERS})
GOOD = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0])


def upload(update=GOOD, encoding="float32", **buffers):
    return encode_upload(update, BUFFERS | {f"bn.{k}": v for k, v in buffers.items()}, encoding)


def weights(**changes):
    state = {
        "b": torch.tensor([6.0]),
        "w": torch.tensor([[2.0, 3.0], [4.0, 5.0]]),
        **BUFFERS,
        **changes,
    }
    return Packet({}, {name: tensor for name, tensor in state.items() if tensor is not None})


def server_for(rule, learning_rate=1.0, **options):
    return Server(Judge(build(rule, **options)), learning_rate=learning_rate)


def play(server, replies, ask=None, round_=1, model=MODEL):
    transport = SimpleNamespace(
        devices=lambda: list(replies),
        collect=lambda round_, model, selected: replies.items(),
        audit=lambda request: {"auditor": ask(request)},
    )
    return play_round(
        server_for(server) if isinstance(server, str) else server, transport, round_, model
    )


BAD = {
    "NaN or infinity": upload(GOOD * math.nan),
    "holds NaN": upload(GOOD * math.inf, "int8"),
    "overflows": upload(GOOD * 1e30),
    "is zero": upload(0 * GOOD),
    "shape (4,)": upload(GOOD[:4]),
    "type torch.float64": upload(GOOD.double()),
    "negative variance": upload(running_var=-torch.ones(2)),
    "running_var' holds NaN": upload(running_var=torch.tensor([1, math.inf])),
    "type torch.float32": upload(num_batches_tracked=torch.tensor(4.0)),
    "unknown encoding": Packet({"holds": "update", "encoding": ["x"]}, upload().tensors),
    "neither": Packet({"holds": {}}, upload().tensors),
    "version 2": Packet({**upload().header, "version": 2}, upload().tensors),
    "lacks the tensor 'b'": weights(b=None),
    "the model lacks": weights(extra=GOOD),
    "shape (4, 1)": weights(w=torch.ones(4, 1)),
    "timed out": Failure("timed out\x1b[2J"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_reply_costs_only_itself(cause):
    result = play("fedavg", {0: BAD[cause], 1: upload(), 2: weights()})
    assert_close(result.model.weights, 1 + GOOD)
    assert [record.weight for record in result.records] == [0, 0.5, 0.5]
    assert cause in result.records[0].reason
    assert result.records[0].reason.isprintable()


def test_what_a_device_says_of_itself_gives_it_no_weight():
    boastful = Packet({**upload().header, "num-examples": 10**9}, upload(3 * GOOD).tensors)
    result = play(server_for("fedavg", 0.5), {0: boastful, 1: upload()})
    assert_close(result.model.weights, 1 + GOOD)


def test_divergence_is_equation_16():
    result = play("fedavg", {0: upload(), 1: upload(3 * GOOD)})
    assert result.divergence == pytest.approx(55)  # both lie ‖GOOD‖ from their mean


def test_a_round_that_breaks_a_precondition_is_skipped():
    replies = {k: upload(GOOD + k) for k in range(6)} | {6: Failure("gone")}
    result = play(server_for("bulyan", f=1), replies)
    assert result.model is MODEL
    assert "4f + 3 = 7" in result.skipped
    assert [record.reason for record in result.records] == [result.skipped] * 6 + ["gone"]


def auditor(root_update, rule="fltrust"):
    root = QuadraticRoot(root_update)
    root.buffers = lambda: BUFFERS
    return lambda packet: Clear().answer(
        Auditor(build(rule), lambda *_: root, MemoryStore()), packet
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_server_sums_exactly_what_was_audited(encoding):
    sent, seen = upload(GOOD / 7, encoding), []

    def ask(request):
        seen.extend([request, auditor(GOOD)(request)])
        return seen[1]

    result = play("fltrust", {3: sent}, ask)
    assert torch.equal(seen[0].tensors["3/update"], sent.tensors["update"])
    assert not seen[1].tensors
    decoded = ENCODINGS[encoding].decode(sent.tensors)
    assert_close(result.model.weights - 1, decoded * GOOD.norm() / decoded.norm(), 1e-6)
    assert (result.bytes_to_auditor, result.bytes_from_auditor) == (seen[0].size, seen[1].size)


@pytest.mark.parametrize("root_update", [-GOOD, 0 * GOOD])
def test_without_trust_the_model_stays(root_update):
    result = play("fltrust", {0: upload()}, auditor(root_update))
    assert result.model is MODEL
    assert result.skipped == "no update was trusted"


@pytest.mark.parametrize(
    "change",
    [
        {"nonce": "old"},
        {"round": 9},
        {"devices": [5]},
        {"scores": [-1.0]},
        {"scores": [1, 1]},
        {"scales": [math.nan]},
        {"scores": "x"},
        {"reasons": None},
        {"scores": [10**400]},
    ],
)
def test_a_bad_verdict_never_leads_to_averaging(change):
    server = server_for("fltrust")

    def ask(request):
        return Packet({**auditor(GOOD)(request).header, **change})

    for round_ in (1, 2):
        result = play(server, {0: upload()}, ask, round_)
        assert result.model is MODEL
        assert "no valid verdict" in result.skipped
    with pytest.raises(AuditorLostError, match="3 rounds in a row"):
        play(server, {0: upload()}, ask, 3)


def test_a_valid_verdict_resets_the_count_of_missed_ones():
    server, skipped = server_for("fltrust"), []
    for round_ in range(1, 7):
        ask = auditor(GOOD) if round_ % 3 == 0 else lambda request: Failure("down")
        skipped.append(bool(play(server, {0: upload()}, ask, round_).skipped))
    assert skipped == [True, True, False] * 2


@pytest.mark.parametrize(("valid", "count"), [(1, 1), (1, 2), (1, 3), (2, 3), (2, 4), (3, 4)])
def test_a_verdict_needs_more_than_half_of_the_auditors(valid, count):
    replies = {str(k): Packet() if k < valid else Failure("down") for k in range(count)}
    result = RoundResult(None)
    with nullcontext() if valid > count / 2 else pytest.raises(RefusedError, match=r"^down$"):
        assert len(valid_replies(lambda _: replies, Packet(), str, result)) == valid
    assert result.auditor_failures == [""] * valid + ["down"] * (count - valid)


def test_the_auditor_refuses_to_run_another_rule():
    assert "expects the rule FLOA" in play("fl-oa", {0: upload()}, auditor(GOOD)).skipped


def test_buffers_keep_their_type_and_are_never_extrapolated():
    replies = {
        k: upload(running_var=torch.full((2,), v), num_batches_tracked=torch.tensor(9))
        for k, v in enumerate([2.0, 3.0, 1e9])
    }
    buffers = play(server_for("fedavg", 10), replies).model.buffers
    assert buffers["bn.running_var"].tolist() == [3, 3]
    assert buffers["bn.num_batches_tracked"].dtype == torch.int64
    offered = [{"x": torch.tensor(v)} for v in (1.0, 2.0, 3.0)]
    assert combine_buffers(offered[0], offered, torch.tensor([0.0, 0.2, 0.8]))["x"] == 3


def test_buffers_are_no_way_around_the_audit():
    replies = {
        k: upload(running_var=torch.full((2,), v)) for k, v in enumerate([1.1, 9.0, 9.0, 9.0])
    }
    result = play("fltrust", replies, auditor(GOOD))
    assert_close(result.model.buffers["bn.running_var"], [1.1, 1.1])
    assert "buffers" in result.records[1].reason
    assert plausible_buffers(
        {}, {"x": torch.ones(2)}, [{"x": torch.full((2,), 1e4)}], torch.tensor([True])
    ) == [False]


def near(update, spread=0.1):
    """Five honest uploads around `update`, whose variances lie between 1 and 2."""
    return {
        k: upload(update + spread * normal(5, seed=k), running_var=torch.full((2,), 1 + k / 5))
        for k in range(1, 6)
    }


RUINOUS = [
    {"running_var": torch.full((2,), 1e30)},
    {"running_var": torch.tensor([1.5, 20.0])},
    {"num_batches_tracked": torch.tensor(2**62)},
]


@pytest.mark.parametrize("ruinous", RUINOUS, ids=range(3))
@pytest.mark.parametrize(
    "rule", ["krum", "nnm+krum", "geometric-median", "foolsgold", "multi-krum"]
)
def test_a_device_that_wins_the_rule_does_not_decide_the_buffers(rule, ruinous):
    replies = near(GOOD) | {0: upload(GOOD, **ruinous)}
    result = play(server_for(rule, **({"m": 1} if rule == "multi-krum" else {})), replies)
    assert result.records[0].weight == 1 or "krum" not in rule or "+" in rule
    assert result.model.buffers["bn.running_var"].max() <= 2
    assert result.model.buffers["bn.num_batches_tracked"] == 4
    assert "buffers are far" in result.records[0].reason or result.records[0].weight < 0.5


def test_an_honest_winner_keeps_its_buffers():
    result = play("krum", near(GOOD) | {0: upload(GOOD, running_var=torch.full((2,), 1.9))})
    assert_close(result.model.buffers["bn.running_var"], [1.9, 1.9])


@pytest.mark.parametrize("count", [1, 2])
def test_without_a_majority_to_ask_buffers_move_by_thirty_times_at_most(count):
    model = GlobalModel(MODEL.layout, MODEL.weights, {"mean": torch.tensor([2.0, 0.0, -math.inf])})
    sent = [torch.tensor([-1e30, -0.5, -math.inf]), torch.tensor([2.0, 0.0, -math.inf])]
    replies = {k: encode_upload(GOOD, {"mean": sent[k]}, "float32") for k in range(count)}
    assert play("fedavg", replies, model=model).model.buffers["mean"].tolist() == [
        -58,
        -0.5,
        -math.inf,
    ]


@pytest.mark.parametrize("ruinous", RUINOUS, ids=range(3))
def test_a_device_that_alone_is_trusted_is_not_the_measure_of_its_own_buffers(ruinous):
    result = play("fltrust", near(-GOOD) | {0: upload(GOOD, **ruinous)}, auditor(GOOD))
    assert result.records[0].weight == 1
    assert all(torch.equal(result.model.buffers[name], BUFFERS[name]) for name in BUFFERS)


def test_no_majority_overrules_the_oracles_buffers():
    replies = {k: upload(running_var=torch.full((2,), 1e30 if k else 2.0)) for k in range(4)}
    server = server_for("oracle", misbehaves=lambda round_, device: device > 0)
    assert play(server, replies).model.buffers["bn.running_var"].tolist() == [2, 2]


def test_a_skipped_round_leaves_the_server_steps_state():
    server = Server(Judge(build("fedavg")), learning_rate=1e30, steps=[DriftCorrection(1)])
    assert (
        play(server, {0: upload(1e15 * GOOD)}).skipped == "the step would make the model infinite"
    )
    assert server.state_dict() == {}


@pytest.mark.parametrize("name", ["fedavg", "fltrust", "median", "trimmed-mean"])
def test_these_rules_need_no_matrix(name, monkeypatch):
    monkeypatch.setattr("strategies.protocol.updates._VALUES_IN_A_BLOCK", 7 * 999)
    values, model = normal(7, 5000) + 1, GlobalModel.of({"w": torch.zeros(5000)})
    updates = admit_all(enumerate(encode_upload(row, {}, "float32") for row in values), model)
    monkeypatch.setattr(updates, "matrix", pytest.fail)
    rule, context = build(name, f=2), Context(root=QuadraticRoot(torch.ones(5000)))
    verdict, step = decide(rule, updates, context)
    lengths, ordered = values.norm(dim=1), values.sort(dim=0).values
    trust = values.sum(dim=1) / lengths
    expected = {
        "fedavg": values.mean(dim=0),
        "fltrust": (trust / trust.sum() * 5000**0.5 / lengths) @ values,
        "median": ordered[3],
        "trimmed-mean": ordered[2:5].mean(dim=0),
    }
    found = updates.weighted_sum(verdict.weights * verdict.scales) if step is None else step
    assert_close(found, expected[name])
    assert_close(verdict.weights, rule(values, context).verdict.weights)


def test_a_subclass_that_judges_still_gets_a_tensor():
    class First(RULES["fedavg"]):
        def judge(self, updates, context):
            return super().judge(updates[:1].repeat(2, 1), context).of(updates[:, 0] == 1)

    result = play(Server(Judge(First())), {0: upload(), 1: upload(3 * GOOD)})
    assert_close(result.model.weights, 1 + GOOD)


@pytest.mark.parametrize("size", [1, 255, 256, 1000])
def test_encodings_round_as_their_formats_promise(size):
    update = normal(size) * torch.where(torch.arange(size) < 256, 1e-6, 1.0)
    error = {name: (e.decode(e.encode(update)) - update).abs() for name, e in ENCODINGS.items()}
    assert not error["float32"].any()
    assert (error["bfloat16"] <= update.abs() / 2**8).all()
    for block, wrong in zip(update.split(256), error["int8"].split(256), strict=True):
        assert wrong.max() <= block.abs().max() / 254 * 1.001


@pytest.mark.parametrize(
    ("encoding", "each"), [("float32", 4), ("bfloat16", 2), ("int8", 1 + 4 / 256)]
)
def test_counted_bytes_are_what_flower_sends(encoding, each):
    packet = encode_upload(normal(100_000), {}, encoding)
    content = wire.to_content(packet)
    assert packet.size == pytest.approx(100_000 * each, rel=0.002)
    assert packet.size == pytest.approx(recorddict_to_proto(content).ByteSize(), rel=0.005)
    back = wire.from_content(content)
    assert back.header == packet.header
    assert torch.equal(back.tensors["update"], packet.tensors["update"])


def npy(array, **header):
    stream = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "<f4", "fortran_order": False, **header}
        )
    else:
        np.save(stream, array, allow_pickle=True)
    return stream.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"junk" * 9,
        npy(np.array([{}])),
        npy(np.array(["a"])),
        npy(np.ones(9))[:-3],
        npy(None, shape=(10**13,)),
        npy(np.ones(2, ">f4")),
    ],
)
def test_unreadable_arrays_are_refused(data):
    record = ArrayRecord({"w": Array("float32", (9,), "numpy.ndarray", data)})
    with pytest.raises(RefusedError, match="not a readable array"):
        wire.from_content(RecordDict({"arrays": record}))


def test_fortran_order_is_read_correctly():
    values = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    assert wire.read_array("w", Array(values)).tolist() == values.tolist()


@pytest.mark.parametrize(
    "text",
    ["{", "[]", "[" * 100_000, 7, " " * (wire.LONGEST_HEADER + 1), '{"a":' * 17 + "1" + "}" * 17],
    ids=range(6),
)
def test_unreadable_headers_are_refused(text):
    with pytest.raises(RefusedError, match="header"):
        wire.from_content(RecordDict({"floa": ConfigRecord({"json": text})}))


@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_that_arrived_go_on_without_a_copy(order):
    sent = Array(np.array([[1, 2, 3], [4, 5, 6]], dtype=np.float32, order=order))
    arrived = wire.from_content(RecordDict({"arrays": ArrayRecord({"w": sent})}))
    admitted = admit_all([(7, arrived)], GlobalModel.of({"w": torch.zeros(2, 3)}))
    request = AuditRequest(1, "", MODEL, admitted.packets).pack().with_header({"more": 1})
    forwarded = wire.to_content(request)["arrays"]["7/w"]
    assert forwarded.data is sent.data
    assert (forwarded.dtype, forwarded.shape) == ("float32", (2, 3))
    assert forwarded.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]
