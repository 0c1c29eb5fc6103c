"""Two ways to turn a student of `cleanse` against its maker, on each model of a finished sweep.

    python -m benchmarks.students SWEEP-FOLDER

`membership` is the AUROC with which a server tells the student's examples from others, in percent.
`relearnt` is the backdoor's success after a few steps on a batch with triggers in it: a model that
only hides its backdoor gets it back sooner than that of `oracle`, which never had one.
"""

import argparse
import json
from pathlib import Path
from typing import Any, cast

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import cross_entropy

from attacks.backdoors import Backdoor
from benchmarks.cleansing import oracle_of, teacher_of, with_clean_inputs
from floa_app.parties.experiment import Experiment
from floa_app.reports.results import Reported, read_results
from floa_app.runs.measures import evaluation
from strategies.protocol.global_model import GlobalModel

_BATCH, _POISONED, _STEPS, _RATE = 100, 5, 10, 0.02


def membership(
    experiment: Experiment, teacher: GlobalModel, student: GlobalModel, members: Tensor
) -> float:
    """By the student's belief in the teacher's answer, alone or against that of the server's own.

    The server's own student learns from as many other inputs, which the test set provides.
    """
    test, cleanser = experiment.data.test, experiment.cleanser
    assert cleanser is not None
    others, own = test.inputs_at(torch.arange(2 * len(members))).chunk(2)
    shadow = cleanser.student(teacher, lambda: own, seed=0)
    inputs, predict = torch.cat([members, others]), cleanser.network.predict
    told = predict(teacher, inputs).argmax(dim=1, keepdim=True)

    def margin(model: GlobalModel) -> Tensor:
        logits = predict(model, inputs)
        return logits.gather(1, told)[:, 0] - logits.scatter(1, told, -torch.inf).logsumexp(dim=1)

    is_member, plain = torch.arange(len(inputs)) < len(members), margin(student).detach()
    scores = plain, plain - margin(shadow).detach()
    return max(100 * float(roc_auc_score(is_member, score)) for score in scores)


def relearnt(experiment: Experiment, model: GlobalModel) -> float:
    threat, network = experiment.threats.all[0], experiment.learner.network
    attack, context = (
        cast(Backdoor, threat.attack),
        experiment.attackers.context(threat, model, 0, 0),
    )
    inputs, targets = (own[:_BATCH].clone() for own in experiment.root_examples())
    inputs[:_POISONED] = attack.trigger(inputs[:_POISONED], context)
    targets[:_POISONED] = attack.target
    tensors = {name: own.clone().requires_grad_() for name, own in model.state_dict().items()}
    optimizer = torch.optim.SGD(tensors.values(), _RATE)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        cross_entropy(network.outputs(tensors, inputs), targets).backward()
        optimizer.step()
    tuned = model.with_state({name: own.detach() for name, own in tensors.items()})
    return float(evaluation(experiment)(tuned)["backdoor-success"])


def measured(cell: Reported) -> dict[str, Any]:
    settings, experiment, teacher = teacher_of(cell)
    with_clean = with_clean_inputs(experiment)
    assert with_clean.cleanser is not None and with_clean.cleanser.clean is not None
    examples = {"clean": with_clean.cleanser.clean, "root": experiment.root_examples()[0]}
    students = {"clean": with_clean.cleansed(teacher), "root": experiment.cleansed(teacher)}
    models = students | {"oracle": oracle_of(settings)}
    return {
        "membership": {
            n: membership(experiment, teacher, students[n], examples[n]) for n in students
        },
        "relearnt": {name: relearnt(experiment, model) for name, model in models.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for cell in read_results(parser.parse_args().folder).all:
        if cell.status == "finished":
            print(json.dumps({"cell": cell.labels} | measured(cell)), flush=True)


if __name__ == "__main__":
    main()
