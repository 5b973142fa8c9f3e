"""Log set-up, the same in every process. A record's `fields` are logged as keys and values."""

import json
import logging
from datetime import UTC, datetime


def printable(text: str) -> str:
    """For text from another host, which must not forge a line or steer a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(level: str = "info", form: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    for name in ("spectre", "uvicorn"):
        logging.getLogger(name).handlers = [handler]
    logging.getLogger("spectre").setLevel(level.upper())
