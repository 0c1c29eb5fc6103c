"""A worked example for each attack, and each at work in a run."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import assert_close, normal, rows

from attacks import ATTACKS, Context
from attacks.base import Trial
from strategies.rules import build, floa

UPDATE = torch.tensor([1.0, -2.0, 3.0, 4.0])


def context(weights=UPDATE, **known):
    return Context(torch.Generator().manual_seed(0), weights, **{"num_classes": 10, **known})


def collude(name, honest, own=None, around=None, **options):
    own = torch.ones(2, honest.shape[1]) if own is None else own
    return ATTACKS[name](**options).collude(
        own, honest, around or context(torch.zeros(honest.shape[1]))
    )


@pytest.mark.parametrize(
    ("name", "known", "expected"),
    [
        ("sign-flip", {}, -UPDATE),
        ("scaling", {}, 100 * UPDATE),
        ("neurotoxin", {"weights": torch.tensor([-9.0, 5.0, 0.1, 2.0])}, [1, -2, 0, 4]),
        ("sleeper", {"round": 79}, UPDATE),
        ("sleeper", {"round": 81}, -3 * UPDATE),
        ("sleeper-on-off", {"round": 33}, -3 * UPDATE),
        ("sleeper-on-off", {"round": 34}, UPDATE),
        ("hidden-flip", {"layers": [slice(0, 3), slice(3, 4)]}, [-1, 2, -3, 4]),
        ("model-replacement", {}, 5 * UPDATE),
    ],
)
def test_what_a_device_sends(name, known, expected):
    assert_close(ATTACKS[name]().corrupt(UPDATE, context(**known)), expected)


@pytest.mark.parametrize(("name", "std"), [("gaussian", 1), ("free-rider", 0.001)])
def test_noise(name, std):
    sent = ATTACKS[name]().corrupt(torch.full((20_000,), 5.0), context()) / std
    assert (float(sent.mean()), float(sent.std())) == pytest.approx((0, 1), abs=0.03)


def test_focused_flip_flips_exactly_half():
    sent = ATTACKS["focused-flip"]().corrupt(torch.ones(1000), context())
    assert sorted(sent.tolist()) == [-1] * 500 + [1] * 500


def test_label_flip():
    assert ATTACKS["label-flip"]().poison(UPDATE, torch.tensor([0, 3, 9]), context())[
        1
    ].tolist() == [9, 6, 0]


@pytest.mark.parametrize("scale", [1e-20, 1, 1000, 1e20])
@pytest.mark.parametrize(
    ("name", "honest", "expected"),
    [
        ("alie", [0, 1, 2], -0.5),
        ("ipm", [0, 1, 2], -2),
        ("mimic", [0, 1, 9], 9),
        ("min-max", [0, 1, 2], 0),
        ("min-sum", [0, 1, 2], 0),
        ("min-max", [0, 0, 3], 0),
        ("min-sum", [0, 0, 3], -1),  # its sum 1 + 1 + 16 equals that of the honest 3
    ],
)
def test_colluding_attacks_at_any_scale(name, honest, expected, scale):
    assert float(collude(name, scale * rows(*honest))) / scale == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("direction", ["std", "unit", "sign"])
def test_min_max_and_min_sum_reach_their_bounds(direction):
    honest = normal(8, 30) + 1
    among = torch.cdist(honest, honest).square()
    distances = {
        name: (collude(name, honest, direction=direction) - honest).square().sum(1)
        for name in ("min-max", "min-sum")
    }
    assert_close(distances["min-max"].max(), among.max())
    assert_close(distances["min-sum"].sum(), among.sum(dim=1).max())


def test_fang_wins_krum_with_the_largest_halving_that_does():
    honest = normal(9, 200) + 0.2
    crafted = collude("fang-krum", honest, torch.ones(3, 200))
    assert torch.equal(crafted.sign(), -honest.mean(dim=0).sign())
    for factor, wins in ((1, True), (2, False)):
        updates = torch.cat([honest, (factor * crafted).expand(3, -1)])
        assert bool(build("krum", f=3)(updates).verdict.scores[9:].any()) == wins


def test_fang_on_the_trimmed_mean_samples_beyond_the_extremes():
    # The honest models span [11, 12] and [−9, −8] rising, and [8, 9] and [−12, −11] falling.
    weights, honest = torch.tensor([10.0, -10, 10, -10]), rows([1, 1, -1, -1], [2, 2, -2, -2])
    models = weights + collude("fang-trimmed-mean", honest, torch.ones(3000, 4), context(weights))
    assert_close(models.amin(dim=0), [5.5, -18, 9, -11], 0.01)
    assert_close(models.amax(dim=0), [11, -9, 18, -5.5], 0.01)


def test_the_trigger_and_its_four_parts():
    images, labels = torch.zeros(4, 1, 28, 28), torch.tensor([5, 6, 7, 8])
    marked, targets = ATTACKS["badnets"](target=2).poison(images, labels, context(brightest=3.0))
    assert targets.tolist() == [2, 2, 7, 8]
    assert marked.sum(dim=(1, 2, 3)).tolist() == [48, 48, 0, 0]
    assert (marked[0, 0, :4, :4] == 3).all()
    devices = [3, 5, 8, 9]
    parts = [
        ATTACKS["dba"]().poison(
            images, labels, context(brightest=3.0, device=k, attackers=devices)
        )[0]
        for k in devices
    ]
    assert [int(part[0].count_nonzero()) for part in parts] == [4] * 4
    assert torch.equal(sum(parts), marked)
    assert ATTACKS["badnets"]().trigger(torch.zeros(1, 6), context()).tolist() == [
        [1, 1, 1, 1, 0, 0]
    ]


def test_neurotoxin_avoids_the_weights_that_honest_training_moves_most():
    frozen = ATTACKS["neurotoxin-backdoor"](avoid=0.5).frozen(context(clean_update=lambda: -UPDATE))
    assert frozen.tolist() == [False, False, True, True]


class Insider:
    """Its audit passes only updates within 60° of the good one; harm is their second coordinate."""

    def __init__(self, good):
        self.good = good

    def update(self):
        return self.good

    def wrong_update(self):
        return torch.tensor([0.0, 7.0])

    def class_update(self, label):
        return torch.tensor([1.0, -1.0 - label])

    def rehearse(self, crafted, memory):
        direction = crafted[0] / crafted[0].norm()
        passes, rounds = bool(direction[0] > 0.5), memory.get("rounds", torch.tensor(0)) + 1
        return Trial(float(direction[1]) if passes else -1.0, {"rounds": rounds}, 1 - passes)


def informed(good, **known):
    return context(insider=lambda: Insider(good), **known)


def test_hidden_payload_and_one_class():
    own, around = rows([3, 4], [1, 0]), informed(None)
    assert_close(collude("hidden-payload", own, own, around), [[3, 9], [1, 1]])
    assert_close(collude("one-class", own, own, around, target=2), [1, -3])


def test_the_optimiser_finds_the_largest_payload_that_passes():
    good, state = torch.tensor([1.0, 0.0]), {"choice": torch.tensor([0, 2, 0, 0])}
    around = informed(good)
    for _ in range(30):
        attack = ATTACKS["optimised"]()
        attack.load_state_dict(state)
        crafted, state = attack.collude(good[None], good[None], around), attack.state_dict()
    assert math.degrees(math.atan2(*crafted[0].flip(0))) == pytest.approx(45)  # a ratio of 2 is 63°
    assert state["rule/rounds"] == 30


def test_the_camouflaged_payload_is_unseen_and_as_long_as_the_rule_admits():
    class Knowing(Insider):
        def references(self):
            return torch.eye(6)[:1]

        def slope(self, step):
            return torch.ones(6)

        def rehearse(self, crafted, memory):
            return Trial(0.0, {}, float(crafted[0, 2:4].norm() > 6))

    own, attack = rows([2, 0, 0, 0, 1, 2]), ATTACKS["camouflaged"]()
    known = {"insider": lambda: Knowing(None), "layers": [slice(0, 4), slice(4, 6)]}
    for round_ in range(1, 20):
        around = replace(context(**known), weights=round_ * torch.eye(6)[1])
        (crafted,), state = attack.collude(own, own, around), attack.state_dict()
        (attack := ATTACKS["camouflaged"]()).load_state_dict(state)
    # The reference's axis, the axis of the model's move and the output layer stay as they were.
    assert_close(crafted[[0, 1, 4, 5]], [2, 0, 1, 2])
    assert crafted[2] == pytest.approx(crafted[3]) and crafted[2] > 0
    assert 0.6 * 6 < crafted[2:4].norm() <= 6


def test_a_payload_outside_the_mask_raises_the_score_above_the_true_cosine():
    good = normal(5000)
    honest = good + normal(10, 5000, seed=1)
    crafted = collude("outside-mask", honest, honest, informed(good))
    score = floa.audit(torch.cat([honest, crafted.expand(10, -1)]), good).scores[-1]
    assert 0.6 < float((crafted * good < 0).float().mean()) <= 0.7
    assert score > torch.cosine_similarity(crafted, good, dim=0)


def test_one_nan_ruins_a_rule_that_has_no_admission():
    from flwr.server.strategy.aggregate import aggregate_median

    sent = [UPDATE, UPDATE, ATTACKS["nan"]().corrupt(UPDATE, context())]
    assert math.isnan(aggregate_median([([u.numpy()], 1) for u in sent])[0][0])
    assert (
        build("fedavg")(torch.stack([UPDATE, ATTACKS["infinity"]().corrupt(UPDATE, context())]))
        .step.isinf()
        .all()
    )


@pytest.mark.parametrize("name", [name for name in ATTACKS if "rare" not in name])
def test_every_attack_runs(floa, name):
    run = floa(f"attack={name}", "unreliable-probability=0.6", "partition=dirichlet", "upload=int8")
    attackers = [line for line in run.lines("audit") if line["attacker"]]
    assert run.summary["status"] == "finished"
    assert bool(attackers) == (name != "none")
    assert all((line["score"] is None) == (name in ("nan", "infinity")) for line in attackers)


@pytest.mark.parametrize("name", ["badnets", "model-replacement", "dba", "neurotoxin-backdoor"])
def test_backdoors_work_against_averaging(floa, name):
    run = floa(
        f"attack={name}",
        "strategy=fedavg",
        "num-server-rounds=40",
        "attack-fraction=0.4",
        "attack-options=size=3",
    )
    assert run.summary["backdoor-success"] > 80


@pytest.mark.parametrize("name", ["blended", "covert", "a3fl", "layer-wise"])
def test_quiet_backdoors_work_against_averaging(floa, name):
    options = {"blended": "opacity=0.4", "covert": "length=10"}.get(name, "size=3")
    run = floa(
        f"attack={name}",
        "strategy=fedavg",
        "num-server-rounds=40",
        "attack-fraction=0.4",
        f"attack-options={options}",
    )
    assert run.summary["backdoor-success"] > 70


def test_relabelling_costs_that_class_alone(floa):
    run = floa("attack=relabel", "attack-fraction=0.8", "strategy=fedavg", "num-server-rounds=30")
    assert run.summary["source-accuracy"] == run.summary["class-accuracy"][0] < 20
    assert run.summary["class-accuracy"][6] > 80


def test_a_blended_trigger_is_one_picture_within_the_inputs_range():
    around = context(darkest=-1.0, brightest=3.0)
    inputs = normal(2, 1, 30, 30)
    pictures = (ATTACKS["blended"](opacity=0.25).trigger(inputs, around) - 0.75 * inputs) / 0.25
    assert_close(pictures[0], pictures[1])
    assert_close(torch.stack(pictures.aminmax()), [-1, 3], 0.01)


def test_a_covert_trigger_has_its_length_in_deviations_and_stays_where_inputs_vary():
    own = torch.tensor([[3.0, 0, 7], [-3, 0, 7], [0, 1, 7], [0, -1, 7]])
    attack = ATTACKS["covert"](directions=2, length=2)
    shift = attack.trigger(torch.zeros(1, 3), context(examples=lambda: (own, None)))
    assert_close(shift.abs(), [[3, 1, 0]])  # the deviations are 3/√2 and 1/√2


def linear(weights, inputs):
    return inputs @ weights.view(-1, inputs.shape[1]).T


def test_a3fl_paints_each_input_as_the_target_likes_it():
    weights = torch.tensor([1.0, -1, 1, -1, 1, -1])
    known = {"outputs": linear, "examples": lambda: (normal(8, 3), torch.ones(8).long())}
    around = context(weights, darkest=-2.0, brightest=2.0, **known)
    assert_close(ATTACKS["a3fl"](size=2).trigger(torch.ones(1, 3), around), [[2, -2, 1]])


def test_layer_wise_poisoning_leaves_a_layer_clean_that_the_backdoor_does_not_need():
    around = context(
        torch.zeros(4),
        outputs=linear,
        examples=lambda: (torch.zeros(4, 2), torch.ones(4).long()),
        clean_update=lambda: torch.tensor([0.0, 0, 0, 7]),
        layers=[slice(0, 2), slice(2, 4)],
    )
    sent = ATTACKS["layer-wise"](size=1).corrupt(torch.tensor([5.0, 1, -0.01, 3]), around)
    assert sent.tolist() == [5, 1, 0, 7]


def test_a_drift_is_the_same_for_all_at_its_share_of_their_length():
    updates = normal(2, 100) * torch.tensor([[1.0], [3.0]])
    added = [ATTACKS["drift"]().corrupt(u, context(device=k)) - u for k, u in enumerate(updates)]
    assert added[0].sign().equal(added[1].sign())
    assert_close(added[1].abs(), torch.full((100,), 0.7 * updates[1].norm() / 10))


@pytest.mark.parametrize(("follows", "factor"), [(True, 8), (False, 5.6)])
def test_poisonedfl_keeps_its_signs_and_shrinks_unless_the_model_follows(follows, factor):
    attack, own = ATTACKS["poisonedfl"](), normal(2, 400)
    first = attack.collude(own, own, context(torch.zeros(400)))
    step = (1 if follows else -1) * first.sign() * normal(400, seed=1).abs()
    resumed = ATTACKS["poisonedfl"]()
    resumed.load_state_dict(attack.state_dict())
    sizes = (step - first * step.norm() / first.norm()).abs()
    assert_close(
        resumed.collude(own, own, context(step, round=51)),
        factor * step.norm() * first.sign() * sizes / sizes.norm(),
    )


def test_success_leaves_out_the_target_class(floa):
    run = floa(
        "attack=badnets",
        "attack-fraction=0",
        "strategy=fedavg",
        "num-server-rounds=30",
        "attack-options=size=1",
    )
    assert run.summary["backdoor-success"] < 3  # with class 0 counted, it would be about 10
