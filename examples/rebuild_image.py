"""Rebuild a device's image from its clear update, and a root image in a private round.

A dense layer's row changes by its inputs, each times a number, and its bias by those numbers. So
where only one image woke a unit, the row's change over the bias's change is that image.

A private round masks the devices' updates, but shows the server the auditor's directions, which
are updates from the root data. This is only the simplest attack: docs/threat-model.md has others.

To listen in on the parties this uses internal names, which may change.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from matplotlib.figure import Figure
from torch import Tensor

from floa_app.assembly.experiment import assemble
from floa_app.settings.model import validate
from floa_app.simulation.local_engine import InProcess
from floa_app.training.state import MemoryStore
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet, Reply
from strategies.round import play_round

VICTIM = 0
SETTINGS = {
    "strategy": "fl-oa-cone",
    "attack": "none",
    "fraction-train": 1,
    "local-steps": 1,
    "batch-size": 16,
}
UNTRIED = (
    "Not tried here: by gradient matching, the auditor of a private round can rebuild a small "
    "device's examples too."
)


@dataclass(frozen=True)
class Tapped(InProcess):
    heard: list[Packet] = field(default_factory=list)
    """What the server receives: the victim's upload, and then the auditor's replies."""

    def collect(
        self, round_: int, model: GlobalModel, selected: Sequence[int]
    ) -> Iterable[tuple[int, Reply]]:
        replies = dict(super().collect(round_, model, selected))
        self.heard.append(cast(Packet, replies[VICTIM]))
        return replies.items()

    def audit(self, request: Packet) -> Mapping[str, Reply]:
        replies = super().audit(request)
        self.heard.extend(cast(Packet, own) for own in replies.values())
        return replies


def first_round(private: bool) -> Tapped:
    experiment = assemble(validate(SETTINGS | {"private": private}))
    wire = Tapped(experiment, MemoryStore())
    play_round(experiment.make_server(), wire, 1, experiment.initial_model)
    return wire


def rebuilt(updates: Tensor, model: GlobalModel) -> Tensor:
    """A guess at an image from each first-layer unit of each update."""
    rows, biases, *_ = model.layout.views(updates.float()).values()
    return (rows / biases[..., None])[biases != 0]


def main() -> None:
    clear, private = first_round(private=False), first_round(private=True)
    experiment = clear.experiment
    model, data, split = experiment.initial_model, experiment.data, experiment.split
    victims, roots = (
        data.train.inputs_at(torch.as_tensor(rows)).flatten(1)
        for rows in (split.devices[VICTIM], split.root)
    )
    update, directions = clear.heard[0].tensors["update"], private.heard[1].tensors["directions"]
    attacks = {
        "a clear update": (rebuilt(update, model), victims),
        "a private round's directions": (rebuilt(directions, model), roots),
        "unrelated images": (data.test.inputs_at(torch.arange(64)).flatten(1), roots),
    }
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    print("How far the best guess is from a real image, in percent:")
    columns = figure.subplots(2, len(attacks)).T
    for (name, (guesses, images)), axes in zip(attacks.items(), columns, strict=True):
        errors = (guesses[:, None] - images).norm(dim=2) / images.norm(dim=1)
        guess, image = divmod(int(errors.argmin()), len(images))
        print(f"{name:30}{100 * errors.min():6.1f}")
        for axis, pixels in zip(axes, (guesses[guess], images[image]), strict=True):
            axis.imshow(pixels.reshape(8, 8).numpy(), cmap="gray_r")
            axis.set(xticks=[], yticks=[])
        axes[0].set_title(f"from {name}", fontsize=9)
        axes[1].set_title("a device's" if images is victims else "the auditor's", fontsize=9)
    figure.savefig("rebuilt.png")
    print(UNTRIED)


if __name__ == "__main__":
    main()
