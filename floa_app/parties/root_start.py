"""A first model from the root data, which no device's budget of privacy has to pay for."""

from dataclasses import replace

from strategies.audit.backend import Backend
from strategies.audit.protocol import RoundProtocol
from strategies.audit.root import Root
from strategies.protocol.global_model import GlobalModel


def trained_on_root(
    backend: Backend, protocol: RoundProtocol, model: GlobalModel, rounds: int, seed: int
) -> GlobalModel:
    """The model after so many rounds of `root-only`.

    A private auditor trains on blends. If it can make none, the model stays as it is.
    """
    root = Root(model, 0, {}, seed, "start", backend)
    if not protocol.may_show_training(root):
        return model
    for round_ in range(1, rounds + 1):
        own = Root(model, round_, {}, seed, root.name, backend, root.disguise)
        model = replace(model, weights=model.weights + own.update())
    return model
