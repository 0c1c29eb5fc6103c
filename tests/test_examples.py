"""Each example runs, and shows what it says it shows."""

import re
import runpy
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from conftest import PROJECT
from flwr.app import Context, RecordDict
from link import running
from nbclient import NotebookClient

import floa_app
from attacks import ATTACKS

EXAMPLES = PROJECT / "examples"

pytestmark = pytest.mark.usefixtures("floa")


def example(name):
    return runpy.run_path(str(EXAMPLES / name))


def rows_of(output, name):
    found = re.findall(rf"^{name} +([\d. ]+)$", output, re.M)
    return [list(map(float, row.split())) for row in found]


def test_the_readme_lists_every_example():
    listed = (EXAMPLES / "README.md").read_text()
    names = [path.name for path in EXAMPLES.iterdir() if path.name[0] not in "._R"]
    assert [name for name in names if name not in listed] == []


def test_the_notebook_has_twenty_lines_and_shows_progress_and_a_plot(sandbox):
    notebook = nbformat.read(EXAMPLES / "compare_rules.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(cell.source.splitlines()) for cell in code) <= 20
    more = "print(accuracy.shape)", "floa_app.run(strategy=nearest, num_server_rounds=4)"
    notebook.cells += map(nbformat.v4.new_code_cell, more)
    NotebookClient(notebook, timeout=300).execute(
        env=sandbox.environment | {"PYTHONPATH": str(PROJECT)}
    )
    swept, plotted, shape, ran = (cell.outputs for cell in notebook.cells[-4:])
    assert shape[0].text == "(4, 2)\n"
    assert "image/png" in plotted[0].data
    for outputs, end in ((swept, " 8/8 "), (ran, " 4/4 ")):
        (bar,) = (own for own in outputs if own.output_type == "display_data")
        assert end in bar.data["text/plain"]
        assert not any(own.get("name") == "stderr" for own in outputs)
    assert not list(Path().iterdir())


def test_the_new_defence_meets_the_whole_catalogue(capsys):
    names = example("new_defence.py")
    small = {"num_server_rounds": 1, "num_devices": 5, "fraction_train": 1, "hidden_size": 8}
    names["main"](strategy=[names["agreeing"]], progress=False, **small)
    output = capsys.readouterr().out
    accuracies = {name: rows_of(output, name) for name in ATTACKS if "rare" not in name}
    assert all(accuracies.values())
    assert rows_of(output, "agreeing")[0][0] == pytest.approx(
        min(accuracies.values())[0][0], abs=0.06
    )
    result = floa_app.run(strategy=names["agreeing"], num_server_rounds=3, progress=False)
    assert result.summary["attacker-weight"] == 0


def test_the_new_attack_harms_a_plain_mean_more_than_the_audit(capsys):
    example("new_attack.py")["main"](num_server_rounds=6, progress=False)
    output = capsys.readouterr().out
    (plain,), (audited,) = rows_of(output, "fedavg"), rows_of(output, "fl-oa-cone")
    assert plain[-1] == min(plain[:3]) < audited[-1] - 20


def test_the_hospitals_get_predictions_and_the_liar_gets_no_weight():
    example("hospitals.py")["main"]()
    new = pd.read_csv("predictions.csv")
    risk = (new.age - 62) / 5 + (new.pressure.fillna(130) - 130) / 8 + 2 * (new.smoker == "yes")
    assert ((new.prediction == "readmitted") == (risk > 0)).mean() > 0.9
    assert ((new.chance > 0.5) == (new.prediction == "readmitted")).all()
    weights = floa_app.load(next(Path("runs").iterdir())).devices.set_index("name")["weight"]
    assert weights.idxmin() == "Elm"
    assert weights["Elm"] < 0.05


def test_the_text_example_trains_an_adapter_and_predicts(tmp_path, capsys):
    import transformers

    names = example("text_lora.py")
    words = sorted({word for text in names["make_messages"]().text for word in text.split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, initializer_range=0.1, **sizes
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "tiny")
    tokenizer = transformers.BertTokenizer(vocab={word: k for k, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(tmp_path / "tiny")
    transformers.logging.set_verbosity_warning()
    names["main"](str(tmp_path / "tiny"))
    output = capsys.readouterr().out
    second_factors, head = 4 * 6 * 32, 3 * 32 + 3
    assert f"label-flip from 2; {second_factors + head} parameters" in output
    assert re.search(r"where is my parcel +(billing|delivery|account)\n", output)
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING


def test_the_private_federation_holds_as_the_clear_one_does(capsys):
    example("private_federation.py")["main"](num_server_rounds=8)
    output = capsys.readouterr().out
    (clear,), (private,) = rows_of(output, "in the clear"), rows_of(output, "private")
    assert private == pytest.approx(clear, abs=5)
    ((accuracy, _, epsilon),) = rows_of(output, "with noise too")
    assert (accuracy > 30, 7.8 < epsilon <= 8) == (True, True)


def test_root_images_are_rebuilt_through_noise_but_not_from_a_private_run(capsys):
    example("rebuild_image.py")["main"](rounds=10)
    output = capsys.readouterr().out
    names = "no defence", "noise alone", "a private run", "unrelated images"
    plain, noisy, private, unrelated = (rows_of(output, name)[0][0] for name in names)
    assert plain < 5 and noisy < 30 < private and unrelated > 20
    assert Path("rebuilt.png").read_bytes().startswith(b"\x89PNG")


def test_the_flower_app_learns_only_with_its_marked_lines(sandbox, make_link, capsys):
    built = sandbox.run("flwr", "build", "--app", EXAMPLES / "flower-app", cwd=Path.cwd())
    assert built.code == 0, built.output
    accuracy = {}
    for robust in (False, True):
        torch.manual_seed(0)
        app, link = example("flower-app/digits_app.py"), make_link()
        for part in range(6):
            config = {"partition-id": part, "num-partitions": 6}
            last = link.connect(running(app["client"], Context(0, 0, config, RecordDict(), {})))
        config = {"robust": robust, "num-server-rounds": 4, "auditor": str(last)}
        app["server"](link.grid, Context(0, 0, {}, RecordDict(), config))
        accuracy[robust] = int(re.search(r"Test accuracy: (\d+)%", capsys.readouterr().out)[1])
    assert accuracy[False] < 20 < 30 < accuracy[True]
