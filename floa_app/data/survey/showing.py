"""A survey as a table for a person: a row for each column, and the sites side by side."""

from floa_app.data.survey.comparing import Survey


def side_by_side(survey: Survey, sites: list[str]) -> list[list[str]]:
    """The header, and each column's middle half or commonest value. `!` marks a fault."""
    doubted = {(own.site, own.column) for own in survey.faults if not own.is_excused}
    answers = [survey.answers[site] for site in sites]
    rows = [["", *sites], ["rows", *(f"{own.rows:,}" for own in answers)]]
    if any(own.shape for own in answers):
        rows.append(["shape", *(" × ".join(map(str, own.shape)) for own in answers)])
    for name, spreads in survey.spreads.items():
        rows.append(row := [title := survey.title(name)])
        for site in sites:
            if (own := spreads.get(site)) is None:
                row.append("absent")
                continue
            share = own.counts.missing / max(1, own.counts.missing + own.filled)
            missing = f", {share:.0%} missing" if 0.05 <= share < 1 else ""
            row.append(f"{'! ' if (site, title) in doubted else ''}{own}{missing}")
    return rows
