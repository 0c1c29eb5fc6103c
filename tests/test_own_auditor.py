"""An own Flower app's auditor: the same audit as that of `floa run`, with evidence that lasts."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from helpers import assert_close
from link import running
from test_any_app import simulated
from test_own_app_leaks import node

from benchmarks.handmade import play
from benchmarks.own_app import experiment_with, outcome, root_data
from strategies import RobustStrategy, serve_auditor
from strategies.flower.memory import InFolder
from strategies.seeding import derive_seed

ROUNDS = 5
SMALL = {"num-devices": 4, "fraction-train": 1, "hidden-size": 16, "attack": "sign-flip"}


def own_app(experiment, link, restarts=False, **options):
    """Plain PyTorch clients with the experiment's examples and draws. Returns the strategy."""
    module, examples = experiment.learner.network.module, experiment.data.train
    clients = ClientApp()

    @clients.train()
    def train(message, context):
        device, round_ = context.node_config["device"], message.content["config"]["server-round"]
        start, rows = message.content["arrays"].to_torch_state_dict(), experiment.split.devices
        (model := copy.deepcopy(module).train()).load_state_dict(start)
        rng = np.random.default_rng(derive_seed(0, "batches", round_, device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            batch = torch.from_numpy(rng.choice(rows[device], 50, replace=False))
            optimizer.zero_grad()
            outputs = model(examples.inputs_at(batch))
            torch.nn.functional.cross_entropy(outputs, examples.targets[batch]).backward()
            optimizer.step()
        state = model.state_dict()
        if experiment.threats.misbehaves(round_, device):
            state |= {name: 2 * start[name] - state[name] for name, _ in model.named_parameters()}
        return Message(RecordDict({"arrays": ArrayRecord(state)}), reply_to=message)

    def started():
        app, own = ClientApp(), {"model": module, "data": root_data(experiment), "batch_size": 50}
        serve_auditor(app, "fl-oa-cone", **own, **options)
        return running(app, node(**{"partition-id": 4, "num-partitions": 5}))

    nodes = [link.connect(running(clients, node(device=k))) for k in range(4)]
    auditor = link.connect((lambda *own: started()(*own)) if restarts else started())
    strategy = RobustStrategy("fl-oa-cone", auditor=auditor)
    result = strategy.start(
        simulated(link).grid, ArrayRecord(module.state_dict()), num_rounds=ROUNDS
    )
    return strategy, nodes, result.arrays.to_torch_state_dict()


@pytest.mark.parametrize(
    ("classes", "settings", "restarts"),
    [(10, {}, False), (5, {}, True), (10, {"model": "mine:with_batchnorm"}, False)],
)
def test_it_gives_the_weights_and_findings_of_floa_run(
    floa, make_link, tmp_path, caplog, classes, settings, restarts
):
    experiment = experiment_with(classes, **SMALL | settings)
    *_, (_, expected) = play(experiment, ROUNDS)
    folder = {"folder": tmp_path / "evidence"} if restarts else {}
    strategy, nodes, state = own_app(experiment, make_link(), restarts, **folder)
    for name, tensor in expected.model.state_dict().items():
        assert_close(state[name], tensor, 1e-3)
    found = [strategy.last_round.by_device[own] for own in nodes]
    assert_close(*([own.weight for own in side] for side in (found, expected.records)), 1e-3)
    assert [own.reason for own in found] == [own.reason for own in expected.records]
    assert strategy.findings == {nodes[k]: own for k, own in expected.findings.items()}
    assert strategy.findings == strategy.last_round.findings
    suspects = {nodes[k] for k in experiment.threats.all[0].members}
    if classes == 10:
        assert {k for k, own in strategy.findings.items() if own.kind == "suspect"} == suspects
        assert all(caplog.text.count(f"Node {own}: suspect; ") == 1 for own in suspects)
    else:
        assert all(f"of its {ROUNDS} updates" in own.why for own in strategy.findings.values())


@pytest.mark.parametrize(("form", "most"), [("model and data", 5), ("callbacks", 25)])
def test_a_root_with_half_the_classes_refuses_few_honest_updates(form, most):
    refused, _, accuracy = outcome(experiment_with(5), form, 20)
    assert refused < most
    assert accuracy > 75


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (safetensors.torch.save({}, {"format-version": "2"}), "has format version 2"),
        (b"cut sho", "is damaged"),
    ],
)
def test_evidence_that_cannot_be_read_is_named_and_kept(tmp_path, content, cause):
    (file := tmp_path / "auditor-rule.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"auditor-rule.safetensors {cause}"):
        InFolder(tmp_path).load("auditor-rule", 1)
    assert file.read_bytes() == content
