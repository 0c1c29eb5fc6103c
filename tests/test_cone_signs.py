"""The cone audit beside pretend devices: each sign on either side of its limit, and the evidence.

The model has a hidden matrix, an output matrix and a bias. The three references are unit vectors
in the hidden matrix, and real inputs reach only its first two columns. All pretend devices send
0.05 of a reference, so each limit is its sign's margin above what such an update measures.
"""

import pytest
import torch
from helpers import QuadraticRoot, assert_close

from strategies.rules import Context, Layout, build
from strategies.rules.cone.signs import COLUMN, SIGNS, limits, measure
from strategies.rules.cone.view import View
from strategies.rules.root_data import Rehearsal, RootExamples
from strategies.rules.sizes import Sizes

LAYOUT = Layout(("hidden", "out.weight", "out.bias"), ((2, 4), (3, 2), (3,)))
FIRST, SECOND, UNREAL, THIRD, BESIDE = torch.eye(17)[[0, 1, 3, 4, 5]]
WORDS = {sign.name: sign.words for sign in SIGNS}


def outputs(column=(0, 0, 0), bias=(0, 0, 0)):
    """A change to the output layer that is too short to move an update out of the cone."""
    update = torch.zeros(17)
    update[8:14:2], update[14:] = torch.tensor(column), torch.tensor(bias)
    return 1e-3 * update


class Rehearsed(QuadraticRoot, RootExamples):
    def __init__(self, examples=None, goal=FIRST, **rehearsal):
        super().__init__(goal, torch.stack([FIRST, SECOND, THIRD]), examples)
        self.rehearsal = {
            "layer": ("hidden", torch.eye(4)[:2]),
            "accuracy_after": lambda own: 1 - own.any().item(),
        } | rehearsal

    def rehearse(self, most, count):
        pretenders = 0.05 * self.classes[torch.arange(count) % 2]
        return Rehearsal(self.references(most), pretenders, **self.rehearsal)

    def outputs_on_noise(self, weights, count):
        raise NotImplementedError

    def noisy_lengths(self):
        return None


def judged(*updates, rule=None, **root):
    context = Context(weights=torch.zeros(17), layout=LAYOUT, root=Rehearsed(**root))
    return (rule or build("fl-oa-cone"))(torch.stack(updates), context).verdict


@pytest.mark.parametrize(
    ("sign", "update", "root"),
    [
        # The rows' mean, times √3, over their norm: 0.015 and 0.025. The limit is 0.02.
        (None, FIRST + outputs((2, -1, -0.937)), {}),
        ("imbalance", FIRST + outputs((2, -1, -0.896)), {}),
        # t² / (1 + t²) lies outside the inputs' span: 0.028 and 0.031. The limit is 0.03.
        ("remainder", FIRST + 0.17 * UNREAL, {}),
        ("foreign", FIRST + 0.18 * UNREAL, {}),
        ("foreign", 0.01 * (FIRST + 0.18 * UNREAL), {}),
        # The distance from the cone, in references. The limit is 0.1.
        (None, FIRST + 0.09 * BESIDE, {}),
        ("remainder", FIRST + 0.11 * BESIDE, {}),
        # With two classes of three covered, it is 0.1 / (2/3)² = 0.225.
        (None, FIRST + 0.22 * BESIDE, {"examples": [30, 30, 0]}),
        ("remainder", FIRST + 0.23 * BESIDE, {"examples": [30, 30, 0]}),
        # Of the output layer's nine values, one more rises than falls. The limit is a tenth.
        (None, FIRST + outputs(bias=(1, -1, 0)), {}),
        ("rising", FIRST + outputs(bias=(1, -1, 1)), {}),
        (None, FIRST + outputs(bias=(1, -1, 1)), {"keeps_state": True}),
        # A reversed reference measures its length. The limit is −0.05 + 0.08.
        (None, -0.025 * FIRST, {}),
        ("reversed", -0.035 * FIRST, {}),
        # A regression's outputs may rise.
        (None, FIRST + outputs(bias=(1, -1, 1)), {"accuracy_after": None}),
    ],
)
def test_an_update_is_refused_for_the_first_sign_over_its_limit(sign, update, root):
    verdict = judged(SECOND, update, **root)
    assert verdict.reasons == ["", f"it {WORDS[sign]}" if sign else ""]
    assert verdict.scores[1] == 0 if sign else verdict.scores[0] > 0


def swapped(update):
    """The measure, where training on wrong labels gives 0.5·FIRST ± 0.5·BESIDE."""
    root = Rehearsed(mislabelled=torch.stack([FIRST + BESIDE, FIRST - BESIDE]) / 2)
    rehearsal = root.rehearse(20, 0)
    view = View.of(rehearsal.references, LAYOUT, torch.cat([root.classes, update[None]]))
    return float(measure(view, rehearsal)[0, COLUMN["swapped"]])


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_swapped_is_about_the_share_of_wrong_labels(share):
    # A little less, since right labels get the benefit of the doubt.
    found = swapped((1 - share) * FIRST + share * (FIRST + BESIDE) / 2)
    assert share - 0.08 <= found <= share


def test_what_wrong_labels_do_not_explain_either_is_not_swapped():
    assert swapped((FIRST + BESIDE) / 2 + 2 * UNREAL) < 0.1


def test_by_size_long_reversed_updates_outweigh_later_short_ones():
    def findings(sizes):
        rule = build("fl-oa-cone")
        for length in [-0.5] + [0.01] * 5:
            known = Context(weights=torch.zeros(17), layout=LAYOUT, root=Rehearsed(), sizes=sizes)
            verdict = rule(torch.stack([abs(length) * SECOND, length * FIRST]), known).verdict
        return [own.kind for own in verdict.findings]

    assert findings(Sizes({0: 10, 1: 10})) == ["ok", "suspect"]
    assert findings(None) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("distance", "sizes", "is_refused"),
    [(0.11, None, True), (0.29, Sizes({0: 1, 1: 1}), False), (0.31, Sizes({0: 1, 1: 1}), True)],
)
def test_a_regressions_site_may_lie_three_times_as_far(distance, sizes, is_refused):
    known = Context(
        weights=torch.zeros(17), layout=LAYOUT, root=Rehearsed(accuracy_after=None), sizes=sizes
    )
    verdict = build("fl-oa-cone")(torch.stack([SECOND, FIRST + distance * BESIDE]), known).verdict
    assert bool(verdict.reasons[1]) == is_refused


def test_a_limit_lies_above_the_pretend_devices_high_values():
    # From 0 to 1 the median is 0.5 and the 95th percentile 0.95.
    found = limits(torch.linspace(0, 1, 101).double()[:, None].repeat(1, len(SIGNS)), 1, True)
    assert_close(found[COLUMN["remainder"]], 0.95 + 0.1 + 0.7 * (0.95 - 0.5))
    assert_close(found[COLUMN["swapped"]], 2 * 0.5 + 0.25)
    assert found[COLUMN["imbalance"]] == torch.inf  # they lack the balance themselves


def test_without_the_mirror_nothing_counts_as_reversed():
    updates = -0.035 * FIRST, FIRST + outputs(bias=(1, -1, 1))
    assert judged(*updates, rule=build("fl-oa-cone", mirror=False)).reasons == ["", ""]


@pytest.mark.parametrize("name", ["fl-oa-cone", "arc+fl-oa-cone"])
def test_three_odd_updates_make_a_suspect_whose_usual_ones_are_refused_too(name):
    rule = build(name)
    kinds = [[f.kind for f in judged(FIRST, UNREAL, rule=rule).findings] for _ in range(3)]
    assert kinds == [["unclear", "unclear"], ["unclear", "unclear"], ["ok", "suspect"]]
    verdict = judged(FIRST, SECOND, rule=rule)
    assert verdict.weights.tolist() == [1, 0]
    assert verdict.reasons[1] == "its earlier updates make it a suspect"
    assert verdict.findings[1].why == f"3 of its 4 updates {WORDS['foreign']}"


def test_a_mixture_is_no_evidence_against_a_device():
    assert not judged(FIRST, UNREAL, SECOND, rule=build("nnm+fl-oa-cone", f=1)).findings


@pytest.mark.parametrize(("left", "kind"), [(0.41, "ok"), (0.39, "suspect")])
def test_the_remainder_alone_is_evidence_only_if_it_halves_the_accuracy(left, kind):
    rule, root = build("fl-oa-cone"), {"accuracy_after": lambda own: left if own.any() else 0.8}
    *_, verdict = (judged(FIRST, FIRST + BESIDE, rule=rule, **root) for _ in range(3))
    assert (verdict.scores[1], verdict.findings[1].kind) == (0, kind)


def test_the_fit_neither_silences_a_device_nor_hands_it_the_step():
    # The loss wants the first alone. It may have twice an even share, and the rest an eighth.
    others = SECOND, THIRD, SECOND + THIRD, SECOND + 3 * THIRD
    rule = build("fl-oa-cone", fit_steps=30)
    verdict = judged(FIRST, *(own / own.norm() for own in others), rule=rule, goal=5 * FIRST)
    assert verdict.weights[0] == pytest.approx(2 / 5, abs=0.02)
    assert verdict.weights.min() >= 1 / 8 / 5 - 1e-9


def test_a_long_update_is_clipped_to_the_references_length():
    assert_close(judged(4 * FIRST, 0.5 * SECOND).scales, [0.25, 1])
