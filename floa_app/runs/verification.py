"""`floa verify`: find the first line of an audit log that is not as the run wrote it."""

import json
from collections.abc import Iterator, Sequence

from floa_app.runs.checkpoints import Checkpoints
from floa_app.runs.finish_file import FINISH, file_hash
from floa_app.runs.folder import Line, RunFolder
from floa_app.runs.panels import Panels, plain_key
from floa_app.runs.signed_rounds import Signatures, unproved
from floa_app.runs.summary import RESUMED
from floa_app.runs.trail import LogEnd, line_hash
from floa_app.support.errors import InputError, RunError

_UNSIGNED = (
    "Nothing is signed, so whoever can write to this folder could have replaced "
    "the log and the model together."
)


def verify(folder: RunFolder, pinned: Sequence[str] = (), complete: bool = False) -> str:
    """Say what was checked and what was not, or raise `RunError`.

    `pinned` are auditors' public keys that are known from elsewhere; all of them if `complete`.
    """
    given = set(map(plain_key, pinned))
    if complete and not given:
        raise InputError("--all-keys needs each auditor's key, with --key")
    signatures = Signatures(panels := Panels.of(folder.read_json("run.json")))
    if strangers := given - panels.names.keys():
        raise RunError(f"the run does not name the key {min(strangers)} among its auditors'")
    end = _recorded_end(folder)
    path = folder.path / "audit.jsonl"
    lines = list(_chained_lines(path.read_bytes().splitlines() if path.exists() else []))
    if len(lines) < end.lines:
        raise RunError(f"the log is cut short: line {len(lines) + 1} of {end.lines} is missing")
    if end.lines and lines[end.lines - 1]["hash"] != end.hash:
        signatures.check(lines)
        raise RunError(
            f"the log was rewritten: line {end.lines} has another hash than the run recorded"
        )
    if len(lines) > end.lines and _has_ended(folder):
        raise RunError(f"line {end.lines + 1} was added after the run ended")
    signatures.check(lines)
    expected = folder.settings().defence.num_auditors if given else 0
    model = _check_model(folder, lines)
    doubts = unproved(signatures, given, complete, expected)
    if not signatures.count:
        return "\n".join([_UNSIGNED, f"The {len(lines)} lines agree with their hashes.", *model])
    found = f"{len(lines)} lines and {signatures.count} signatures are intact."
    return "\n".join([found, *panels.changes(), *model, *doubts])


def _check_model(folder: RunFolder, lines: Sequence[Line]) -> list[str]:
    """What the log shows of the saved model, in sentences. Raises `RunError` if it is another."""
    if not (path := folder.path / "model.safetensors").exists():
        return []
    rounds = {line["model"]: line["round"] for line in lines if isinstance(line.get("model"), str)}
    found, summary = file_hash(path), folder.summary()
    if cleansed := summary.get("cleansed"):
        if cleansed["from"] not in rounds or cleansed["to"] != found:
            raise RunError(f"{path.name} is not cleansed from a model that the log names")
        return [f"{path.name} is cleansed from the model of round {rounds[cleansed['from']]}."]
    is_the_last = _has_ended(folder) and summary.get("final") and "model-round" not in summary
    if rounds and (is_the_last or summary.get("status") == "finished"):
        round_ = summary.get("best-round", lines[-1]["round"])
        if not any(line["round"] == round_ and line.get("model") == found for line in lines):
            where = f"round {round_}" if round_ != lines[-1]["round"] else "last line"
            raise RunError(f"{path.name} is not the model that the log's {where} names")
    elif found not in rounds:
        return [f"Not proved: that {path.name} is this run's, since the log does not name it."]
    doubts = [f"Not proved: {FINISH}, which was made after the log ended."]
    proved = f"{path.name} is the model of round {rounds[found]}, by the hash in the log."
    return [proved, *(doubts if folder.size(FINISH) else [])]


def _has_ended(folder: RunFolder) -> bool:
    return folder.summary().get("status", RESUMED) != RESUMED


def _recorded_end(folder: RunFolder) -> LogEnd:
    """From the summary; for a run that was killed or still goes on, from its last checkpoint."""
    if _has_ended(folder):
        summary = folder.read_json("summary.json")
        if "audit-hash" not in summary:
            raise InputError(f"{folder.path} has no hash chain to verify")
        return LogEnd(summary["audit-lines"], summary["audit-hash"])
    checkpoints = Checkpoints(folder)
    return checkpoints.read(checkpoints.rounds()[-1]).head if checkpoints.rounds() else LogEnd()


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
