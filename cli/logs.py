"""The form of the log, which goes to standard error."""

import datetime
import json
import logging

_OWN = logging.getLogger("hloserve")


class _Stamped(logging.Formatter):
    """A record's `facts` become `name=value`, or the fields of its JSON."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        message, facts = super().format(record), getattr(record, "facts", {})
        if self._as_json:
            return json.dumps({"time": time, "level": record.levelname, "message": message} | facts)
        return " ".join([time, record.levelname, message, *(f"{k}={v}" for k, v in facts.items())])


def log_for_a_person() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING, force=True)
    _OWN.setLevel(logging.INFO)


def log_for_an_operator(level: str, as_json: bool) -> None:
    """Libraries stay at warnings, since their debug lines can hold a URL or a prompt."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Stamped(as_json))
    _OWN.setLevel(level.upper())
    logging.basicConfig(handlers=[handler], level=max(_OWN.level, logging.WARNING), force=True)
    logging.captureWarnings(True)
