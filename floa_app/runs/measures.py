"""What is recorded about a round."""

from collections.abc import Callable, Sequence
from statistics import median_low
from typing import Any, cast

import torch

from attacks import Context
from attacks.backdoors import Backdoor
from attacks.flips import Relabel
from floa_app.finishing.validation import Validation
from floa_app.parties.experiment import Experiment
from floa_app.training.evaluation import ROWS_AT_ONCE, Evaluator
from floa_app.training.network import seeded
from floa_app.training.scores import predicted_classes
from strategies.protocol.global_model import GlobalModel
from strategies.results import RoundResult

Line = dict[str, Any]

_SLIGHT = 0.1  # of a device's due


def audit_lines(
    round_: int, result: RoundResult, misbehaves: Callable[[int, int], bool] | None
) -> list[Line]:
    """`misbehaves` is known only in a simulation."""
    signed = {name: header for name, header in result.verdicts.items() if "signature" in header}
    lines: list[Line] = []
    for record in result.records:
        line = {"round": round_, **vars(record)}
        if finding := result.findings.get(record.device):
            line |= {"finding": finding.kind, "why": finding.why}
        if misbehaves is not None:
            line["attacker"] = misbehaves(round_, record.device)
        if result.observed:
            line["observed"] = True
        if record.device in result.pulls:
            line["auditors"] = list(result.pulls[record.device])
        if signed and not lines:
            line["verdicts"] = signed
        lines.append(line)
    return lines


def round_line(round_: int, result: RoundResult, audit: Sequence[Line], seconds: float) -> Line:
    line = {
        "round": round_,
        "seconds": round(seconds, 4),
        "selected": len(audit),
        "admitted": result.admitted,
        "trusted": sum(own["weight"] > 0 for own in audit),
        "divergence": result.divergence,
        "device-bytes": result.device_bytes,
        "bytes-to-auditor": result.bytes_to_auditor,
        "bytes-from-auditor": result.bytes_from_auditor,
        "skipped": result.skipped,
    }
    if result.epsilon is not None:
        line["epsilon"] = result.epsilon
    if result.pulls:
        line |= {
            "auditor-disagreement": _disagreement(result),
            "auditor-failures": list(result.auditor_failures),
        }
    if audit and "attacker" in audit[0]:
        line["attacker-weight"] = sum((own["weight"] for own in audit if own["attacker"]), 0.0)
        for name, attacks in (("attackers", True), ("honest", False)):
            scores = [own["score"] for own in audit if own["attacker"] == attacks]
            line |= {name: len(scores), f"{name}-refused": sum(not score for score in scores)}
        dues, honest = result.dues(), [own for own in audit if not own["attacker"]]
        line["honest-sidelined"] = sum(o["weight"] < _SLIGHT * dues[o["device"]] for o in honest)
    return line


def _disagreement(result: RoundResult) -> list[float | None]:
    """For each auditor, how far its pulls lie from the auditors' median, summed over devices."""
    medians = [median_low(p for p in pulls if p is not None) for pulls in result.pulls.values()]
    return [
        None
        if own[0] is None
        else sum(abs(pull - middle) for pull, middle in zip(own, medians, strict=True))
        for own in zip(*result.pulls.values(), strict=True)
    ]


def evaluator_of(experiment: Experiment) -> Evaluator:
    data, learner = experiment.data, experiment.learner
    rows = torch.arange(len(data.test.targets)).to(experiment.device)
    return Evaluator(
        learner.network,
        learner.recipe,
        data.test,
        rows,
        len(data.classes),
        experiment.metrics,
        data.objective,
        experiment.positive,
    )


def evaluation(
    experiment: Experiment, test: Evaluator | None = None, validation: Validation | None = None
) -> Callable[[GlobalModel], Line]:
    """Measures a model on the test set, and on the validation set if there is one."""
    evaluators = {"": test or evaluator_of(experiment)}
    if validation := validation or Validation.of(experiment, evaluators[""]):
        evaluators["validation-"] = validation.evaluator
    backdoors = [threat for threat in experiment.threats.all if isinstance(threat.attack, Backdoor)]

    def evaluate(model: GlobalModel) -> Line:
        line = {
            p + name: v for p, measure in evaluators.items() for name, v in measure(model).items()
        }
        for threat in backdoors:
            context = experiment.attackers.context(threat, model, 0, 0)
            line["backdoor-success"] = _success(
                cast(Backdoor, threat.attack), context, evaluators[""], model
            )
        for attack in (threat.attack for threat in experiment.threats.all):
            if isinstance(attack, Relabel):
                line["source-accuracy"] = line["class-accuracy"][attack.source]
        return line

    return evaluate


def _success(attack: Backdoor, context: Context, test: Evaluator, model: GlobalModel) -> float:
    """The percentage of triggered test examples that get the target class and are not of it."""
    with seeded(0, test.rows.device):
        pieces = map(test.examples.inputs_at, test.rows.split(ROWS_AT_ONCE))
        is_meant = attack.is_meant(pieces, context)
    predicted = predicted_classes(
        test.outputs(model, lambda inputs: attack.trigger(inputs, context))
    )
    counted = predicted[is_meant & (test.examples.targets != attack.target)]
    return 100 * float((counted == attack.target).double().mean())
