import re
import tomllib

import pytest
from conftest import PROJECT

from attacks import ATTACKS
from floa_app.cli.catalogue import options_of
from floa_app.settings.model import flower_defaults, validate
from floa_app.settings.options import bind, parse_options
from floa_app.settings.reading import read_arguments
from floa_app.settings.table import as_markdown
from floa_app.support.errors import InputError
from floa_app.training.trainers import TRAINERS
from strategies.rules import RULES, STEPS
from strategies.server_optimizers import OPTIMIZERS

PYPROJECT = tomllib.loads((PROJECT / "pyproject.toml").read_text())


def test_pyproject_has_every_setting_with_its_default():
    assert PYPROJECT["tool"]["flwr"]["app"]["config"] == flower_defaults()


def test_flwr_run_installs_no_dependency_again():
    project = PYPROJECT["project"]
    needed = project["dependencies"] + [
        d for extra in project["optional-dependencies"].values() for d in extra
    ]
    assert {re.split(r"[\[<>=]", d)[0] for d in needed} == set(
        PYPROJECT["tool"]["uv"]["exclude-dependencies"]
    )


def test_the_docs_have_the_schemas_table():
    assert as_markdown() in (PROJECT / "docs/settings.md").read_text()


@pytest.mark.parametrize(
    ("page", "table"),
    [("rules", RULES | STEPS | TRAINERS), ("rules", OPTIMIZERS), ("attacks", ATTACKS)],
)
def test_the_docs_have_every_rule_and_attack_with_its_options(page, table):
    lines = (PROJECT / f"docs/{page}.md").read_text().splitlines()
    for name, factory in table.items():
        own = [line for line in lines if line.startswith(f"| `{name}` ")]
        assert any(all(option in line for option in options_of(factory).split()) for line in own), (
            name
        )


def test_a_file_as_people_save_it(tmp_path):
    file = tmp_path / "a=b.toml"
    file.write_bytes(
        '\ufeffLearning_Rate = 1\r\nstrategy = " FL-OA "\r\n'.encode()
        + b"seed = 4.0\r\nbatch-size = 9\r\n"
    )
    settings = read_arguments([str(file), "batch-size=7", 'attack="none"', "augment=True"])
    assert settings == validate(
        {"learning-rate": 1.0, "seed": 4, "batch-size": 7, "attack": "none", "augment": True}
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed = true", "expected a number"),
        ("seed = 1.5", "seed = 1.5"),
        ("strategy = krum", "line 1"),
        ("[run]\nseed = 1", "must be flat"),
        ("root_size = 1\nroot-size = 2", "set twice"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_file_names_its_cause(tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text + "\n")
    with pytest.raises(InputError, match=cause):
        read_arguments([str(tmp_path / "run.toml")])


@pytest.mark.parametrize("text", ["a=1 b_c=x,y", "a=1,b-c=x,y", " A = 1 ;  b-c = 'x,y', "])
def test_options_as_people_type_them(text):
    assert parse_options(text) == {"a": "1", "b-c": "x,y"}


def test_options_take_the_types_of_their_parameters():
    def factory(a: int, b=0.5, c=None, d: str = "", offered=0, **rest): ...

    found = bind(
        factory, parse_options("a=1 b=2 c=true d=007 other-key=1.5"), {"offered": 3, "unwanted": 4}
    )
    assert found == {"a": 1, "b": 2.0, "c": True, "d": "007", "offered": 3, "other_key": 1.5}
