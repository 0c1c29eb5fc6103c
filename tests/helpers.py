import torch
from typer.testing import CliRunner

from floa_app.cli.main import app
from strategies.rules import Context, References
from strategies.rules.detector import Detector


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def rows(*values):
    return torch.tensor(values, dtype=torch.float32).reshape(len(values), -1)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_close(found, expected, tolerance=1e-5):
    found, expected = (torch.as_tensor(x).double() for x in (found, expected))
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance * float(expected.abs().max())
    )


class QuadraticRoot:
    """Root data whose loss is the squared distance from `goal`."""

    def __init__(self, goal, classes=None, examples=None):
        self.goal = goal
        self.classes = goal[None] if classes is None else classes
        self.examples = torch.tensor(examples or [30] * len(self.classes))

    def update(self):
        return self.goal

    def loss(self, weights, balanced=False):
        return (weights.double() - self.goal).square().sum()

    def references(self, most):
        return References(self.classes, self.examples)

    def buffers(self):
        return {}


def at_auditor(goal, classes=None, examples=None, **context):
    return Context(
        weights=torch.zeros_like(goal), root=QuadraticRoot(goal, classes, examples), **context
    )


def distance_detector(layout, limit, second=-1.0):
    """One pipeline flags a mean asinh|upload − global model| above `limit`; one is fixed."""
    detector = Detector(layout).requires_grad_(False)
    for parameter in detector.parameters():
        parameter.zero_()
    first, middle, *_, last = (
        layer for layer in detector.convolutional if hasattr(layer, "weight")
    )
    first.weight[0, 0], middle.weight[0, 0], last.weight[0, 0] = 0.25, 0.25, 1
    last.bias -= limit
    detector.fully_connected[-1].bias += second
    return detector
