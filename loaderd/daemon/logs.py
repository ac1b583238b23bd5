"""The shared daemon's log: one line a record on standard error, whatever a file name or a label holds."""

import json
import logging
from datetime import UTC, datetime

from loaderd.errors import printable


class _Plain(logging.Formatter):
    """Formats a record as its time, level and escaped message."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{_time(record)} {record.levelname} {printable(record.message)}"


class _Json(logging.Formatter):
    """Formats a record as one JSON object, with its job and traceback if it has them."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        if hasattr(record, "job"):
            entry["job"] = record.job
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


FORMATS: dict[str, type[logging.Formatter]] = {"plain": _Plain, "json": _Json}


def start_logging(format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[format]())
    logging.basicConfig(level=level.upper(), handlers=[handler])


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
