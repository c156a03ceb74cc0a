"""Masking a log record, for a handler that may read it and never format it."""

import logging
from typing import Any

from .objects import is_url, redact_stored
from .text import MASK, redact_text

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})

# What `logging` fills in by itself. It is asked, since they differ between versions of Python.
_ABOUT_THE_CALL = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None))) - {
    "exc_info",
    "exc_text",
    "stack_info",
}


def redact_record(record: logging.LogRecord) -> None:
    """Mask its message, arguments, exception and `extra`. One with no secret is left as it is."""
    redact_message(record)
    fields = vars(record)
    for name in fields.keys() - _ABOUT_THE_CALL:
        if fields[name] is not None:
            # With its name, which may be a header's.
            (fields[name],) = redact_stored({name: fields[name]}).values()


def redact_message(record: logging.LogRecord) -> None:
    """Mask `msg` and `args`. The latter keeps its shape, since some formatters unpack it."""
    message = _message_if_plain(record)
    if message is None:
        template = redact_stored(record.msg)
        if template is not record.msg and not _lost_a_placeholder(template, record):
            record.msg = template
        record.args = redact_stored(record.args)
        return

    clean = redact_text(message)
    if clean is message and type(record.args) is tuple:
        return
    record.args = redact_stored(record.args)  # of a dict, the message need not show every entry
    if _message_if_plain(record) != clean:
        record.args = _without_what_vanished(record.args, message, clean)
    if _message_if_plain(record) != clean:
        unused = "%.0s" * len(record.args) if type(record.args) is tuple else ""
        record.msg = clean.replace("%", "%%") + unused


def _message_if_plain(record: logging.LogRecord) -> str | None:
    """The message with its arguments filled in, if that runs no code of the application's."""
    if type(record.msg) is not str or type(record.args) not in (tuple, dict) or not record.args:
        return None
    values = record.args.values() if isinstance(record.args, dict) else record.args
    if not all(type(value) in _SCALARS or is_url(value) for value in values):
        return None
    try:
        return record.msg % record.args
    except (TypeError, ValueError, KeyError, OverflowError):
        return None  # a mistake that is logging's to report, or a template of another style


def _without_what_vanished(args: Any, message: str, clean: str) -> Any:
    """Mask the arguments that are secret only by where they stand, as in "?token=%s"."""

    def hide(argument: object) -> object:
        forms = (str(argument), repr(argument))
        return MASK if any(form in message and form not in clean for form in forms) else argument

    if type(args) is dict:
        return {name: hide(value) for name, value in args.items()}
    return tuple(map(hide, args))


def _lost_a_placeholder(template: Any, record: logging.LogRecord) -> bool:
    """Whether a mask took one with it, as it would from "https://media.sume.com/%s"."""
    if not isinstance(record.msg, str) or not record.args:
        return False
    return bool(template.count("%") != record.msg.count("%"))
