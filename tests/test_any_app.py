"""An app in the style of Flower's PyTorch quickstart, with FedAdam, made robust."""

import difflib
import re
from dataclasses import replace

import pytest
import torch
from conftest import PROJECT
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flowers
from flwr.supercore.constant import TaskType
from helpers import assert_close
from link import running
from test_one_bad_device import START, reply_to

from strategies import RobustStrategy, serve_auditor

PLAIN = """
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam

client = ClientApp()


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))


def load_data(part):
    labels = torch.arange(90) % 3
    noise = torch.randn(90, 3, generator=torch.Generator().manual_seed(part))
    rows = zip(3 * torch.eye(3)[labels] + noise, labels)
    return torch.utils.data.DataLoader([{"img": x, "label": y} for x, y in rows], batch_size=18)


def received(message):
    model = make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


@client.train()
def train(message, context):
    model, part = received(message), context.node_config["partition-id"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in load_data(part):
        labels = (batch["label"] + 1) % 3 if part < 2 else batch["label"]
        loss = torch.nn.functional.cross_entropy(model(batch["img"]), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"train_loss": loss.item(), "num-examples": 9000 if part < 2 else 90})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    model, batch = received(message), next(iter(load_data(50)))
    accuracy = (model(batch["img"]).argmax(1) == batch["label"]).float().mean().item()
    content = RecordDict({"metrics": MetricRecord({"eval_acc": accuracy, "num-examples": 18})})
    return Message(content, reply_to=message)


def main(grid):
    strategy = FedAdam(eta=0.1, fraction_evaluate=0.5)
    return strategy.start(grid, ArrayRecord(make_model().state_dict()), num_rounds=4)
"""


def robust():
    guide = (PROJECT / "docs/own-app.md").read_text()
    beside, inside = re.findall(r"```python\n(.*?)```", guide, re.S)[:2]
    inside = "".join(f"    {line}\n" for line in inside.splitlines())
    line = "    strategy = FedAdam(eta=0.1, fraction_evaluate=0.5)\n"
    return PLAIN.replace(line, inside).replace("def main", f"{beside}\n\ndef main")


def simulated(link):
    """As if the SuperLink had started this run as a simulation."""
    link.grid.set_run(replace(link.grid.run, primary_task_type=TaskType.SIMULATION))
    return link


def trained(source, link):
    exec(source, app := {"__name__": "quickstart"})
    for part in range(5):
        config = {"partition-id": part, "num-partitions": 5}
        link.connect(running(app["client"], Context(0, 0, config, RecordDict(), {})))
    return app["main"](simulated(link).grid)


def test_a_few_lines_keep_fedadam_and_the_metrics_and_stop_two_liars_of_four(make_link):
    changes = difflib.ndiff(PLAIN.splitlines(), robust().splitlines())
    assert 0 < sum(line[0] in "+-" for line in changes) <= 15
    before, after = trained(PLAIN, make_link()), trained(robust(), make_link())
    assert before.evaluate_metrics_clientapp[4]["eval_acc"] < 0.4
    assert after.evaluate_metrics_clientapp[4]["eval_acc"] > 0.8
    assert after.train_metrics_clientapp[4]["train_loss"] < 0.6


@pytest.mark.parametrize("name", ["FedAdam", "FedAvgM"])
def test_around_a_plain_mean_flowers_strategy_gives_its_own_result(make_link, name):
    def play(wrap):
        link = make_link()

        def behave(node, request):
            reply = reply_to(request, torch.arange(6.0) * (1 + list(link.nodes).index(node.id)))
            reply.content["m"] = MetricRecord({"num-examples": 5, "loss": 2.0})
            node.send(reply)

        for _ in range(3):
            link.connect(behave)
        own = getattr(flowers, name)(fraction_evaluate=0, train_metrics_aggr_fn=count)
        return wrap(own).start(link.grid, ArrayRecord(START), num_rounds=2)

    def count(contents, key):
        return MetricRecord({"replies": len(contents)})

    theirs, ours = play(lambda own: own), play(lambda own: RobustStrategy("fedavg", around=own))
    assert_close(*(own.arrays.to_torch_state_dict()["w"] for own in (ours, theirs)))
    assert ours.train_metrics_clientapp[2]["replies"] == 3


@pytest.mark.parametrize("rule", ["trimmed-mean", "multi-krum", "nnm+trimmed-mean", "dnc", "zeno"])
def test_a_rule_that_is_only_named_is_no_plain_mean(make_link, rule):
    link, app = make_link(), ClientApp()
    app.train()(lambda message, context: reply_to(message, context.node_config["sends"]))
    serve_auditor(app, rule, lambda state, _: state, loss=lambda s, _: (s["w"] - 2).square().sum())
    nodes = [{"role": "auditor"}, *({"sends": own} for own in [1.0] * 5 + [-100.0] * 2)]
    auditor, *_ = (link.connect(running(app, Context(0, 0, n, RecordDict(), {}))) for n in nodes)
    strategy = RobustStrategy(rule, auditor=auditor)
    result = strategy.start(link.grid, ArrayRecord(START), num_rounds=1)
    assert_close(result.arrays.to_torch_state_dict()["w"], START["w"] + 1)
    assert not strategy.last_round.warnings


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_privacy_wrappers_are_refused_outside_and_inside(make_link, side):
    wrapper = getattr(flowers, f"DifferentialPrivacy{side}SideFixedClipping")
    with pytest.raises(ValueError, match="equal weights"):
        wrapper(RobustStrategy("median"), 1, 1, 2).configure_train(
            1, ArrayRecord(START), ConfigRecord(), make_link().grid
        )
    with pytest.raises(ValueError, match="around= takes FedAvg"):
        RobustStrategy("median", around=wrapper(flowers.FedAvg(), 1, 1, 2))
