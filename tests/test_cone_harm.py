"""The two witnesses of harm, on a model of a body and an output layer with two weights each."""

import pytest
import torch
from helpers import assert_close, normal

from strategies.rules import Layout
from strategies.rules.cone.harm import leanings
from strategies.rules.cone.sketch import Sketch
from strategies.rules.cone.view import View
from strategies.rules.root_data import References

LAYOUT = Layout(("body.weight", "out.weight"), ((2,), (2,)))
BODY, BESIDE, HEAD, _ = torch.eye(4)
REFERENCES = References(torch.stack([BODY + HEAD]), torch.tensor([30]))


def after(*rounds):
    """Each round is the global model, and one device's update from it."""
    memory = {}
    for weights, update in rounds:
        view = View.of(REFERENCES, LAYOUT, torch.stack([BODY + HEAD, update]))
        found = leanings(memory, [7], view, weights, Sketch(4, 2, seed=0))
    return found


@pytest.mark.parametrize(
    ("update", "value"), [(BODY + HEAD, 1), (-BODY - HEAD, -1), (9 * HEAD - BODY, -1)]
)
def test_the_root_data_speaks_for_the_worse_part(update, value):
    found = after((0 * BODY, update))
    assert_close(found.overall, [value])
    assert_close(found.harm, [-value / 4])


def test_the_kth_update_counts_one_kth_and_the_latest_most_for_the_weights():
    good, bad = (0 * BODY, BODY + HEAD), (0 * BODY, -BODY - HEAD)
    found = after(good, bad, bad)
    assert_close(found.overall, [(1 - 1 / 2 - 1 / 3) / (1 + 1 / 2 + 1 / 3)])
    assert_close(found.recent, [(0.36 - 0.6 - 1) / (0.36 + 0.6 + 1)])
    assert_close(found.opposed, -found.recent)


@pytest.mark.parametrize("way", [1, -1])
def test_the_path_speaks_where_the_root_data_cannot(way):
    update, moved = way * BESIDE, BODY + HEAD + BESIDE
    assert_close(after((0 * BODY, update), (moved, update)).overall, [way])


def test_a_path_that_leads_away_from_the_root_data_proves_nobody_wrong():
    assert_close(after((0 * BODY, BESIDE), (-BODY - HEAD - BESIDE, BESIDE)).overall, [0])


def test_a_site_that_the_model_follows_is_excused_by_the_path():
    update = BESIDE - 0.1 * (BODY + HEAD)
    assert_close(after((0 * BODY, update), (BODY + HEAD + BESIDE, update)).overall, [-1 + 1])


@pytest.mark.parametrize("seed", range(3))
def test_a_sketch_keeps_cosines_to_a_few_hundredths(seed):
    common, rows = normal(30_000, seed=seed) + 1, normal(20, 30_000, seed=seed + 10)
    rows = rows + torch.linspace(-1, 1, 20)[:, None] * common
    sketch = Sketch(30_000, 25_000, seed)
    found = sketch.products(sketch(rows), sketch(common[None])[0])
    exact = torch.stack([rows @ common, rows[:, :25_000] @ common[:25_000]], dim=1)
    assert sketch(rows).shape == (20, 4096)
    assert ((found - exact).abs() / (rows.norm(dim=1, keepdim=True) * common.norm())).max() < 0.1
