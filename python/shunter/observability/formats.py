"""A log record as one line of text or JSON. Whatever a record holds, it cannot begin another line."""

import json
import logging
import re
import time
from collections.abc import Mapping

# A record's attribute of this name holds its named values: `log.info("...", extra={FIELDS: {...}})`.
FIELDS = "fields"
# A record with this attribute says why the command ends. As text it looks like any command's error.
FATAL = "fatal"
_PLAIN = re.compile(r"[\w/.:,@+-]+", re.ASCII)


class _Formatter(logging.Formatter):
    _second = -1
    _date = ""

    def time_of(self, record: logging.LogRecord) -> str:
        """RFC 3339, in UTC, so that the logs of several nodes sort together."""
        if (second := int(record.created)) != self._second:
            self._date, self._second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)), second
        return f"{self._date}.{int(record.msecs):03d}Z"


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if hasattr(record, FATAL):
            return f"error: {escape(record.getMessage())}"
        parts = [self.time_of(record), record.levelname, escape(record.getMessage())]
        for name, value in _fields_of(record).items():
            if isinstance(value, str) and not _PLAIN.fullmatch(value):
                value = escape(json.dumps(value, ensure_ascii=False))
            parts.append(f"{name}={value}")
        line = " ".join(parts)
        if record.exc_info:  # A traceback's lines are indented, so that none can pass for a record.
            lines = self.formatException(record.exc_info).split("\n")
            line += "".join(f"\n  {escape(part)}" for part in lines)
        return line


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": self.time_of(record),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_fields_of(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def escape(text: str) -> str:
    """Spells out line breaks, terminal controls and all else that does not print."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _fields_of(record: logging.LogRecord) -> Mapping[str, object]:
    return getattr(record, FIELDS, {})
