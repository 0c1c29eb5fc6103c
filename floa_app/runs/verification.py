"""`floa verify`: find the first line of an audit log that is not as the run wrote it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch

from floa_app.errors import InputError, RunError
from floa_app.runs.checkpoints import Checkpoints
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.trail import Head, line_hash
from strategies.audit.messages import read_verdict
from strategies.audit.panel import merge
from strategies.audit.signing import check_signature


def verify(folder: RunFolder, pinned: Sequence[str] = ()) -> str:
    """Say what was checked, or raise `RunError`. `pinned` are auditors' public keys known apart."""
    keys: Mapping[str, str] = folder.read_json("run.json").get("auditor-keys", {})
    if strangers := set(pinned) - set(keys.values()):
        raise RunError(f"the run does not name the key {min(strangers)} among its auditors'")
    end = _recorded_end(folder)
    path = folder.path / "audit.jsonl"
    lines = list(_chained_lines(path.read_bytes().splitlines() if path.exists() else []))
    if len(lines) < end.lines:
        raise RunError(f"the log is cut short: line {len(lines) + 1} of {end.lines} is missing")
    if end.lines and lines[end.lines - 1]["hash"] != end.hash:
        _check_verdicts(lines, keys)
        raise RunError(
            f"the log was rewritten: line {end.lines} has another hash than the run recorded"
        )
    if len(lines) > end.lines and (folder.path / "summary.json").exists():
        raise RunError(f"line {end.lines + 1} was added after the run ended")
    return f"{len(lines)} lines and {_check_verdicts(lines, keys)} signatures are intact."


def _recorded_end(folder: RunFolder) -> Head:
    """From the summary; for a run that was killed or still goes on, from its last checkpoint."""
    if (folder.path / "summary.json").exists():
        summary = folder.read_json("summary.json")
        if "audit-hash" not in summary:
            raise InputError(f"{folder.path} has no hash chain to verify")
        return Head(summary["audit-lines"], summary["audit-hash"])
    checkpoints = Checkpoints(folder)
    return checkpoints.read(checkpoints.rounds()[-1]).head if checkpoints.rounds() else Head()


def _chained_lines(texts: Sequence[bytes]) -> Iterator[Line]:
    previous = ""

    def fits(text: bytes) -> bool:
        return (line := _parse(text)).get("hash") == line_hash(previous, line)

    for number, text in enumerate(texts, 1):
        line = _parse(text)
        if not fits(text) or line.get("line") != number:
            claimed = line.get("line")
            if any(map(fits, texts[number:])) or (isinstance(claimed, int) and claimed < number):
                raise RunError(f"line {number} was added")
            if (
                isinstance(claimed, int)
                and claimed > number
                and _parse(b"".join(texts[number : number + 1])).get("line") != number + 1
            ):
                raise RunError(f"line {number} was removed")
            raise RunError(f"line {number} was changed")
        previous = line["hash"]
        yield line


def _parse(text: bytes) -> Line:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return line if isinstance(line, dict) else {}


def _check_verdicts(lines: Sequence[Line], keys: Mapping[str, str]) -> int:
    """Someone who rewrites the whole chain still cannot sign for the auditors."""
    count, previous = 0, ""
    for _, group in groupby(lines if keys else [], key=lambda line: line["round"]):
        own = list(group)
        try:
            count += _check_round(own, keys, previous)
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"line {own[0]['line']} was changed: {error}") from error
        previous = own[-1]["hash"]
    return count


def _check_round(lines: Sequence[Line], keys: Mapping[str, str], previous: str) -> int:
    signed, judged = (
        lines[0].get("verdicts", {}),
        [line for line in lines if line["score"] is not None],
    )
    for name, verdict in signed.items():
        check_signature(verdict, keys[name])
        if verdict["log-hash"] != previous or verdict["round"] != lines[0]["round"]:
            raise RunError(
                f"the log was rewritten before line {lines[0]['line']}, where {name} signed another"
            )
    if not judged:
        return len(signed)
    if 2 * len(signed) <= len(keys):
        raise ValueError("its scores lack the auditors' signatures")
    devices = next(iter(signed.values()))["devices"]
    if devices != [line["device"] for line in judged]:
        raise ValueError("the auditors judged other devices")
    merged = merge([read_verdict(verdict, len(devices)) for verdict in signed.values()]).verdict
    for line, score, scale, weight in zip(
        judged, merged.scores, merged.scales, merged.weights, strict=True
    ):
        weight = torch.tensor(1 / len(judged)) if line.get("observed") else weight
        found = torch.tensor([line["score"], line["scale"], line["weight"]], dtype=torch.float64)
        if not torch.allclose(found, torch.stack([score, scale, weight]), rtol=1e-6, atol=0):
            raise RunError(f"line {line['line']} was changed: the auditors signed another verdict")
    return len(signed)
