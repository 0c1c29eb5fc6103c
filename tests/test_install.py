"""The product as pip installs it, outside the checkout. Its dependencies are this environment's."""

import ast
import json
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pandas as pd
import pytest
from conftest import PROJECT
from helpers import command
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from floa_app.support.errors import describe

PYPROJECT = tomllib.loads((PROJECT / "pyproject.toml").read_text())
PACKAGES = "floa_app", "strategies", "attacks"
FEATURES = "hdf5", "mlflow", "onnx", "pretrained", "tensorboard"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")
MAIN_JOB = """
import random, sys, floa_app
assert "torch" not in sys.modules
sys.modules |= dict.fromkeys(["h5py", "onnx", "onnxscript", "peft", "timm", "transformers"])
draws = random.getstate()
print(floa_app.__file__, floa_app.run(progress=False).summary["accuracy"])
assert random.getstate() == draws
"""


def succeeded(done):
    assert done.code == 0, done.output
    return done.output


@pytest.fixture(scope="module")
def repository(sandbox):
    """Of the files as they are now, committed or not."""
    folder = sandbox.home / "source"
    for name in PACKAGES:
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*who, "commit", "-m", "Test"]):
        succeeded(sandbox.run("git", *arguments, cwd=folder))
    return folder


def installed(sandbox, source, site):
    succeeded(sandbox.run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source))
    assert (site / "floa_app" / "py.typed").exists()
    assert (site / "floa_app" / "reports" / "page.html").exists()
    return {"cwd": site.parent, "PYTHONPATH": str(site)}


def test_from_a_wheel_the_command_runs_the_main_job(sandbox, repository, tmp_path):
    succeeded(sandbox.run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository))
    where = installed(sandbox, next(tmp_path.glob("floa-*.whl")), site := tmp_path / "site")
    succeeded(sandbox.run(site / "bin" / "floa", "run", "output-dir=run", **where))
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["accuracy"] > 90


def test_from_a_git_url_the_library_runs_the_main_job(sandbox, repository, tmp_path):
    where = installed(sandbox, f"git+{repository.as_uri()}", site := tmp_path / "site")
    file, accuracy = succeeded(sandbox.run(sys.executable, "-c", MAIN_JOB, **where)).split()
    assert file.startswith(str(site))
    assert float(accuracy) > 90


def test_the_version_is_the_projects():
    assert command("--version").output == f"floa {PYPROJECT['project']['version']}\n"


def names(requirements):
    return {canonicalize_name(Requirement(own).name) for own in requirements}


def imported_by(package):
    for file in (PROJECT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (own.name.partition(".")[0] for own in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_all_that_is_imported_is_declared():
    project, owners = PYPROJECT["project"], packages_distributions()
    extras = (own for extra in FEATURES for own in project["optional-dependencies"][extra])
    declared = names([*project["dependencies"], *extras])
    modules = {module for package in PACKAGES for module in imported_by(package)}
    modules -= {*sys.stdlib_module_names, *PACKAGES, "IPython"}  # a notebook brings its own
    assert {own for own in modules if not names(owners.get(own, ())) & declared} == set()


def test_the_other_lists_of_dependencies_agree():
    required, extras = (PYPROJECT["project"][k] for k in ("dependencies", "optional-dependencies"))
    every = names(own for listed in (required, *extras.values()) for own in listed)
    assert set(PYPROJECT["tool"]["uv"]["exclude-dependencies"]) == every
    assert {own for extra in FEATURES for own in extras[extra]} <= set(extras["test"])
    lines = (PROJECT / "requirements-node.txt").read_text().splitlines()
    on_a_node = {line for line in lines if not line.startswith("#")}
    assert on_a_node <= {own.replace("[simulation]", "") for own in required}


@pytest.mark.parametrize(
    ("module", "settings", "extra"),
    [
        ("h5py", ["dataset=uav", "data-dir=."], "hdf5"),
        ("timm", ["model=timm:resnet18"], "pretrained"),
        ("peft", ["model=timm:resnet18"], "pretrained"),
    ],
)
def test_a_missing_extra_is_named_before_training(floa, monkeypatch, module, settings, extra):
    monkeypatch.setitem(sys.modules, module, None)
    done = command("run", "engine=local", "output-dir=run", *settings)
    assert done.exit_code == 2
    assert f"needs {module}" in done.output
    assert done.output.endswith(f'pip install ".[{extra}]"\n')
    assert module in names(PYPROJECT["project"]["optional-dependencies"][extra])
    assert not Path("run").exists()


def test_only_an_export_to_onnx_needs_that_extra(floa, monkeypatch):
    command("run", "engine=local", "output-dir=run", "num-server-rounds=1")
    for module in ("onnxscript", "onnx"):
        monkeypatch.setitem(sys.modules, module, None)
        done = command("export", "run", "model.onnx")
        assert (done.exit_code, Path("model.onnx").exists()) == (2, False)
        assert f"needs {module}," in done.output
        assert done.output.endswith('pip install ".[onnx]"\n')
    assert command("export", "run", "model.pt2").exit_code == 0


def test_a_package_that_pandas_misses_is_named_with_its_command(monkeypatch, tmp_path):
    pd.DataFrame({"x": [1]}).to_excel(tmp_path / "t.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError) as raised:
        pd.read_excel(tmp_path / "t.xlsx")
    assert describe(raised.value).endswith("run: pip install openpyxl")
