"""Telling a site when and why the server leaves it out, and when that is over."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from floa_app.support.files import write_json
from floa_app.support.spreadsheets import one_line

FORMAT_VERSION = 1
FILE = "standing.json"


class Notice(BaseModel):
    """A site's standing with the server, from `round` on."""

    state: Literal["ok", "held back", "refused", "a suspect"] = "ok"
    why: str = Field(default="", max_length=10_000)
    round: int = Field(default=0, ge=0, lt=2**31)

    @classmethod
    def after(cls, line: Mapping[str, Any], skipped: str) -> "Notice | None":
        """What a line of the audit log means for its device. None if the whole round failed."""
        if line.get("finding") == "suspect":
            return cls(state="a suspect", why=line["why"], round=line["round"])
        if line["score"] or line.get("observed"):
            return cls(round=line["round"])
        if line["score"] is None and line["reason"] == skipped:
            return None
        return cls(state="refused", why=line["reason"] or "it scored 0", round=line["round"])

    def is_news_after(self, other: "Notice") -> bool:
        """A suspect's reason has counts, which change in every round."""
        return self.state != other.state or (self.state != "a suspect" and self.why != other.why)

    def __str__(self) -> str:
        when = f"in round {self.round}" if self.round else "before round 1"
        if self.state == "ok":
            return f"The server accepts this site again, {when}."
        subject = "Its update was" if self.state == "refused" else "This site is"
        return one_line(f"{subject} {self.state}, {when}: {self.why}")


def keep(folder: Path, notice: Notice, start: str) -> None:
    """At the site. `start` tells one start of the server from another."""
    facts = {"time": time.time(), "start": start, **notice.model_dump()}
    write_json(folder / FILE, {"format-version": FORMAT_VERSION, **facts})


def standing(folder: Path) -> dict[str, Any]:
    """What the site has kept, or nothing."""
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / FILE).read_text(encoding="utf-8")))
    return {}
