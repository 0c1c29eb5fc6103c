"""Check a deployment's audit log against the auditors' signatures in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from statistics import median_low

import torch

from floa_app.runs.folder import Line
from floa_app.runs.panels import Panels
from floa_app.support.errors import RunError
from strategies.audit.messages import read_sizes, read_verdict
from strategies.audit.panel import merge
from strategies.audit.signing import check_signature


@dataclass
class Signatures:
    """What the signatures in a log show. Whoever rewrites the chain still cannot make them."""

    panels: Panels
    signers: dict[int, set[str]] = field(default_factory=dict)
    """Which keys signed, for each round that has scores."""
    fixed_lines: dict[str, int] = field(default_factory=dict)
    """For each key, how many of the log's first lines its last signature covers."""
    panel_sizes: dict[str, int] = field(default_factory=dict)
    """How many auditors each says there are. A log of format version 1 may not say."""
    count: int = 0

    def check(self, lines: Sequence[Line]) -> None:
        previous = ""
        for _, group in groupby(lines if self.panels.names else [], key=lambda line: line["round"]):
            own = list(group)
            try:
                self._check_round(own, previous)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise RunError(f"line {own[0]['line']} was changed: {error}") from error
            previous = own[-1]["hash"]

    def _check_round(self, lines: Sequence[Line], previous: str) -> None:
        first, signed = lines[0], lines[0].get("verdicts", {})
        keys = self.panels.at(first["round"])
        for name, verdict in signed.items():
            check_signature(verdict, keys[name])
            if verdict["log-hash"] != previous or verdict["round"] != first["round"]:
                raise RunError(
                    f"the log was rewritten before line {first['line']}, "
                    f"where {name!r} signed another"
                )
            self.count += 1
            self.fixed_lines[keys[name]] = first["line"] - 1
            if "panel-size" in verdict:
                self.panel_sizes[keys[name]] = verdict["panel-size"]
        if any("finding" in line and line["score"] is None for line in lines):
            raise ValueError("it has a finding on an update that no auditor saw")
        if judged := [line for line in lines if line["score"] is not None]:
            if 2 * len(signed) <= len(keys):
                raise ValueError("its scores lack the auditors' signatures")
            _check_weights(judged, list(signed.values()))
            if first.get("cleansed", {}) != _changes_of_version_1(list(signed.values())):
                raise ValueError("the auditors signed other changes to the step")
            self.signers[first["round"]] = {keys[name] for name in signed}
        elif any(line["weight"] and not line.get("observed") for line in lines):
            raise ValueError("its round has weights, but no scores")


def _changes_of_version_1(verdicts: Sequence[Line]) -> Line:
    """In a log of that format, `cleanse` changed each step, and the auditors signed by how much."""
    stated = [own["cleansed"] for own in verdicts if "cleansed" in own]
    return {name: median_low(own[name] for own in stated) for name in chain(*stated)}


def _check_weights(judged: Sequence[Line], verdicts: Sequence[Line]) -> None:
    devices = [line["device"] for line in judged]
    if any(verdict["devices"] != devices for verdict in verdicts):
        raise ValueError("the auditors judged other devices")
    if any(verdict.get("rows") != verdicts[0].get("rows") for verdict in verdicts):
        raise ValueError("the auditors were told different numbers of rows")
    sizes = read_sizes(verdicts[0].get("rows"), devices)
    answers = [read_verdict(verdict, len(devices)) for verdict in verdicts]
    merged = merge(answers, by_size=sizes is not None).verdict
    dues = sizes.dues(devices) if sizes else torch.full((len(devices),), 1 / len(devices))
    findings: Sequence[object] = [*merged.findings] or [None] * len(judged)
    for line, score, scale, weight, due, finding in zip(
        judged, merged.scores, merged.scales, merged.weights, dues, findings, strict=True
    ):
        weight = due if line.get("observed") else weight
        found = torch.tensor([line["score"], line["scale"], line["weight"]], dtype=torch.float64)
        same = torch.allclose(found, torch.stack([score, scale, weight]), rtol=1e-6, atol=0)
        # A log of format version 1 may lack the findings that its auditors signed.
        if not same or ("finding" in line and (line["finding"], line["why"]) != finding):
            raise RunError(f"line {line['line']} was changed: the auditors signed another verdict")


def unproved(signatures: Signatures, given: set[str], complete: bool, expected: int) -> list[str]:
    """What the `given` keys leave open, in sentences. Raises `RunError` where they disagree.

    `complete` says that they are all the auditors' keys. `expected` is the run's `num-auditors`.
    """
    panels = signatures.panels
    panels.check()
    known = panels.vouched_for(given)
    others = sorted({name for key, name in panels.names.items() if key not in known})
    stated = [size for key, size in signatures.panel_sizes.items() if key in known]
    if not others:
        if len(panels.at(1)) < max(stated, default=0):
            raise RunError(f"the auditors signed that they are {max(stated)}; run.json has fewer")
        return []
    if given and (complete or len(given) >= max(stated, default=expected)):
        hint = "; if it did take another's place, give its key too" if len(panels.all) > 1 else ""
        raise RunError(f"run.json names {others[0]!r}, whose key is not one of the auditors'{hint}")
    if not given:
        return ["Not proved: that the keys in run.json are the auditors'. Give each with --key."]
    if signatures.signers and not known & signatures.fixed_lines.keys():
        raise RunError("none of the given keys has signed anything in this log")
    fixed = max((signatures.fixed_lines.get(key, 0) for key in known), default=0)
    outvoted = [
        r for r, signed in signatures.signers.items() if len(signed & known) <= len(signed) / 2
    ]
    return [
        f"Not proved: that the keys of {', '.join(map(repr, others))} are auditors', since only "
        f"run.json says so. They could have decided {len(outvoted)} of {len(signatures.signers)} "
        f"rounds, and the given keys show only that the first {fixed} lines were not rewritten.",
        "Give every key; or, if there is no other, add --all-keys.",
    ]
