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
from strategies.rules.root_data import References, Rehearsal, RootExamples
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
    def __init__(self, examples=None, goal=FIRST, length=0.05, **rehearsal):
        super().__init__(goal, torch.stack([FIRST, SECOND, THIRD]), examples)
        self.length = length
        self.rehearsal = {"layer": ("hidden", torch.eye(4)[:2])} | rehearsal

    def rehearse(self, most, count):
        pretenders = self.length * self.classes[torch.arange(count) % 2]
        return Rehearsal(self.references(most), pretenders, **self.rehearsal)

    def outputs_on_noise(self, weights, count):
        raise NotImplementedError

    def noisy_lengths(self):
        return None


def judged(*updates, rule=None, rows=0, weights=None, **root):
    sizes = Sizes(dict.fromkeys(range(len(updates)), rows)) if rows else None
    weights = torch.zeros(17) if weights is None else weights
    context = Context(weights=weights, layout=LAYOUT, root=Rehearsed(**root), sizes=sizes)
    return (rule or build("fl-oa-cone"))(torch.stack(updates), context).verdict


@pytest.mark.parametrize(
    ("sign", "update", "root"),
    [
        # The rows' mean, times √3, over their norm: 0.015 and 0.025. The limit is 0.02.
        (None, FIRST + outputs((2, -1, -0.937)), {}),
        ("imbalance", FIRST + outputs((2, -1, -0.896)), {}),
        # t² / (1 + t²) lies outside the inputs' span, where noise has a half. That gives 0.028
        # and 0.033, and the limit is 0.03.
        ("remainder", FIRST + 0.12 * UNREAL, {}),
        ("foreign", FIRST + 0.13 * UNREAL, {}),
        ("foreign", 0.01 * (FIRST + 0.13 * UNREAL), {}),
        # The distance from the cone, in references. The limit is 0.1.
        (None, FIRST + 0.09 * BESIDE, {}),
        ("remainder", FIRST + 0.11 * BESIDE, {}),
        # With two classes of three covered, it is 0.1 / (2/3)² = 0.225.
        (None, FIRST + 0.22 * BESIDE, {"examples": [30, 30, 0]}),
        ("remainder", FIRST + 0.23 * BESIDE, {"examples": [30, 30, 0]}),
        # Of the output layer's nine values, one or three more rise than fall. The limit is 0.3.
        (None, FIRST + outputs(bias=(1, -1, 1)), {}),
        ("rising", FIRST + outputs(bias=(1, 1, 1)), {}),
        (None, FIRST + outputs(bias=(1, 1, 1)), {"keeps_state": True}),
        # A regression's outputs may rise.
        (None, FIRST + outputs(bias=(1, 1, 1)), {"has_classes": False}),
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
    return float(measure(view, rehearsal, torch.zeros(1).double())[0, COLUMN["swapped"]])


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_swapped_is_about_the_share_of_wrong_labels(share):
    # A little less, since right labels get the benefit of the doubt.
    found = swapped((1 - share) * FIRST + share * (FIRST + BESIDE) / 2)
    assert share - 0.08 <= found <= share


def test_what_wrong_labels_do_not_explain_either_is_not_swapped():
    assert swapped((FIRST + BESIDE) / 2 + 2 * UNREAL) < 0.1


@pytest.mark.parametrize(
    ("share", "rows", "root", "is_refused"),
    [
        (0.2, 500, {}, False),
        (0.4, 500, {}, True),
        (0.4, 20, {}, False),
        (0.4, 500, {"has_classes": False}, False),
        (0.7, 20, {"has_classes": False}, True),
    ],
)
def test_few_rows_or_a_regression_must_look_more_swapped(share, rows, root, is_refused):
    wrong = torch.stack([FIRST + BESIDE, FIRST - BESIDE]) / 2
    update = (1 - share) * FIRST + share * wrong[0]
    verdict = judged(SECOND, update, rows=rows, mislabelled=wrong, length=1, **root)
    assert verdict.reasons[1] == (f"it {WORDS['swapped']}" if is_refused else "")


@pytest.mark.parametrize(
    ("update", "sign"),
    [
        (FIRST + 3 * BESIDE, None),
        # Halfway from the limit of 0.03 to noise is 0.515. These have 0.4 and 0.66.
        (FIRST + 0.5 * UNREAL, None),
        (FIRST + 0.7 * UNREAL, "foreign"),
        (FIRST + 10 * BESIDE, "remainder"),
    ],
)
def test_a_site_that_is_only_different_keeps_the_weight_of_its_size(update, sign):
    verdict = judged(SECOND, update, rows=100)
    assert verdict.reasons[1] == (f"it {WORDS[sign]}" if sign else "")
    assert verdict.weights.tolist() == ([1, 0] if sign else [0.5, 0.5])


def test_a_limit_lies_above_the_pretend_devices_high_values():
    # From 0 to 1 the median is 0.5 and the 95th percentile 0.95.
    honest = torch.linspace(0, 1, 101).double()[:, None].repeat(1, len(SIGNS))
    rehearsal = Rehearsed().rehearse(20, 0)
    view = View.of(rehearsal.references, LAYOUT, torch.stack([FIRST, SECOND, THIRD, FIRST]))
    (found,) = limits(honest, view, rehearsal, torch.tensor([100]))
    assert_close(found[COLUMN["remainder"]], 0.95 + 0.1 + 0.7 * (0.95 - 0.5))
    assert_close(found[COLUMN["swapped"]], 2 * 0.5 + 0.25)
    assert found[COLUMN["imbalance"]] == torch.inf  # they lack the balance themselves


@pytest.mark.parametrize(
    ("options", "kinds"),
    [({}, "ok suspect"), ({"mirror": False}, "ok ok"), ({"without": "foreign+harm"}, "ok ok")],
)
def test_short_reversed_updates_show_no_other_sign_but_do_harm(options, kinds):
    rule = build("fl-oa-cone", **options)
    *_, verdict = (judged(FIRST, -0.01 * SECOND, rule=rule) for _ in range(4))
    assert [own.kind for own in verdict.findings] == kinds.split()


def test_an_unknown_sign_is_refused():
    with pytest.raises(ValueError, match="without takes imbalance, foreign"):
        build("fl-oa-cone", without="harm+hram")


@pytest.mark.parametrize("name", ["fl-oa-cone", "arc+fl-oa-cone"])
def test_three_odd_updates_make_a_suspect_whose_usual_ones_are_refused_too(name):
    rule = build(name)
    kinds = [[f.kind for f in judged(FIRST, UNREAL, rule=rule).findings] for _ in range(3)]
    assert kinds == [["unclear", "unclear"], ["unclear", "unclear"], ["ok", "suspect"]]
    verdict = judged(FIRST, SECOND, rule=rule)
    assert verdict.weights.tolist() == [1, 0]
    assert verdict.reasons[1] == "its earlier updates make it a suspect"
    assert verdict.findings[1].why == f"3 of its 4 updates {WORDS['foreign']}, since round 1"


def test_a_mixture_is_no_evidence_against_a_device():
    assert not judged(FIRST, UNREAL, SECOND, rule=build("nnm+fl-oa-cone", f=1)).findings


@pytest.mark.parametrize(
    ("update", "kind"),
    [(FIRST + BESIDE, "ok"), (BESIDE - FIRST, "suspect"), (FIRST + 10 * BESIDE, "suspect")],
)
def test_the_remainder_is_evidence_only_if_opposed_or_ten_times_too_long(update, kind):
    rule = build("fl-oa-cone", without="harm")
    *_, verdict = (judged(FIRST, update, rule=rule) for _ in range(3))
    assert (verdict.scores[1], verdict.findings[1].kind) == (0, kind)


@pytest.mark.parametrize(("count", "most"), [(2, 2 / 3), (3, 1 / 2)])
def test_the_fit_leaves_no_round_to_one_device(count, most):
    rule = build("fl-oa-cone", fit_steps=30)
    verdict = judged(*[FIRST, SECOND, THIRD][:count], rule=rule, goal=5 * FIRST)
    assert verdict.weights[0] == pytest.approx(most)


def test_devices_with_a_common_payload_share_one_vote():
    # Each remainder is 0.8 of its update. Their cosine, beside a slight one of 0.1, is 0.64 / 0.65.
    rows = torch.stack([FIRST, SECOND, THIRD]) * 0.6 + 0.8 * torch.stack([BESIDE, BESIDE, UNREAL])
    rows = torch.nn.functional.pad(torch.cat([Rehearsed().classes, rows]), (0, 100))
    view = View.of(References(rows[:3], torch.full((3,), 30)), None, rows)
    shared = 1 + (0.64 / 0.65 - 0.3) / 0.7
    assert_close(view.accomplices(torch.arange(3)), [shared, shared, 1])
    assert view.copies(torch.arange(3)).tolist() == [1, 1, 1]


def test_evidence_of_format_version_1_goes_on_counting():
    # Of 9 updates 5 were odd: 4 foreign and 1 reversed. The evidence stands at its most.
    released = torch.tensor([9, 5, 0, 13.8, 1, 0, 4, 0, 0, 1, 0], dtype=torch.float64)
    rule = build("fl-oa-cone")
    rule.load_state_dict({"evidence/1": released, "pretenders": torch.zeros(96, 6).double()})
    verdict = judged(FIRST, SECOND, rule=rule)
    assert verdict.findings[1] == ("suspect", f"4 of its 10 updates {WORDS['foreign']}")
    assert len(rule.state_dict()["pretended"]) == 96


def test_the_fit_neither_silences_a_device_nor_hands_it_the_step():
    # The loss wants the first alone. It may have twice an even share, and the rest an eighth.
    others = SECOND, THIRD, SECOND + THIRD, SECOND + 3 * THIRD
    rule = build("fl-oa-cone", fit_steps=30)
    verdict = judged(FIRST, *(own / own.norm() for own in others), rule=rule, goal=5 * FIRST)
    assert verdict.weights[0] == pytest.approx(2 / 5, abs=0.02)
    assert verdict.weights.min() >= 1 / 8 / 5 - 1e-9


def test_a_long_update_is_clipped_to_the_references_length():
    assert_close(judged(4 * FIRST, 0.5 * SECOND).scales, [0.25, 1])
