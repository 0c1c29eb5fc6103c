"""A status, for a person."""

import time
from collections.abc import Iterator, Sequence

from floa_app.deploy.notices import Notice
from floa_app.status.run import Facts
from floa_app.support.spreadsheets import one_line

_MOST_NAMED = 10


def as_text(facts: Facts) -> str:
    """A status as a headline and a row for each fact."""
    kind = "" if facts["kind"] == facts["name"] else f"{facts['kind']} "
    phase = f", {facts['phase']}" if facts.get("phase") else ""
    rows = [*_of_a_run(facts), *_of_a_party(facts), *(("Problem", p) for p in facts["problems"])]
    health = "healthy" if facts["healthy"] else "NOT healthy"
    head = one_line(f"{kind}{facts['name']}: {facts['state']}{phase}; {health}")
    return "\n".join([head, *(f"  {title:12} {one_line(text)}" for title, text in rows)])


def _of_a_run(facts: Facts) -> Iterator[tuple[str, str]]:
    if "rounds" not in facts:
        return
    took = f", the last in {facts['round-seconds']:.1f} s" if facts["round"] else ""
    yield "Round", f"{facts['round']} of {facts['rounds']}{took}; {facts['skipped-rounds']} skipped"
    if figures := [f"{k} {v:.4g}" for k, v in facts["evaluation"].items() if v is not None]:
        yield "Evaluation", ", ".join(figures)
    for own in facts["refused"][:_MOST_NAMED]:
        yield "Late" if own["late"] else "Refused", _device(own)
    if more := facts["refused"][_MOST_NAMED:]:
        yield "Refused", f"{len(more)} more in that round"
    if any(facts["findings"].values()):
        yield "Findings", ", ".join(f"{count} {kind}" for kind, count in facts["findings"].items())
    yield from (("Suspect", _device(own)) for own in facts["suspects"][:_MOST_NAMED])
    last = facts["checkpoint"]
    yield "Checkpoint", f"round {last['round']}, {_ago(last['time'])}" if last else "none"


def _of_a_party(facts: Facts) -> Iterator[tuple[str, str]]:
    for title in ("connected", "absent", "awaited"):
        if facts.get(title):
            yield title.capitalize(), _listed(facts[title])
    for own in facts.get("held-back", [])[:_MOST_NAMED]:
        yield "Held back", f"{own['site']}: {own['column']} {own['problem']}"
    if own := facts.get("standing"):
        yield "Standing", f"{Notice.model_validate(own)} ({_ago(own['time'])})"
    if facts.get("model-version"):
        yield "Model", f"version {facts['model-version']}"
    if facts.get("contact"):
        yield "Contact", _ago(facts["contact"])
    if facts.get("task"):
        took = "under way" if facts["working"] else f"{facts['seconds'] or 0:.1f} s"
        yield "Last task", f"{facts['task']} in round {facts['round']}, {took}"
    if ends := facts.get("certificate-ends"):
        yield "Certificate", time.strftime("ends on %Y-%m-%d", time.gmtime(ends))


def _device(own: Facts) -> str:
    return f"{own['name']} ({own['device']}): {own['why'] or 'it scored 0'}"


def _listed(names: Sequence[str]) -> str:
    shown = [*names[:_MOST_NAMED], "…"] if len(names) > _MOST_NAMED else names
    return f"{len(names)}: {', '.join(shown)}"


def _ago(moment: float) -> str:
    return f"{max(0, time.time() - moment):,.0f} s ago"
