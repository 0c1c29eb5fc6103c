"""One private round, with devices, a server or an auditor that cheat."""

import math
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from helpers import QuadraticRoot, normal
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare, kstest, norm

from floa_app.training.state import MemoryStore
from strategies.audit.auditor import Auditor
from strategies.audit.judge import Judge
from strategies.private import directions, length_check, measuring
from strategies.private.auditor import STRETCH
from strategies.private.contributors import (
    MOST_DEVICES,
    are_whole_weights,
    require_contributors,
    whole_weights,
)
from strategies.private.keystream import Keystream, repeatable_seed
from strategies.private.length_check import DEAL_WORDS, MIXED_SIZE
from strategies.private.protocol import Private
from strategies.private.sealing import SEALED_WORDS, Occasion, Secret
from strategies.private.shares import LENGTH, Masker, Parts, rounded
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Failure, Packet, RefusedError
from strategies.round import Server, play_round
from strategies.rules import build

SIZE = 3000
KEY = X25519PrivateKey.from_private_bytes(bytes(32))


def key_of(device):
    return Ed25519PrivateKey.from_private_bytes(repeatable_seed("signer", device))


def masker(device, **changes):
    return replace(Masker(KEY.public_key(), key_of(device)), **changes)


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
        self.traffic, self.noise, self.made_up = [], 0, ()

    def masked(self, update, device, occasion=None, **changes):
        own = masker(device, **changes)
        return own.mask(update, occasion or self.occasion, device, repeatable_seed(device))

    def holding(self, values, length, device):
        matrix = repeatable_seed("matrix", device)
        return masker(device).mask_values(values, length, self.occasion, device, matrix)

    def claiming(self, length, device, stretch=1, noise=0):
        update = self.goal + noise * normal(SIZE, seed=1000 + device)
        values = rounded(update, int(stretch * LENGTH), repeatable_seed(0))
        return self.holding(values, length, device)

    def devices(self):
        return list(self.replies)

    def collect(self, round_, model, selected):
        return self.replies.items()

    def audit(self, request):
        classes = torch.stack([self.goal, self.goal.roll(1)])
        root = QuadraticRoot(self.goal, classes)
        auditor = Auditor(build(self.rule), lambda *_: root, self.memory)
        with patch.object(directions, "NOISE", self.noise):
            reply = self.protocol.answer(auditor, self.bend(request))
        self.traffic += [request, reply]
        return {"auditor": self.lie(reply)}

    def play(self, server=3, auditor=3, rows=None, **limits):
        keys = SimpleNamespace(run="run", ledger=self.ledger, secret_key=lambda: KEY)
        keys.draw = lambda *purpose: repeatable_seed(0, *purpose)
        keys.roster = lambda devices: {
            key_of(k).public_key().public_bytes_raw() for k in devices if k not in self.made_up
        }
        self.protocol, self.memory = Private(keys, auditor, **limits), MemoryStore()
        judge = Judge(
            build(self.rule), protocol=Private(keys, server, **limits), rows=rows and (lambda: rows)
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
    return round_.holding(values, 1, device)


def wrapping_by_thirds(round_, device, seed):
    values = rounded(round_.goal, LENGTH, repeatable_seed(0))
    values[seed : seed + 3] += np.int32(2**32 // (3 + seed % 5))
    return round_.holding(values, 1, device)


def with_a_false_deal(round_, device, seed, stretch):
    """Off by as much as an honest update's mixed sketch, or by a single 1."""
    packet, rng = round_.claiming(1, device, stretch), np.random.default_rng(seed)
    offset = Parts.of(packet.tensors["update"]).deal[-MIXED_SIZE:]
    offset += (
        rng.normal(0, 2 * LENGTH, MIXED_SIZE).astype(np.int32)
        if seed % 2
        else np.eye(1, MIXED_SIZE, seed % MIXED_SIZE, np.int32)[0]
    )
    return packet


def signed_in_anothers_name(round_, device, _):
    key = SimpleNamespace(sign=key_of(999).sign, public_key=key_of(device).public_key)
    return round_.masked(round_.goal, device, key=key)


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
    "garbled seal": ("not open", lambda r, k, s: with_bit_flipped(r, k, SIZE + s % SEALED_WORDS)),
    "garbled deal": ("false deal", lambda r, k, s: with_bit_flipped(r, k, -1 - s % DEAL_WORDS)),
    "wraps by thirds": ("wraps around", wrapping_by_thirds),
    "false deal": ("false deal", lambda r, k, seed: with_a_false_deal(r, k, seed, 1)),
    "zeros, and a deal that fakes a length": (
        "false deal",
        lambda r, k, s: with_a_false_deal(r, k, s | 1, 0),
    ),
    "too long, with a false deal": ("too long", lambda r, k, s: with_a_false_deal(r, k, s, 2)),
    "unknown key": ("not approved", lambda r, k, s: r.masked(r.goal, k, key=key_of(1000 + s))),
    "a second seal of one key": (
        "signed another",
        lambda r, k, s: r.masked(r.goal, k, key=key_of(s % 3)),
    ),
    "forged signature": ("false signature", signed_in_anothers_name),
    "copy": ("does not open", lambda r, k, seed: r.replies[seed % 3]),
    "old round": ("does not open", lambda r, k, _: sealed_for(r, k, number=2)),
    "other run": ("does not open", lambda r, k, _: sealed_for(r, k, run="other")),
    "other model": (
        "does not open",
        lambda r, k, _: sealed_for(r, k, model=GlobalModel.of({"w": torch.ones(SIZE)})),
    ),
    "other auditor": (
        "does not open",
        lambda r, k, _: r.masked(r.goal, k, auditor=X25519PrivateKey.generate().public_key()),
    ),
    "bad length": ("claims", lambda r, k, s: r.claiming((0, -1, math.inf, math.nan)[s % 4], k)),
    "wants too many": (
        "fewer than",
        lambda r, k, seed: r.masked(r.goal, k, fewest=2**32 - 1 - seed),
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
            for byte in values[:50_000].view(np.uint8).reshape(-1, 4).T:
                assert chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-4


def test_two_uploads_of_one_update_have_nothing_in_common_even_in_a_simulation():
    first, again = (Round().replies[0] for _ in range(2))
    assert (first.tensors["update"] == again.tensors["update"])[: SIZE + SEALED_WORDS].sum() < 2
    assert first.header == {"version": 1, "holds": "share"}


def test_a_devices_upload_and_the_auditors_traffic_hardly_grow():
    def traffic(count, size):
        result = Round("fltrust", count, size).play()
        return result.bytes_to_auditor + result.bytes_from_auditor

    added = [(traffic(8, size) - traffic(4, size)) / 4 for size in (2880, 100_000)]
    assert added[0] == pytest.approx(added[1], abs=20)
    assert added[0] < 10_000
    smallest = Round(size=2880)
    assert smallest.replies[0].size <= encode_upload(smallest.goal, {}, "float32").size + 2300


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
    assert "at most 1 directions" in Round("fl-oa-cone").play(most_directions=1).skipped


def test_a_server_that_lists_one_upload_three_times_gets_no_mask():
    round_ = Round(count=3)
    round_.bend = lambda request: request.with_header({"devices": [0, 0, 0]})
    assert "each once" in round_.play().skipped
    assert not any("masks" in packet.tensors for packet in round_.traffic)
    round_.bend = lambda request: request.with_header({"fewest": 1})
    round_.replies = dict.fromkeys(range(3), round_.replies[0])
    assert round_.play().skipped
    assert "masks" not in round_.traffic[-1].tensors


@given(st.sampled_from(["fedavg", "fltrust", "fl-oa-cone"]), st.integers(1, 2), st.integers(2, 9))
def test_a_server_that_makes_up_devices_gets_no_sum_of_under_three_real_ones(rule, real, others):
    round_ = Round(rule, real + others)
    round_.made_up = range(real, real + others)
    assert "a private one needs 3" in round_.play().skipped
    assert not any("masks" in packet.tensors for packet in round_.traffic)


@given(st.lists(CLAIMS, min_size=1, max_size=6))
def test_made_up_devices_take_no_weight_from_the_real_ones(claims):
    round_ = Round(count=3)
    round_.made_up = range(3, 9)
    round_.replies |= {k: round_.claiming(10.0**own, k) for k, own in enumerate(claims, 3)}
    assert error(round_.play().model.weights, round_.updates.mean(0)) < 2e-3


def test_a_seal_that_an_auditor_passes_on_to_another_does_not_open_there():
    occasion, other = Round().occasion, X25519PrivateKey.generate()
    signer = SimpleNamespace(public_key=key_of(0).public_key)
    signer.sign = lambda text: key_of(0).sign(
        text.replace(other.public_key().public_bytes_raw(), KEY.public_key().public_bytes_raw())
    )
    sealed = occasion.seal(Secret(bytes(32), 1, 3), 0, other.public_key(), signer)
    with pytest.raises(RefusedError, match="false signature"):
        occasion.open(sealed, 0, other)


def test_the_check_on_a_length_shows_the_auditor_normal_draws_whatever_the_sketch():
    """One sketch has all its weight in a quarter of its buckets."""
    rng, mask, seed = np.random.default_rng(0), repeatable_seed("mask"), repeatable_seed("sketch")
    for sketch in (rng.normal(size=256), rng.normal(size=256) * (np.arange(256) < 64)):
        sketch = (sketch / np.linalg.norm(sketch) * LENGTH * 8**0.5).astype(np.int32)
        shown = []
        for matrix in map(repeatable_seed, range(4)):
            dealt = length_check.deal(mask, matrix)
            seen, of_zeros = (
                length_check.mixed(length_check.padded(own, mask, seed), dealt, seed)
                for own in (sketch, 0 * sketch)
            )
            assert length_check.length_of(seen, mask, seed) == pytest.approx(LENGTH, rel=0.12)
            shown.append((seen - of_zeros) / (2 * LENGTH))  # of variance 8 × ½ × LENGTH²
        assert kstest(np.concatenate(shown), norm.cdf).pvalue > 0.01
        assert abs(np.corrcoef(shown)[np.triu_indices(4, 1)]).max() < 0.15


def test_neither_the_sketch_nor_the_deals_matrix_reaches_the_auditor():
    round_ = Round("fltrust")
    round_.play()
    sent = [own.tensors for own in round_.traffic[::2]]
    assert [{name: t.shape[1:] for name, t in own.items() if "/" in name} for own in sent] == [
        {"shares/seals": (SEALED_WORDS,)},
        {"shares/seals": (SEALED_WORDS,), "shares/mixed": (512,), "shares/products": (1,)},
    ]


def test_noise_on_a_direction_is_as_stated_and_comes_again_only_with_the_same_direction():
    wanted = normal(2, 20_000, seed=0)
    wanted[1] = wanted[0] + 1e-3 * wanted[1]
    shown, again = (directions.in_whole_numbers(wanted, 0.02, b"key") for _ in range(2))
    noise = shown / directions.LENGTH - wanted / wanted.norm(dim=1, keepdim=True)
    assert torch.equal(shown, again)
    assert kstest(noise.flatten() / 0.02, norm.cdf).pvalue > 0.01
    assert abs(torch.cosine_similarity(*noise, dim=0)) < 0.03
    assert not torch.equal(directions.in_whole_numbers(wanted, 0.02, b"another key"), shown)


@pytest.mark.parametrize("rule", ["fltrust", "fl-oa-cone"])
def test_directions_with_noise_still_tell_a_reversed_update(rule):
    round_ = Round(rule)
    round_.noise, round_.replies[5] = 0.02, round_.masked(-round_.updates[0], 5)
    assert [own.weight > 0 for own in round_.play().records] == [True] * 5 + [False]


def test_a_repeated_request_gets_the_same_directions_but_no_second_sketch_or_sum(tmp_path):
    round_ = Round("fltrust", ledger=tmp_path / "ledger")
    round_.noise = 0.02
    round_.play()
    first, named, second, _ = round_.traffic
    with pytest.raises(RefusedError, match="named no directions"):
        round_.audit(second)
    again = round_.audit(first.with_header({"sketch": "00" * 32}))["auditor"]
    assert torch.equal(again.tensors["directions"], named.tensors["directions"])
    assert not again.tensors["sketches"].any()
    assert "masks" not in round_.audit(second.with_header({"sketch": "00" * 32}))["auditor"].tensors


def test_the_auditor_answers_for_one_model_in_a_round_and_never_goes_back():
    round_ = Round("fltrust")
    round_.play()
    first = round_.traffic[0]
    other = Packet(first.header, first.tensors | {"weights": torch.ones(SIZE)})
    with pytest.raises(RefusedError, match="one model in a round"):
        round_.audit(other)
    assert "directions" in round_.audit(other.with_header({"round": 2}))["auditor"].tensors
    with pytest.raises(RefusedError, match="no earlier round"):
        round_.audit(first)


def test_an_auditors_rounds_run_out_though_the_server_starts_new_runs(tmp_path):
    for _ in range(2):
        assert not Round(ledger=tmp_path / "ledger").play(most_rounds=2).skipped
    third = Round(ledger=tmp_path / "ledger")
    assert "as many rounds as its owner allows" in third.play(most_rounds=2).skipped


def test_a_ledger_of_format_version_1_goes_on(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "ledger")) as ledger, ledger:
        ledger.execute("CREATE TABLE opened (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        ledger.execute("INSERT INTO opened VALUES (x'00')")
        ledger.execute("PRAGMA user_version = 1")
    assert not Round(ledger=path).play().skipped
    with closing(sqlite3.connect(path)) as ledger:
        assert ledger.execute("SELECT COUNT(*) FROM opened").fetchone() == (1 + 2 * 5,)


def test_a_mask_opens_once_also_for_a_restarted_auditor(tmp_path):
    round_ = Round(ledger=tmp_path / "ledger")
    assert not round_.play().skipped
    del round_.replies[0]  # the two sums would differ by this update
    again = round_.play()
    assert {own.reason for own in again.records} == {"its mask has been opened before"}
    assert "masks" not in round_.traffic[-1].tensors
    assert not Round(ledger=round_.ledger).play().skipped

    with closing(sqlite3.connect(round_.ledger)) as ledger:
        ledger.execute("PRAGMA user_version = 3")
    with pytest.raises(ValueError, match="format version 3"):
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
