"""The server's optimisers, against Flower's strategies of the same names on honest updates."""

from types import SimpleNamespace

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from helpers import assert_close, normal

from strategies.audit.judge import Judge
from strategies.protocol.encodings import encode_upload
from strategies.protocol.global_model import GlobalModel
from strategies.round import Server, play_round
from strategies.rules import build
from strategies.server_optimizers import OPTIMIZERS

UPDATES = 0.05 * normal(6, 3, 40) + 0.02  # rounds, devices, weights


def on_flower(strategy):
    arrays, grid = (
        ArrayRecord({"w": torch.ones(40)}),
        SimpleNamespace(get_node_ids=lambda: [2, 3, 4]),
    )
    for round_, updates in enumerate(UPDATES, 1):
        requests = strategy.configure_train(round_, arrays, ConfigRecord(), grid)
        replies = [
            Message(
                RecordDict(
                    {
                        "arrays": ArrayRecord({"w": arrays.to_torch_state_dict()["w"] + update}),
                        "metrics": MetricRecord({"num-examples": 1}),
                    }
                ),
                reply_to=request,
            )
            for request, update in zip(requests, updates, strict=True)
        ]
        arrays, _ = strategy.aggregate_train(round_, replies)
    return arrays.to_torch_state_dict()["w"]


def here(optimizer, rate):
    """With a new server in each round, which has only the saved state of the one before."""
    model, state = GlobalModel.of({"w": torch.ones(40)}), {}
    for round_, updates in enumerate(UPDATES, 1):
        replies = list(enumerate(encode_upload(update, {}, "float32") for update in updates))
        transport = SimpleNamespace(
            devices=lambda: [0, 1, 2], collect=lambda *_, r=replies: r, audit=None
        )
        server = Server(Judge(build("fedavg")), learning_rate=rate, steps=[optimizer])
        server.load_state_dict(state)
        model, state = play_round(server, transport, round_, model).model, server.state_dict()
    return model.weights


@pytest.mark.parametrize(
    ("name", "options", "rate", "peer"),
    [
        ("sgd", {}, 1, lambda: flower.FedAvg()),
        ("sgd", {}, 2, lambda: flower.FedAvgM(server_learning_rate=2)),
        (
            "momentum",
            {},
            0.5,
            lambda: flower.FedAvgM(server_learning_rate=0.5, server_momentum=0.9),
        ),
        ("adam", {}, 1, lambda: flower.FedAdam()),
        (
            "adam",
            {"beta1": 0.5, "tau": 0.1},
            3,
            lambda: flower.FedAdam(eta=0.3, beta_1=0.5, tau=0.1),
        ),
        ("yogi", {}, 1, lambda: flower.FedYogi()),
        ("yogi", {"eta": 0.1, "beta2": 0.5}, 1, lambda: flower.FedYogi(eta=0.1, beta_2=0.5)),
    ],
)
def test_it_moves_the_model_as_flowers_strategy_does(make_link, name, options, rate, peer):
    make_link()  # for the identity that Flower gives each message
    assert_close(here(OPTIMIZERS[name](**options), rate) - 1, on_flower(peer()) - 1, 1e-4)


def test_the_setting_reaches_the_server(floa):
    plain, same, moving = (
        floa("strategy=median", *settings.split()).weights
        for settings in (
            "",
            "server-optimizer=momentum server-optimizer-options=beta=0",
            "server-optimizer=Momentum",
        )
    )
    assert torch.equal(plain, same)
    assert not torch.equal(plain, moving)
