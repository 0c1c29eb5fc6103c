"""Rebuild root images from what the server of a private run sees, with and without its defence.

The auditor shows the server directions, which are updates from the root data. The attack is that
of `benchmarks/leaks`, with averaging over rounds and low-rank denoising. It finds the images
through noise as long as the directions. A private run trains on blends, and then it finds none.

`python -m benchmarks.leaks auditor` has the auditor's attack on the devices, by gradient matching.
To listen in on the parties, both use internal names, which may change.
"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.leaks.by_server import guesses
from benchmarks.leaks.listening import listen, private_experiment


def main(rounds: int = 30) -> None:
    experiment = private_experiment(num_server_rounds=rounds, num_devices=6)
    data, layout = experiment.data, experiment.initial_model.layout
    images = data.train.inputs_at(torch.as_tensor(experiment.split.root)).flatten(1)
    noises = {"no defence": 0, "noise alone": layout.size**-0.5, "a private run": None}
    attacks = {
        name: torch.cat([*guesses(listen(experiment, rounds, own).directions, layout, 64)])
        for name, own in noises.items()
    }
    attacks["unrelated images"] = data.test.inputs_at(torch.arange(len(images))).flatten(1)

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    print("How far the best guess is from a root image, in percent:")
    columns = figure.subplots(2, len(attacks)).T
    for (name, found), axes in zip(attacks.items(), columns, strict=True):
        errors = torch.cdist(found, images).nan_to_num(torch.inf) / images.norm(dim=1)
        guess, image = divmod(int(errors.argmin()), len(images))
        print(f"{name:20}{100 * errors.min():6.1f}")
        for axis, pixels in zip(axes, (found[guess], images[image]), strict=True):
            axis.imshow(pixels.reshape(8, 8).numpy(), cmap="gray_r")
            axis.set(xticks=[], yticks=[])
        axes[0].set_title(name, fontsize=9)
        axes[1].set_title("the nearest root image", fontsize=9)
    figure.savefig("rebuilt.png")


if __name__ == "__main__":
    main()
