"""Gradients through a recurrent model, under cuDNN's rule and with no GPU.

cuDNN refuses the backward pass of a recurrent layer whose forward pass it ran in evaluation mode.
"""

from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from helpers import assert_close, normal
from link import running
from torch import nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from floa_app.training.network import Network
from strategies import RobustStrategy, serve_auditor
from strategies.protocol.global_model import GlobalModel

TASK = """
import torch
from test_recurrent import Reader, examples
from floa_app import Task

def task(frozen=False):
    return Task(Reader(frozen=frozen), examples(300), examples(50))
"""


class Reader(nn.Module):
    """Reads an image row by row. If `frozen`, its recurrent layer is always in evaluation mode."""

    def __init__(self, kind=nn.LSTM, frozen=False):
        super().__init__()
        self.rows, self.frozen = kind(4, 6, 2, batch_first=True, dropout=0.5), frozen
        self.head = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 2))

    def forward(self, images):
        return self.head(self.rows(images[:, 0])[0][:, -1])

    def train(self, mode=True):
        super().train(mode)
        self.rows.train(mode and not self.frozen)
        return self


def examples(count):
    labels = torch.arange(count) % 2
    return torch.utils.data.TensorDataset(normal(count, 1, 4, 4) + labels.view(-1, 1, 1, 1), labels)


class CudnnsRule(TorchFunctionMode):
    """Counts the backward passes through a layer in evaluation mode, and those cuDNN would run."""

    in_evaluation = refused = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_recurrent = function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
        if is_recurrent and not args[6] and result[0].requires_grad:  # the seventh is `train`
            by_cudnn = torch.backends.cudnn.enabled
            result[0].register_hook(lambda _: self._count(by_cudnn))
        return result

    def _count(self, by_cudnn):
        self.in_evaluation += 1
        self.refused += by_cudnn


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_the_gradient_is_that_of_evaluation_mode_with_no_dropout_and_no_batch_statistics(kind):
    module, inputs = Reader(kind).eval(), examples(8).tensors[0]
    with CudnnsRule() as plain:
        expected = torch.autograd.grad(module(inputs).square().sum(), list(module.parameters()))
    network = Network(module.train())
    weights = network.initial.weights.clone().requires_grad_()
    with CudnnsRule() as ours:
        model = GlobalModel(network.layout, weights, network.initial.buffers)
        network.predict(model, inputs).square().sum().backward()
    assert (plain.refused, ours.refused, ours.in_evaluation) == (1, 0, 1)
    assert_close(weights.grad, torch.cat([own.flatten() for own in expected]))
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    "settings",
    [
        "strategy=fl-oa-cone",
        "strategy=smartfl strategy-options=steps=1",
        "strategy=clipped-fine-tuning strategy-options=every=1",
        "strategy=fedavg attack=a3fl attack-fraction=0.4",
        "strategy=fedavg task-options=frozen=true",
    ],
)
def test_no_run_asks_cudnn_for_what_it_refuses(floa, settings):
    Path("reading.py").write_text(TASK)
    usual = "task=reading:task attack=none num-devices=3 fraction-train=1 num-server-rounds=1"
    with CudnnsRule() as rule:
        run = floa(*usual.split(), "local-steps=1", *settings.split())
    assert run.summary["skipped-rounds"] == 0, run.output
    assert rule.in_evaluation > rule.refused == 0


@pytest.mark.parametrize("with_callbacks", [False, True])
def test_nor_does_an_own_apps_auditor(make_link, with_callbacks):
    link, app, module = make_link(), ClientApp(), Reader().eval()
    inputs, labels = examples(20).tensors

    def train(state, context=None):
        return state | {name: state[name] + 0.01 for name, _ in module.named_parameters()}

    def loss(state, context):
        return nn.functional.cross_entropy(functional_call(module, state, inputs), labels)

    @app.train()
    def device(message, context):
        arrays = ArrayRecord(train(message.content["arrays"].to_torch_state_dict()))
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    own = (
        {"train": train, "loss": loss}
        if with_callbacks
        else {"model": module, "data": examples(20)}
    )
    serve_auditor(app, "smartfl", **own)
    auditor, *_ = (
        link.connect(running(app, Context(0, 0, {"role": role}, RecordDict(), {})))
        for role in ("auditor", "device", "device")
    )
    strategy = RobustStrategy("smartfl", auditor=auditor)
    with CudnnsRule() as rule:
        strategy.start(link.grid, ArrayRecord(module.state_dict()), num_rounds=1)
    assert not strategy.last_round.skipped
    assert rule.in_evaluation > 0
    assert rule.refused == 0 or not with_callbacks  # a given model runs on the CPU
