"""`floa sweep`: its file, what it runs and skips, and its tuning."""

import importlib.util
import json
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import psutil
import pytest
from conftest import PROJECT

from floa_app.settings.model import validate
from floa_app.simulation.cluster import Machine
from floa_app.support.errors import InputError
from floa_app.sweeps import algorithms
from floa_app.sweeps.plan import presets
from floa_app.sweeps.pool import Share
from floa_app.sweeps.sweep import Sweep

QUICK = "num-server-rounds = 2\n"
GRID = QUICK + '[grid]\nstrategy = ["fedavg", "median"]\nseed = [0, 1]\n'
RULE = """
from strategies.rules import Rule, Verdict
from {helper} import WEIGHT

class Equal(Rule):
    def judge(self, updates, context):
        return Verdict.of(updates.new_full((len(updates),), WEIGHT))
"""


def manifest(done):
    return json.loads((done.folder / "sweep.json").read_text())


def summary(done, key):
    return json.loads((done.folder / "cells" / key / "summary.json").read_text())


def test_each_cell_is_the_run_that_its_settings_describe(sweep, floa):
    done = sweep(GRID)
    assert done.code == 0
    assert [tuple(cell.labels.values()) for cell in done.ran] == [
        ("fedavg", "0"),
        ("fedavg", "1"),
        ("median", "0"),
        ("median", "1"),
    ]
    alone = floa("num-server-rounds=2", "strategy=median", "seed=1")
    assert summary(done, done.ran[3].key)["loss"] == alone.summary["loss"]


def test_variants_set_several_settings_and_options_add_up(sweep):
    done = sweep(
        QUICK
        + """
        [grid]
        strategy-options = ["fit-steps=0"]
        [grid.method]
        careful = { strategy = "fl-oa-cone", strategy-options = "bar=0.8", local-steps = 2 }
        """
    )
    (cell,) = done.ran
    assert cell.labels["method"] == "careful"
    assert cell.settings.training.local_steps == 2
    assert cell.settings.defence.strategy_options == "fit-steps=0 bar=0.8"


def test_without_attackers_all_attacks_are_one_run(sweep):
    done = sweep(QUICK + '[grid]\nattack-fraction = [0, 0.2]\nattack = ["alie", "ipm"]')
    assert [cell.settings.threat.attack for cell in done.ran] == ["none", "alie", "ipm"]


def test_the_command_line_narrows_an_axis_and_sets_other_keys(sweep):
    done = sweep(GRID, "strategy=median", "seed=1,7", "local-steps=1")
    assert [
        (c.settings.defence.strategy, c.settings.run.seed, c.settings.training.local_steps)
        for c in done.ran
    ] == [
        ("median", 1, 1),
        ("median", 7, 1),
    ]


def test_only_new_and_changed_cells_run_again(sweep):
    sweep(GRID)
    assert sweep(GRID).ran == []
    assert sweep("# A remark\nlearning-rate = 0.1\n" + GRID).ran == []  # the default
    assert len(sweep(GRID.replace("[0, 1]", "[2, 1, 0]")).ran) == 2
    assert len(sweep("learning-rate = 0.2\n" + GRID).ran) == 4


def test_a_change_to_code_that_a_rule_imports_runs_its_cells_again(sweep):
    Path("own_rule.py").write_text(RULE.format(helper="own_helper"))
    Path("own_helper.py").write_text("WEIGHT = 1.0")
    Path("unrelated.py").write_text("")
    text = QUICK + '[grid]\nstrategy = ["fedavg", "own_rule:Equal"]'
    assert len(sweep(text).ran) == 2
    Path("unrelated.py").write_text("x = 1")
    assert sweep(text).ran == []
    Path("own_helper.py").write_text("WEIGHT = 2.0")
    assert [cell.settings.defence.strategy for cell in sweep(text).ran] == ["own_rule:Equal"]


@pytest.fixture
def edit_source(monkeypatch, tmp_path):
    """Has sweeps read a changed copy of one of our modules, as after an upgrade."""
    find = importlib.util.find_spec

    def edit(module, old, new):
        text = Path(find(module).origin).read_text()
        assert old in text
        (copy := tmp_path / "edited.txt").write_text(text.replace(old, new, 1))
        spec = SimpleNamespace(origin=str(copy))
        monkeypatch.setattr("importlib.util.find_spec", lambda n: spec if n == module else find(n))
        algorithms._read.cache_clear()

    yield edit
    algorithms._read.cache_clear()


def test_cells_of_a_changed_algorithm_run_again_and_their_results_are_kept(sweep, edit_source):
    first = sweep(GRID)
    medians = {
        c.key: summary(first, c.key) for c in first.ran if c.settings.defence.strategy == "median"
    }
    edit_source("strategies.rules.coordinatewise", '"""', '"""Another remark. ')
    assert sweep(GRID).ran == []
    edit_source("strategies.rules.coordinatewise", "return ", "return 2 * ")
    assert "2 cells has changed" in sweep(GRID, "--dry-run").output
    assert not (first.folder / "superseded").exists()
    assert {cell.key for cell in sweep(GRID).ran} == medians.keys()
    for key, before in medians.items():
        assert json.loads((first.folder / f"superseded/{key}-1/summary.json").read_text()) == before
    assert sweep(GRID).ran == []


@pytest.mark.parametrize(
    ("module", "changed"),
    [
        ("strategies.rules.cone.signs", ["fl-oa-cone"]),
        ("strategies.audit.grouping", ["fl-oa-cone"]),
        ("floa_app.training.trainers.sgd", ["fl-oa-cone", "median"]),
        ("attacks.gaussian", ["fl-oa-cone", "median"]),
        ("strategies.rules.krum", []),
    ],
)
def test_an_algorithm_is_the_code_that_a_cell_uses(edit_source, module, changed):
    def hashes():
        named = {own: {"strategy": own, "attack": "gaussian"} for own in ("fl-oa-cone", "median")}
        return {name: algorithms.algorithm_hash(validate(own), []) for name, own in named.items()}

    before = hashes()
    edit_source(module, "return ", "return 2 * ")
    assert [name for name, found in hashes().items() if found != before[name]] == changed


def test_a_change_to_the_data_runs_the_cells_again(sweep):
    rows = [f"{k},{k % 7},{k % 2}" for k in range(300)]
    text = QUICK + 'dataset = "t.csv"\nlabel = "y"\nroot-size = 20\n'
    for count, expected in ((300, 1), (300, 0), (280, 1)):
        Path("t.csv").write_text("\n".join(["a,b,y", *rows[:count]]))
        done = sweep(text)
        assert (done.code, len(done.ran)) == (0, expected), done.output


def test_a_failed_cell_stops_no_other_and_is_tried_again(sweep):
    text = 'num-server-rounds = 4\n[grid]\nstrategy = ["mine:BrokenAudit", "fedavg"]'
    done = sweep(text)
    assert done.code == 1 and "the root disk is gone" in done.output
    assert [summary(done, cell.key)["status"] for cell in done.ran] == ["failed", "finished"]
    assert [cell.settings.defence.strategy for cell in sweep(text).ran] == ["mine:BrokenAudit"]


def test_a_stalled_or_diverged_cell_is_a_result(sweep):
    text = """
        task = "mine:line"
        strategy = "fedavg"
        num-server-rounds = 4
        [grid.case]
        stalls = { attack = "nan", attack-fraction = 1 }
        diverges = { attack = "none", server-learning-rate = 1e6 }
        """
    done = sweep(text, report=True)
    assert (done.code, done.output.count("FAILED")) == (0, 2)
    assert [summary(done, cell.key)["failure"] for cell in done.ran] == ["stalled", "diverged"]
    losses, shown = (
        (done.folder / "report/loss.md").read_text(),
        summary(done, done.ran[0].key)["loss"],
    )
    assert f"{shown:.3f} \\[stalled 1/1\\]" in losses and "diverged 1/1" in losses
    assert "stalled 1/1" in (done.folder / "report/loss.csv").read_text()
    assert sweep(text).ran == []


def test_shards_share_out_all_cells(sweep):
    parts = [sweep(GRID, "--shard", f"{k}/3", folder=f"part{k}").ran for k in (1, 2, 3)]
    assert list(map(len, parts)) == [2, 1, 1]
    for k in (1, 2, 3):
        shutil.copytree(f"part{k}", "runs/s", dirs_exist_ok=True)
    assert sweep(GRID).ran == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[grid]\nstrategy = ["fedavg", "medain"]', "median"),
        ('[grid]\nstratgy = ["fedavg"]', "strategy"),
        ('[gird]\nstrategy = ["fedavg"]', "grid"),
        ("[grid]\nnum-devices = [10, 100000]", "100000"),
        ('[grid]\nstrategy = ["fedavg", "bulyan"]\nassumed-attackers = [4]', "4f + 3"),
        ("[grid]\nlearning-rate = [0.1, -1]", "learning-rate"),
        ("seed = [0, 1]", "below [grid]"),
        ("[grid]\nseed = []", "grid.seed is empty"),
        ("[grid]\nseed = [1, 1]", "twice"),
        ("[grid]\nm = [{ seed = 1 }]", "needs a name"),
        ('[grid]\nseed = [1]\nm = [{ name = "a", seed = 2 }]', "two axes"),
        ('[grid]\nseed = [1]\n[report]\nrows = "sede"', "seed"),
        ("[grid]\nseed = [1]\n[tune.candidates]\nseed = [1, 2]", "cannot be tuned"),
        ('base = "absent.toml"', "absent.toml"),
        ("[grid\n", "line 1"),
        (
            "[grid]\n"
            + "".join(f"{k} = {list(range(1, 100))}\n" for k in ("seed", "quorum", "batch-size")),
            "100,000 at most",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_is_named_before_any_cell_runs(sweep, text, cause):
    done = sweep(text)
    assert done.code != 0 and cause in done.output, done.output
    assert done.ran == [] and not done.folder.exists()


def test_a_file_from_a_windows_editor_is_the_same_sweep(sweep):
    sweep(GRID)
    typed = GRID.replace("num-server-rounds", "Num_Server_Rounds").replace("[grid]", "[Grid]")
    done = sweep(typed.replace("\n", " \r\n").encode("utf-8-sig"))
    assert (done.code, done.ran) == (0, [])


def test_a_folder_with_other_files_is_left_alone(sweep):
    Path("thesis").mkdir()
    Path("thesis/report.html").write_text("mine")
    assert "not empty" in sweep(GRID, folder="thesis").output
    assert [path.name for path in Path("thesis").iterdir()] == ["report.html"]


def test_a_sweep_from_a_later_release_is_refused(sweep):
    done = sweep(GRID)
    (done.folder / "sweep.json").write_text(json.dumps(manifest(done) | {"format-version": 99}))
    again = sweep(GRID)
    assert again.code != 0 and "99" in again.output


TUNED = """
num-server-rounds = 4
attack = "none"
[grid]
strategy = ["fedavg"]
seed = [0, 1]
[tune]
each = "strategy"
on = { seed = [100, 101] }
candidates = { learning-rate = [1e-6, 0.1] }
"""


def test_tuning_runs_on_its_own_seeds_and_reports_the_winner(sweep):
    done = sweep(TUNED)
    trials, reported = done.ran[:4], done.ran[4:]
    assert {(c.settings.run.seed, c.settings.data.validation_fraction) for c in trials} == {
        (100, 0.1),
        (101, 0.1),
    }
    assert [(c.settings.run.seed, c.settings.training.learning_rate) for c in reported] == [
        (0, 0.1),
        (1, 0.1),
    ]
    for line in manifest(done)["tuning"]:
        scores = [summary(done, key)["validation-accuracy"] for key in line["keys"]]
        assert line["score"] == fmean(scores)


@pytest.mark.parametrize(("forged", "chosen"), [("accuracy", 0.1), ("validation-accuracy", 1e-6)])
def test_only_the_validation_score_decides(sweep, forged, chosen):
    done = sweep(TUNED)
    for cell in done.ran[:2]:
        file = done.folder / "cells" / cell.key / "summary.json"
        file.write_text(json.dumps(summary(done, cell.key) | {forged: 100.0}))
    cells = manifest(sweep(TUNED))["cells"]
    assert {cell["settings"].get("learning-rate", 0.1) for cell in cells} == {chosen}


@pytest.mark.parametrize("study", ["bound", "importance"])
def test_the_other_studies_run_and_are_drawn(sweep, study):
    attack = {"bound": "unreliable-1", "importance": "gaussian"}[study]
    done = sweep(
        f'study = "{study}"\nattack = "{attack}"\nnum-devices = 10\nfraction-train = 1\n' + QUICK,
        report=True,
    )
    assert done.code == 0, done.output
    assert (done.folder / "report" / f"{study}-1.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Sweep.read(name, small=small).check(with_data=False)
    assert " 0 finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    "file", sorted(PROJECT.glob("benchmarks/sweeps/*.toml")), ids=lambda f: f.stem
)
def test_every_published_sweep_is_valid(file, tmp_path, capsys):
    Sweep.read(str(file), [f"output-dir={tmp_path}"]).check(with_data=False)
    assert " 0 finished" in capsys.readouterr().out


def test_cells_share_a_clusters_cores_and_gpus():
    cluster = [Machine(16, 2), Machine(8)]
    assert Share(2, 0.5).on(cluster, "auto").slots(cluster) == 4
    assert Share(3, 0.5).on(cluster, "cpu").slots(cluster) == 5 + 2
    with pytest.raises(InputError, match="no machine has 32 CPUs"):
        Share(32).on(cluster, "auto")


def test_on_ray_a_killed_sweep_ends_with_the_same_table(sandbox, sweep, tmp_path):
    text = 'num-server-rounds = 25\n[grid]\nstrategy = ["fl-oa", "median"]\nseed = [0, 1, 2, 3]'
    whole = sweep(text, report=True, folder="whole")
    command = ["floa", "sweep", "s.toml"]
    with subprocess.Popen(command, env=sandbox.environment, stdout=subprocess.DEVNULL) as first:
        while len(list(tmp_path.glob("runs/s/cells/*/summary.json"))) < 3:
            assert first.poll() is None
            time.sleep(0.02)
        for process in sandbox.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert len(list(tmp_path.glob("runs/s/cells/*/summary.json"))) < 8
    again = sandbox.run(*command, cwd=tmp_path)
    assert again.code == 0, again.output
    assert "Warning" not in again.output
    table = "report/accuracy.csv"
    assert (tmp_path / "runs/s" / table).read_bytes() == (whole.folder / table).read_bytes()


def test_on_ray_a_cell_whose_process_dies_stops_no_other(sandbox, tmp_path):
    shutil.copy(PROJECT / "tests/plugins/mine.py", tmp_path)
    (tmp_path / "s.toml").write_text(QUICK + '[grid]\nstrategy = ["mine:Dies", "mine:Shortest"]')
    done = sandbox.run("floa", "sweep", "s.toml", cwd=tmp_path)
    assert done.code == 1 and "its process died" in done.output
    rows = (tmp_path / "runs/s/report/runs.csv").read_text().splitlines()[1:]
    assert [row.split(",")[:2] for row in rows] == [
        ["mine:Dies", "failed"],
        ["mine:Shortest", "finished"],
    ]


def test_each_attack_gets_its_own_grid_of_options(sweep):
    done = sweep(
        """
        num-server-rounds = 1
        strategy = "fedavg"
        [grid]
        attack = ["badnets", "alie", "label-flip"]
        attack-fraction = [0, 0.5]
        [worst]
        badnets = { share = [0.1, 0.5], target = [0, 7] }
        alie = { z = 6 }
        """
    )
    assert {
        (cell.settings.threat.attack, cell.settings.threat.attack_options) for cell in done.ran
    } == {
        ("none", ""),
        ("label-flip", ""),
        ("alie", "z=6"),
        *(("badnets", f"share={s} target={t}") for s in (0.1, 0.5) for t in (0, 7)),
    }
    assert len(done.ran) == 7


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ipm = { factor = [1] }", "attack in .worst."),
        ("alie = [1, 2]", "worst.alie must be a table"),
        ("alie = { z = [] }", "worst.alie.z is empty"),
        ("alie = { zz = [1] }", "option 'zz'"),
    ],
)
def test_a_mistake_in_the_options_to_try_is_named(tmp_path, line, cause):
    (path := tmp_path / "s.toml").write_text(f'attack = "alie"\n[worst]\n{line}\n')
    with pytest.raises(InputError, match=cause):
        Sweep.read(str(path), [f"output-dir={tmp_path}/out"]).check(with_data=False)
