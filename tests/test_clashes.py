"""A user's own `strategies.py` or `attacks.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

CLASH = "clashes with FL-OA's own package"


@pytest.mark.parametrize("name", ["strategies", "attacks"])
def test_a_script_beside_one_is_told_of_the_clash(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("")
    (script := tmp_path / "train.py").write_text("import floa_app\nfloa_app.run()")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert f"{name}.py {CLASH} `{name}`" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("setting", "file", "code"),
    [
        ("strategy=strategies:Mine", "strategies.py", ""),
        ("attack=attacks:Mine", "attacks.py", ""),
        ("attack=attacks.mine:Mine", "attacks/mine.py", ""),
        ("strategy=own_a:Mine", "strategies.py", "from strategies import Mine"),
        ("attack=own_b:Mine", "attacks.py", "import attacks\nMine = attacks.Mine"),
    ],
)
def test_a_setting_that_needs_one_is_told_of_the_clash(floa, setting, file, code):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("class Mine: ...")
    if code:
        Path(setting.split("=")[1].split(":")[0] + ".py").write_text(code)
    run = floa(setting)
    assert run.code == 2 and CLASH in run.output and "Rename yours" in run.output


def test_one_that_nothing_needs_stops_no_command(floa):
    Path("attacks.py").write_text("raise SystemExit")
    assert floa().code == 0
