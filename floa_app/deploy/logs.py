"""A party's logs: each line with its time, as text or JSON, in files of bounded size."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler

from floa_app.deploy.party import Party
from floa_app.support.spreadsheets import one_line

_OLDER_FILES = 2
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LEVEL = re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) *:\s{0,6}")
_FLOWERS_TIME = re.compile(r"^\d{4}-\d\d-\d\d[ T][\d:,.]+\S* ")
_USUAL_REQUEST = re.compile(r"\[uvicorn\.access\].* 200$")  # they would crowd out all else


class _Lines(logging.Formatter):
    def __init__(self, party: str, as_json: bool) -> None:
        super().__init__()
        self._party, self._as_json = party, as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if not self._as_json:
            return f"{when} {record.levelname:7} {record.getMessage()}"
        about = {"time": when, "level": record.levelname, "party": self._party}
        return json.dumps(about | {"message": record.getMessage()})


class Log:
    """Takes lines, our own and those of Flower's and nginx's processes."""

    def __init__(self, party: Party, name: str = "floa.log", shown: bool = True) -> None:
        config, self.path = party.config, party.folder / name
        size = int(config.log_megabytes * 1e6 / (_OLDER_FILES + 1))
        self._handlers: list[logging.Handler] = [
            RotatingFileHandler(self.path, "a", size, _OLDER_FILES, "utf-8", delay=True),
            *([logging.StreamHandler(sys.stdout)] if shown else []),
        ]
        logging.raiseExceptions = False  # on a full disk, each line would bring a traceback
        for handler in self._handlers:
            handler.setFormatter(_Lines(config.name, config.log_format == "json"))

    def __call__(self, line: str) -> None:
        text, level = _FLOWERS_TIME.sub("", _COLOUR.sub("", line)).rstrip(), "INFO"
        if _USUAL_REQUEST.search(text):
            return
        if found := _LEVEL.match(text):
            text, level = text[found.end() :], found[1]
        if shown := one_line(text):
            indented = " " * (len(text) - len(text.lstrip(" "))) + shown
            record = logging.makeLogRecord({"msg": indented, "levelname": level})
            for handler in self._handlers:
                handler.handle(record)

    def close(self) -> None:
        for handler in self._handlers:
            handler.close()
