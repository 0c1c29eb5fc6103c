"""One private round, with devices, a server or an auditor that cheat."""

import math
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from helpers import QuadraticRoot, normal
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from floa_app.training.state import MemoryStore
from strategies.audit.auditor import Auditor
from strategies.audit.judge import Judge
from strategies.private import measuring
from strategies.private.auditor import STRETCH
from strategies.private.contributors import (
    MOST_DEVICES,
    are_whole_weights,
    require_contributors,
    whole_weights,
)
from strategies.private.keystream import Keystream, repeatable_seed
from strategies.private.protocol import Private
from strategies.private.sealing import SEALED_WORDS, Occasion
from strategies.private.shares import LENGTH, Masker, rounded
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet
from strategies.round import Server, play_round
from strategies.rules import build

SIZE = 3000
KEY = X25519PrivateKey.from_private_bytes(bytes(32))
MASKER = Masker(KEY.public_key())


class Round:
    """`lie` changes the auditor's replies, and `bend` the server's requests."""

    def __init__(self, rule="fedavg", count=5, size=SIZE, seed=0, ledger=None):
        self.rule, self.ledger = rule, ledger
        self.model = GlobalModel.of({"w": torch.zeros(size)})
        self.occasion = Occasion("run", 1, self.model)
        self.goal = normal(size, seed=seed)
        lengths = torch.linspace(0.8, 1.2, count)[:, None]
        self.updates = lengths * (self.goal + normal(count, size, seed=seed + 1))
        self.replies = {k: self.masked(update, k) for k, update in enumerate(self.updates)}
        self.lie = self.bend = lambda packet: packet
        self.traffic = []

    def masked(self, update, device, masker=MASKER, occasion=None):
        return masker.mask(update, occasion or self.occasion, device, repeatable_seed(device))

    def claiming(self, length, device, stretch=1, noise=0):
        update = self.goal + noise * normal(SIZE, seed=1000 + device)
        values = rounded(update, int(stretch * LENGTH), repeatable_seed(0))
        return MASKER.mask_values(values, length, self.occasion, device)

    def devices(self):
        return list(self.replies)

    def collect(self, round_, model, selected):
        return self.replies.items()

    def audit(self, request):
        classes = torch.stack([self.goal, self.goal.roll(1)])
        root = QuadraticRoot(self.goal, classes)
        auditor = Auditor(build(self.rule), lambda *_: root, self.memory)
        reply = self.protocol.answer(auditor, self.bend(request))
        self.traffic += [request, reply]
        return {"auditor": self.lie(reply)}

    def play(self, server=3, auditor=3, rows=None):
        keys = SimpleNamespace(run="run", ledger=self.ledger, secret_key=lambda: KEY)
        keys.draw = lambda *purpose: repeatable_seed(0, *purpose)
        self.protocol, self.memory = Private(keys, auditor), MemoryStore()
        judge = Judge(
            build(self.rule), protocol=Private(keys, server), rows=rows and (lambda: rows)
        )
        return play_round(Server(judge), self, 1, self.model)

    def by_definition(self):
        if self.rule == "fedavg":
            return self.updates.mean(0)
        trust = torch.cosine_similarity(self.updates, self.goal[None]).relu()
        return trust / trust.sum() * self.goal.norm() / self.updates.norm(dim=1) @ self.updates


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def wrapping(round_, device, seed):
    values = rounded(round_.goal, LENGTH, repeatable_seed(0))
    values[np.random.default_rng(seed).choice(SIZE, 2, replace=False)] ^= np.int32(-(2**31))
    return MASKER.mask_values(values, 1, round_.occasion, device)


def with_bit_flipped(round_, device, place):
    packet = round_.masked(round_.goal, device)
    packet.tensors["update"][place] ^= 1 << 28
    return packet


def sealed_for(round_, device, run="run", number=1, model=None):
    return round_.masked(round_.goal, device, occasion=Occasion(run, number, model or round_.model))


CHEATS = {
    "too long": ("too long", lambda r, k, seed: r.claiming(1, k, 2 + seed)),
    "zeros": ("too short", lambda r, k, seed: r.claiming(10.0 ** (seed % 19), k, 0)),
    "wraps": ("wraps around", wrapping),
    "garbled share": ("too long", lambda r, k, seed: with_bit_flipped(r, k, seed)),
    "garbled seal": ("not open", lambda r, k, s: with_bit_flipped(r, k, -1 - s % SEALED_WORDS)),
    "copy": ("does not open", lambda r, k, seed: r.replies[seed % 3]),
    "old round": ("does not open", lambda r, k, _: sealed_for(r, k, number=2)),
    "other run": ("does not open", lambda r, k, _: sealed_for(r, k, run="other")),
    "other model": (
        "does not open",
        lambda r, k, _: sealed_for(r, k, model=GlobalModel.of({"w": torch.ones(SIZE)})),
    ),
    "other auditor": (
        "does not open",
        lambda r, k, _: r.masked(r.goal, k, Masker(X25519PrivateKey.generate().public_key())),
    ),
    "bad length": ("claims", lambda r, k, s: r.claiming((0, -1, math.inf, math.nan)[s % 4], k)),
    "wants too many": (
        "fewer than",
        lambda r, k, seed: r.masked(r.goal, k, Masker(KEY.public_key(), 2**32 - 1 - seed)),
    ),
    "drops out": ("gone", lambda *_: Failure("gone")),
    "clear": ("not masked", lambda r, *_: encode_upload(r.goal, {}, "float32")),
    "short": ("has shape", lambda r, k, _: r.masked(r.goal[:-1], k)),
}


@given(
    st.sampled_from(["fedavg", "fltrust"]),
    st.integers(4, 8),
    st.lists(st.sampled_from(list(CHEATS)), min_size=1, max_size=9),
    st.integers(0, 999),
)
def test_each_cheat_is_refused_alone_and_the_step_is_the_honest_ones(rule, count, cheats, seed):
    round_ = Round(rule, count, seed=seed)
    for device, cheat in enumerate(cheats, count):
        round_.replies[device] = CHEATS[cheat][1](round_, device, seed)
    result = round_.play()
    assert error(result.model.weights, round_.by_definition()) < 2e-3
    assert all(own.weight > 0 and not own.reason for own in result.records[:count])
    for record, cheat in zip(result.records[count:], cheats, strict=True):
        assert (record.weight, CHEATS[cheat][0] in record.reason) == (0, True), record


@pytest.mark.parametrize("cheat", CHEATS)
def test_no_cheat_moves_the_cone_audits_step(cheat):
    honest, round_ = (Round("fl-oa-cone") for _ in range(2))
    round_.replies[5] = CHEATS[cheat][1](round_, 5, 0)
    result = round_.play()
    assert result.records[5].weight == 0
    assert error(result.model.weights, honest.play().model.weights) < 1e-6


@given(st.sampled_from(["fedavg", "fltrust", "fl-oa-cone"]), st.integers(-30, 19))
def test_no_claimed_length_gets_a_round_refused_or_half_of_its_step(rule, power):
    round_ = Round(rule, count=3)
    round_.replies[3] = round_.claiming(10.0**power, 3)
    result = round_.play()
    assert not result.skipped
    lengths = [*round_.updates.norm(dim=1).tolist(), 10.0**power]
    parts = [own.weight * own.scale * n for own, n in zip(result.records, lengths, strict=True)]
    assert max(parts) < sum(parts) / 2
    assert result.model.weights.norm() < 2 * round_.updates.norm(dim=1).max()


@given(st.lists(st.tuples(st.floats(-30, 30), st.integers(3, 9)), min_size=1, max_size=12))
def test_whole_weights_meet_every_contributors_demand_and_raise_nobody(devices):
    powers, demands = map(np.array, zip(*devices, strict=True))
    weights, unit = whole_weights(10.0**powers, demands)
    carrying = weights > 0
    assert (demands[carrying] <= carrying.sum()).all()
    assert (2 * weights[carrying] < weights.sum()).all()
    assert ((weights - 1) * unit <= 10.0**powers).all()
    assert weights.sum() * LENGTH * 1.9 < 2**31


CLAIMS = st.one_of(st.floats(-38, -3), st.floats(-3, 3), st.floats(3, 5), st.floats(5, 19))
"""Powers of ten: tiny, usual, just enough to round the others to 0, and huge."""


@settings(max_examples=300)
@given(
    st.lists(st.floats(0.01, 1), min_size=3, max_size=9),
    st.lists(st.tuples(CLAIMS, st.integers(3, 12)), min_size=1, max_size=9),
)
def test_no_claims_drop_an_honest_device_or_make_the_honest_weights_more_uneven(honest, claims):
    powers, demands = map(np.array, zip(*claims, strict=True))
    wanted = np.array([*honest, *10.0**powers])
    weights, _ = whole_weights(wanted, np.array([3] * len(honest) + [*demands]))
    weights, wanted = weights[: len(honest)], wanted[: len(honest)]
    assert weights.all()
    assert (weights[:, None] / weights <= 2 * np.maximum(wanted[:, None] / wanted, 1)).all()


@pytest.mark.parametrize("count", [3, 100, MOST_DEVICES])
def test_the_server_accepts_the_weights_of_any_number_of_devices_beside_huge_claims(count):
    weights, _ = whole_weights(np.array([1e19] * 3 + [1.0] * (count - 3)), np.full(count, 3))
    assert are_whole_weights(weights.tolist(), count) and weights.all()
    require_contributors(weights.tolist(), 3)
    assert weights.sum() * LENGTH * STRETCH < 2**31


def test_zeros_with_huge_lengths_leave_the_mean_of_the_honest_updates():
    round_ = Round()
    # At this length, the longest honest update alone would round to a weight above 0.
    length = float(round_.updates.norm(dim=1).topk(2).values.sum()) * 2**14 / 3
    round_.replies |= {k: round_.claiming(length, k, stretch=0) for k in (5, 6, 7)}
    assert error(round_.play().model.weights, round_.updates.mean(0)) < 2e-3


@pytest.mark.parametrize("rule", ["fedavg", "fltrust", "fl-oa-cone"])
@given(st.lists(CLAIMS, min_size=1, max_size=6), st.booleans())
@example([4.3] * 3, False)
def test_colluders_who_subtract_their_parts_are_left_with_all_the_honest_updates(rule, own, alike):
    round_ = Round(rule)
    for device, power in enumerate(own[:1] * len(own) if alike else own, 5):
        round_.replies[device] = round_.claiming(10.0**power, device, noise=1)
    assert not round_.play().skipped
    # Each update is in the step with the same length, times its whole weight.
    honest = torch.tensor(round_.traffic[-1].header["whole-weights"][:5])
    assert honest.all() and honest.max() < honest.sum() / 2


def test_a_share_is_uniform_whatever_the_update(monkeypatch):
    draws = Keystream(repeatable_seed("masks"))
    monkeypatch.setattr("secrets.token_bytes", lambda size: draws.words(size, "u1").tobytes())
    round_ = Round(size=50_000, count=1)
    for update in (round_.goal, torch.ones(50_000), torch.eye(1, 50_000)[0]):
        first, again = (round_.masked(update, 0).tensors["update"].numpy() for _ in range(2))
        for values in (first, first - again, np.diff(first)):
            for byte in values[:-SEALED_WORDS].view(np.uint8).reshape(-1, 4).T:
                assert chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-4


def test_two_uploads_of_one_update_have_nothing_in_common_even_in_a_simulation():
    first, again = (Round().replies[0] for _ in range(2))
    assert (first.tensors["update"] == again.tensors["update"]).sum() < 2
    assert first.header == {"version": 1, "holds": "share"}


def test_a_devices_upload_and_the_auditors_traffic_hardly_grow():
    def traffic(count, size):
        result = Round("fltrust", count, size).play()
        return result.bytes_to_auditor + result.bytes_from_auditor

    added = [(traffic(8, size) - traffic(4, size)) / 4 for size in (2880, 100_000)]
    assert added[0] == pytest.approx(added[1], abs=20)
    assert added[0] < 10_000
    smallest = Round(size=2880)
    assert smallest.replies[0].size <= 1.01 * encode_upload(smallest.goal, {}, "float32").size
    with pytest.raises(ValueError, match="needs 2,880 trained values, and this one has 2,879"):
        Round(size=2879)


@pytest.mark.parametrize("party", ["server", "auditor"])
def test_either_party_alone_refuses_too_few_contributors(party):
    round_ = Round("fltrust")
    round_.replies[0] = round_.masked(-round_.goal, 0)
    if party == "server":  # with an auditor that pays no heed to its demand
        round_.bend = lambda request: request.with_header({"fewest": 3})
    result = round_.play(**{party: 5})
    assert "a private one needs 5" in result.skipped
    assert not result.model.weights.any()
    assert ("masks" in round_.traffic[-1].tensors) == (party == "server")


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ([9, 0, 0, 0, 0], "too few devices would carry"),
        ([9, 2, 2, 2, 2], "one device would carry 53%"),
        ([9, 9, 9, -9, 0], "malformed"),
        ([2**20] * 5, "malformed"),
        ([1, 1, 1], "malformed"),
    ],
)
def test_the_server_refuses_an_auditors_weights_that_single_a_device_out(weights, cause):
    round_ = Round()
    round_.lie = lambda reply: reply.with_header({"whole-weights": weights})
    result = round_.play()
    assert cause in result.skipped
    assert not result.model.weights.any()


def test_too_few_shares_never_reach_the_auditor():
    round_ = Round(count=2)
    assert "devices in a round, not 2" in round_.play().skipped
    assert round_.traffic == []


def test_the_server_measures_no_share_along_many_directions():
    round_ = Round()
    round_.lie = lambda _: Packet({}, {"directions": torch.eye(SIZE, dtype=torch.int16)[:33]})
    assert "at most 32 directions" in round_.play().skipped
    assert len(round_.traffic) == 2


def test_a_server_that_lists_one_upload_three_times_gets_no_mask():
    round_ = Round(count=3)
    round_.bend = lambda request: request.with_header({"devices": [0, 0, 0]})
    assert "each once" in round_.play().skipped
    assert not any("masks" in packet.tensors for packet in round_.traffic)
    round_.bend = lambda request: request.with_header({"fewest": 1})
    round_.replies = dict.fromkeys(range(3), round_.replies[0])
    assert round_.play().skipped
    assert "masks" not in round_.traffic[-1].tensors


def test_a_mask_opens_once_also_for_a_restarted_auditor(tmp_path):
    round_ = Round(ledger=tmp_path / "ledger")
    assert not round_.play().skipped
    del round_.replies[0]  # the two sums would differ by this update
    again = round_.play()
    assert {own.reason for own in again.records} == {"its mask has been opened before"}
    assert "masks" not in round_.traffic[-1].tensors
    assert not Round(ledger=round_.ledger).play().skipped

    with closing(sqlite3.connect(round_.ledger)) as ledger:
        ledger.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="format version 2"):
        round_.play()


@pytest.mark.parametrize("compile_from", [0, math.inf])
def test_measuring_is_linear_keeps_lengths_and_gives_products(monkeypatch, compile_from):
    monkeypatch.setattr(measuring, "_COMPILE_FROM", compile_from)
    draws, size = np.random.default_rng(0), 70_000
    values = draws.integers(-300, 300, size, dtype=np.int32)
    mask = draws.integers(-(2**31), 2**31, size, dtype=np.int32)
    directions = draws.integers(-99, 99, (3, size), dtype=np.int16)
    rows = np.stack([values, mask, values - mask]).view(np.uint32)
    found = measuring.measure(lambda k, block: rows[k, block], rows.shape, directions, bytes(32))
    assert (found[0] == found[1] + found[2]).all()
    assert found[0, 256:].tolist() == (directions.astype(int) @ values).tolist()
    ratio = np.linalg.norm(found[0, :256]) / 8**0.5 / np.linalg.norm(values)
    assert ratio == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_weighted_total_is_exact_on_any_number_of_threads(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rows = np.random.default_rng(0).integers(0, 2**32, (5, 140_000), dtype=np.uint32)
    weights = [3, 0, 900, 1, 77]
    found = measuring.weighted_total(lambda k, block: rows[k, block], 140_000, weights)
    assert (found.view(np.uint32) == weights @ rows.astype(np.int64) % 2**32).all()


@pytest.mark.parametrize(("server", "auditor"), [(3, 3), (4, 3), (3, 4)])
def test_a_large_site_has_no_more_than_the_private_limit(server, auditor):
    round_ = Round()
    result = round_.play(server, auditor, dict(enumerate([9400, 100, 100, 150, 150])))
    limit = 1 / (max(server, auditor) - 0.75)
    weights = torch.tensor([limit, *((1 - limit) * share for share in (0.2, 0.2, 0.3, 0.3))])
    assert [own.weight for own in result.records] == pytest.approx(weights.tolist())
    assert error(result.model.weights, weights @ round_.updates) < 0.01


def test_a_verdict_on_other_counts_is_refused():
    round_ = Round()
    round_.bend = lambda packet: packet.with_header({"rows": [1, 1, 1, 1, 9]})
    assert "wrong rows" in round_.play(rows=dict.fromkeys(range(5), 1)).skipped
