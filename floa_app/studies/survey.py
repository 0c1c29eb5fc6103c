"""`floa survey`: the sites' data side by side, from settings or from a federation's folders."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from floa_app.assembly.survey import describe
from floa_app.data.site_files import SiteFiles
from floa_app.data.survey import comparing
from floa_app.data.survey.comparing import Survey
from floa_app.data.survey.showing import side_by_side
from floa_app.data.survey.simulated import survey_of, to_confirm
from floa_app.data.tables.sources import Sources
from floa_app.deploy import checking, site_survey
from floa_app.deploy.party import Party
from floa_app.settings.model import Settings
from floa_app.settings.reading import read_arguments
from floa_app.support.errors import InputError, blame
from floa_app.support.files import read_json
from floa_app.support.spreadsheets import one_line

_SITES_AT_ONCE = 5


def show_survey(arguments: Sequence[str], say: Callable[[str], None]) -> bool:
    """Returns whether a site is held back. For one site's folder it shows what that will send."""
    is_folder = len(arguments) == 1 and (folder := Path(arguments[0]).absolute()).is_dir()
    if is_folder and (folder / "party.toml").exists() and Party(folder).config.role == "device":
        answer = site_survey.answer_of(Party(folder), is_sent=False)
        say(json.dumps(answer.model_dump(exclude_defaults=True), indent=1, ensure_ascii=False))
        return False
    survey = _stored(folder) if is_folder else _simulated(read_arguments(arguments))
    sites = list(survey.answers)
    for start in range(0, len(sites), _SITES_AT_ONCE):
        rows = [
            [*map(one_line, row)]
            for row in side_by_side(survey, sites[start : start + _SITES_AT_ONCE])
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows) + "\n")
    for fault in (own for own in survey.faults if own.is_excused):
        say(one_line(f"At {fault.site}, {fault}."))
    for site, why in survey.held_back.items():
        way = (
            "list the column under `confirmed` in its party.toml"
            if is_folder
            else f"set {to_confirm(survey, site)}"
        )
        say(one_line(f"{site} is held back: {why}. Mend its data, or if that is right, {way}."))
    if not survey.held_back:
        say("No site is held back.")
    return bool(survey.held_back)


def _stored(folder: Path) -> Survey:
    if (folder / comparing.FILE).exists():
        with blame(f"cannot read {folder / comparing.FILE}"):
            return Survey.of_record(read_json(folder / comparing.FILE, comparing.FORMAT_VERSION))
    if (
        any(folder.glob("*/party.toml"))
        and (found := checking.survey_of(checking.parties_in(folder))).answers
    ):
        return found
    raise InputError(
        f"{folder} holds no survey; for a folder of sites' files, write sites={folder}"
    )


def _simulated(settings: Settings) -> Survey:
    if not settings.data.has_sites:
        raise InputError("a survey needs sites or site-column")
    files = None
    if settings.data.sites:
        with blame(f"sites {settings.data.sites}"):
            files = SiteFiles.find(settings.data.sites)
    if files is None or files.kind == "a table":
        return survey_of(Sources.read(settings, files), is_strict=True)
    parts = (own for own in files.parts if not own.tested)
    return Survey({files.names[own.site]: describe(settings, Path(str(own.path))) for own in parts})
