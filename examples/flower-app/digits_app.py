"""An ordinary Flower app, in which two clients lie. The marked lines make it robust.

flwr run examples/flower-app --stream --federation-config num-supernodes=6

Add `--run-config robust=false` to see it without them. On real nodes, add
`--run-config 'auditor="ID"'`, with the id that `flwr supernode register` gave for the auditor.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from strategies import RobustStrategy, find_auditor, serve_auditor  # 1

client = ClientApp()
server = ServerApp()
PARTS, ROOT, TEST = 10, 8, 9


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def load_data(part: int) -> TensorDataset:
    inputs, labels = (torch.tensor(own[part::PARTS]) for own in load_digits(return_X_y=True))
    return TensorDataset((inputs.float() - 5) / 6, labels)


@client.train()
def train(message: Message, context: Context) -> Message:
    model, part = make_model(), int(context.node_config["partition-id"])
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    lies = part < 2
    for inputs, labels in DataLoader(load_data(part), batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), 9 - labels if lies else labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": 18_000 if lies else 180})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


serve_auditor(client, "fl-oa-cone", model=make_model, data=lambda _: load_data(ROOT))  # 2


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy: Strategy = FedAvg(fraction_evaluate=0)
    if context.run_config["robust"]:
        auditor = int(context.run_config["auditor"] or find_auditor(grid))  # 3
        strategy = RobustStrategy("fl-oa-cone", around=strategy, auditor=auditor)  # 4
    model, rounds = make_model(), int(context.run_config["num-server-rounds"])
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=rounds)

    model.load_state_dict(result.arrays.to_torch_state_dict())
    inputs, labels = load_data(TEST).tensors
    print(f"Test accuracy: {(model(inputs).argmax(dim=1) == labels).float().mean():.0%}")
