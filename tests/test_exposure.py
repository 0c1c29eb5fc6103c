"""The guard that keeps a small site, or a small model, out of a private run."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from federation import edit, play, refusals
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from link import running
from test_joining import deploy
from test_own_app_leaks import SIZE, node

from floa_app.support.errors import InputError, RunError
from strategies import RobustStrategy, make_auditor_key, make_device_key, private_mod, serve_auditor
from strategies.private.exposure import EXPOSED, ExposedError, Guard
from strategies.private.ledger import spent
from strategies.private.opening import UNKNOWN
from strategies.rules import RULES, build
from strategies.rules.base import directions_asked

BY_SITE = "dataset=t.csv", "site-column=site", "label=label"


@pytest.fixture
def table(floa):
    """Writes `t.csv`, with eight columns and sites of these sizes."""

    def write(*sizes, is_regression=False):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(rng.normal(size=(sum(sizes), 8)), columns=list("abcdefgh"))
        score = frame.a - frame.b + 0.3 * rng.normal(size=len(frame))
        sites = np.repeat([f"site-{k}" for k in range(len(sizes))], sizes)
        frame.assign(site=sites, label=score if is_regression else score > 0).to_csv(
            "t.csv", index=False
        )

    return write


@pytest.mark.parametrize(
    ("rows", "columns", "weights", "allowance"),
    [(200, 8, 10_000, 800), (200, 8, 500, 250), (3, 784, 50_000, 96), (None, 8, 500, 250)],
)
def test_half_of_the_values_or_of_the_weights_may_be_opened(rows, columns, weights, allowance):
    within, over = (Guard(0, n, columns, weights, rows) for n in (allowance, allowance + 1))
    assert (within.objection(), within.rounds_left()) == ("", allowance)
    assert (over.objection().endswith(f" {allowance}"), over.rounds_left()) == (True, 0)


def test_repeated_rounds_and_later_runs_count_against_one_allowance(tmp_path):
    def guard(run, rounds):
        return Guard(4, rounds, 10, 1000, 10, tmp_path / "account", run)  # 10 rounds in all

    for _ in range(6):
        guard("first", 4).pay()
    with pytest.raises(ExposedError, match="25 numbers, after 30 in earlier runs, and its 10 rows"):
        guard("second", 5).pay()
    for _ in range(4):
        guard("third", 2).pay()
    for run in ("first", "third", "fourth"):
        with pytest.raises(ExposedError):
            guard(run, 1).pay()
    assert spent(tmp_path / "account") == {"first": 30, "third": 20}


def test_a_rule_that_asks_for_directions_of_its_own_counts_as_asking_for_the_most():
    counts = [directions_asked(build(name), 10) for name in ("fedavg", "fltrust", "fl-oa-cone")]
    assert counts == [0, 1, 13]
    assert directions_asked(type("Mine", (RULES["fltrust"],), {})(), 10) == 1
    assert directions_asked(type("Mine", (RULES["fltrust"],), {"directions": None})(), 10) == 32


def test_a_small_site_is_named_before_the_run_and_sends_nothing(floa, table):
    table(300, 300, 300, 12)
    run = floa(*BY_SITE, "private=true", "num-server-rounds=10", "validation-fraction=0")
    assert "cannot hide 1 of the 4 devices (site-3)" in run.output.split("round 1/")[0]
    assert [refusals(run, round_) for round_ in (1, 10)] == [{3: EXPOSED}] * 2
    assert run.summary["final"]["auroc"] > 0.9


def test_too_few_sites_stop_the_run_unless_noise_hides_them(floa, table):
    table(300, 300, 12)
    settings = *BY_SITE, "private=true", "num-server-rounds=10"
    run = floa(*settings)
    assert (run.code, "only with privacy-epsilon" in " ".join(run.output.split())) == (2, True)
    run = floa(*settings, "privacy-epsilon=8", "root-dataset=t.csv", "model=linear")
    assert (run.code, refusals(run, 1), run.summary["honest-suspected"]) == (0, {}, 0)
    assert run.summary["final"]["auroc"] > 0.9


@pytest.mark.parametrize("is_regression", [False, True])
def test_the_default_recipe_stays_within_what_the_smallest_site_allows(table, is_regression):
    table(400, 400, 400, 200, is_regression=is_regression)
    assert deploy("init", "f", *BY_SITE, "--split-data").exit_code == 0
    stored = tomllib.loads(Path("f/server/settings.toml").read_text())
    rows = len(np.load("f/site-3/data.npz")["targets"])
    assert 0.7 * rows * 8 / 2 < 6 * stored["num-server-rounds"] <= rows * 8 / 2
    assert stored["strategy-options"] == ("groups=2" if is_regression else "")
    assert (stored["private"], stored["model"]) == (True, "tabular")
    assert deploy("check", "f").exit_code == 0


def test_a_model_of_few_inputs_gets_enough_hidden_units(floa):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(2, size=9000), "b": rng.integers(2, size=9000)})
    frame.assign(site=np.arange(9000) % 4, label=frame.a ^ frame.b).to_csv("t.csv", index=False)
    assert "leaves devices out" not in deploy("init", "f", *BY_SITE, "--split-data").output
    stored = tomllib.loads(Path("f/server/settings.toml").read_text())
    assert (stored["num-server-rounds"], stored["hidden-size"] > 64) == (150, True)


@pytest.mark.parametrize(
    ("sites", "setting", "cause"),
    [
        (4, "strategy=median", "reads the updates' values"),
        (4, "num-auditors=3", "several auditors"),
        (4, "model=linear", "weights hides"),
        (3, "seed=0", "needs 4 sites, so that it can lose one"),
    ],
)
def test_where_a_new_deployment_cannot_be_private_init_says_why(table, sites, setting, cause):
    table(*[300] * sites)
    done = deploy("init", "f", *BY_SITE, setting, "--split-data")
    said = " ".join(done.output.split())
    assert (done.exit_code, cause in said, "private=false" in said) == (2, True, True), said
    assert not Path("f").exists()
    assert deploy("init", "f", *BY_SITE, setting, "private=false", "--split-data").exit_code == 0


def test_sites_join_a_private_federation_with_one_request_and_are_counted_at_the_start(
    table, make_link
):
    table(300, 300, 300, 300)
    settings = *BY_SITE, "num-server-rounds=3"
    assert deploy("init", "data", *settings, "--split-data").exit_code == 0
    assert deploy("init", "f", *settings, "--server-only").exit_code == 0
    told = {}
    for name in ("auditor-0", "site-0", "site-1", "site-2", "site-3"):
        assert "needs 4 sites" in " ".join(deploy("start", "f/server").output.split())
        role = ["--auditor"] * (name == "auditor-0")
        told[name] = deploy("request", f"f/{name}", *role).output.split()[-1]
        assert deploy("approve", "f/server", f"f/{name}/request.json", *role).exit_code == 0
        assert deploy("accept", f"f/{name}", f"{name}-approved").exit_code == 0
        edit(Path(f"f/{name}/party.toml"), 'data = ""', f'data = "../../data/{name}/data.npz"')
        Path(f"f/{name}/auditor.pub").write_bytes(Path("f/auditor-0/auditor.pub").read_bytes())
    with pytest.raises(RunError, match=UNKNOWN):
        play(make_link, "f")
    Path("f/server/run").rename("failed")

    for name in ("site-0", "site-1", "site-2"):
        asking = "approve", "f/auditor-0", f"{name}-approved/request.json"
        assert "add --fingerprint" in deploy(*asking).output
        assert deploy(*asking, "--fingerprint", told["site-3"]).exit_code == 2
        assert deploy(*asking, "--fingerprint", told[name]).exit_code == 0
    assert f"site-3: {UNKNOWN}" in " ".join(deploy("check", "f").output.split())
    run = play(make_link, "f")
    assert [line["reason"] for line in run.lines("audit")[-4:]] == ["", "", "", UNKNOWN]
    assert run.summary["skipped-rounds"] == 0
    assert deploy("revoke", "f/auditor-0", "site-0").exit_code == 0
    assert "has approved 2 devices" in deploy("check", "f/auditor-0").output


def test_real_devices_refuse_a_later_run_that_their_accounts_cannot_hold(init, make_link):
    folder = init("private=true", "strategy=fl-oa-cone", "fraction-train=1", "hidden-size=1")
    assert play(make_link, folder).summary["skipped-rounds"] == 0
    assert list(spent(folder / "device-0/exposure.sqlite").values()) == [2 * 14]  # of 85 / 2
    (folder / "server/run").rename("first")
    with pytest.raises(InputError, match="cannot hide 4 of the 4 devices"):
        play(make_link, folder)
    assert not (folder / "server/run").exists()


def test_a_real_auditor_stops_after_its_owners_number_of_rounds(init, make_link):
    folder = init("private=true", "strategy=fltrust", "fraction-train=1", "num-server-rounds=5")
    edit(folder / "auditor-0/settings.toml", "audited-rounds = 1000", "audited-rounds = 2")
    with pytest.raises(Exception, match="as many rounds as its owner allows"):
        play(make_link, folder)
    assert "most-audited-rounds" in deploy("check", folder / "auditor-0").output


@pytest.mark.parametrize("has_noise", [False, True])
def test_an_own_apps_device_counts_by_its_examples(make_link, tmp_path, has_noise):
    """One row counts as 64 values, which hide 32 numbers. The first round counts as 33."""
    public = make_auditor_key(tmp_path / "auditor")
    auditor = ClientApp()
    serve_auditor(auditor, "fedavg", private=tmp_path / "auditor")
    (tmp_path / "auditor/devices").mkdir()
    apps = []
    for name, rows in enumerate((1, 65, 65, 65)):
        own = make_device_key(tmp_path / str(name))
        (tmp_path / f"auditor/devices/{name}.pub").write_text("\ufeff" + own.read_text() + "\r\n")
        own.with_name("auditor.pub").write_bytes(public.read_bytes())
        mod = private_mod(own.with_name("auditor.pub"), differentially_private=has_noise)
        apps.append(app := ClientApp(mods=[mod]))
        content = {
            "arrays": ArrayRecord({"w": torch.rand(SIZE)}),
            "m": MetricRecord({"num-examples": rows}),
        }
        app.train()(lambda message, _, own=content: Message(RecordDict(own), reply_to=message))
    link = make_link()
    judge = link.connect(running(auditor, node(role="auditor")))
    small, *_ = (link.connect(running(app, node())) for app in apps)
    strategy = RobustStrategy("fedavg", auditor=judge, private=True)
    strategy.start(link.grid, ArrayRecord({"w": torch.zeros(SIZE)}), 1, train_config=ConfigRecord())
    records = strategy.last_round.by_device
    assert (EXPOSED in records[small].reason, strategy.last_round.skipped) == (not has_noise, "")
    assert sum(spent(tmp_path / "1/exposure.sqlite").values()) == (0 if has_noise else 33)


def test_a_run_with_noise_says_that_its_budget_is_not_for_a_person(floa, table):
    table(200, 200, 200)
    pd.read_csv("t.csv").assign(person=np.arange(600) // 4).to_csv("t.csv", index=False)
    noise = "privacy-epsilon=8", "root-dataset=t.csv"
    run = floa(*BY_SITE, *noise, "group-column=person")
    assert "for one row, not for one person" in " ".join(run.output.split())
    assert any("a person as a whole" in own for own in run.summary["outside-epsilon"])
    assert (
        "person" not in floa(*BY_SITE, *noise, "ignore-columns=person").output.split("Finished")[1]
    )
