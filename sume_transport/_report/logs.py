"""Redaction for the standard logging module.

A filter on the root logger misses its children, and a record factory misses `extra`. Every record
passes through `Logger.callHandlers`, so that is where we stand.
"""

import logging
import threading
import traceback
from collections.abc import Mapping
from typing import Any

from .redaction import MASK, may_hold_secret, redact, redact_text

logger = logging.getLogger("sume_transport")

_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None)))
# HTTP/2 header blocks: compressed, so no rule can see inside, yet anyone can decode them.
_HEADER_BLOCKS = ("Encoded header block to %s", "Decoding %s")

_lock = threading.Lock()
_wanted_by: set[str] = set()
_call_handlers: Any = None


def start_redacting(wanted_by: str) -> None:
    global _call_handlers
    with _lock:
        _wanted_by.add(wanted_by)
        if _call_handlers is None:
            _call_handlers = logging.Logger.callHandlers
            logging.Logger.callHandlers = _redact_and_call_handlers  # type: ignore[method-assign]


def stop_redacting(wanted_by: str) -> None:
    global _call_handlers
    with _lock:
        _wanted_by.discard(wanted_by)
        # If another library has wrapped ours since, we stay in its chain and do nothing.
        if not _wanted_by and logging.Logger.callHandlers is _redact_and_call_handlers:
            logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign]
            _call_handlers = None


def _redact_and_call_handlers(self: logging.Logger, record: logging.LogRecord) -> None:
    if _wanted_by:
        try:
            _redact_record(record)
        except Exception:
            # A record that we cannot check is not let through.
            record.msg, record.args = f"{MASK} (this record could not be checked for secrets)", ()
            record.exc_info = record.exc_text = None
    (_call_handlers or logging.Logger.callHandlers)(self, record)


def _redact_record(record: logging.LogRecord) -> None:
    if record.name == "hpack.hpack" and record.msg in _HEADER_BLOCKS:
        record.args = (MASK,)
    try:
        message = record.getMessage()
    except Exception:  # logging will report the mistake, and print both parts
        record.msg, record.args = redact(record.msg), redact(record.args)
    else:
        if may_hold_secret(message) and (clean := redact_text(message)) != message:
            _redact_message(record, message, clean)
    if isinstance(record.args, dict):  # the message need not show every entry
        record.args = redact(record.args)
    if record.exc_info:
        _redact_exception(record)
    if record.exc_text:
        record.exc_text = redact_text(record.exc_text)
    if record.stack_info:
        record.stack_info = redact_text(record.stack_info)
    fields = vars(record)
    if len(fields) > len(_STANDARD_FIELDS):
        for name in fields.keys() - _STANDARD_FIELDS:
            if _shows_secret({name: fields[name]}):
                fields[name] = redact((name, fields[name]))[1]


def _redact_message(record: logging.LogRecord, message: str, clean: str) -> None:
    """Make the record read as `clean`. `args` keeps its shape: some formatters unpack it."""

    def hide(argument: object) -> object:
        masked = redact(argument)
        if masked is not argument or isinstance(argument, int | float):
            return masked
        # Some values are secret only by where they stand, as in "?token=%s".
        shown = str(argument)
        return MASK if shown in message and shown not in clean else argument

    record.msg = redact(record.msg)
    if isinstance(record.args, Mapping):
        record.args = {name: hide(value) for name, value in record.args.items()}
    elif record.args:
        record.args = tuple(map(hide, record.args))
    try:
        rendered = record.getMessage()
    except (TypeError, ValueError):  # a mask stands where a number or a placeholder stood
        rendered = message
    if redact_text(rendered) != rendered:
        unused = "%.0s" * len(record.args) if isinstance(record.args, tuple) else ""
        record.msg = clean.replace("%", "%%") + unused if record.args else clean


def _redact_exception(record: logging.LogRecord) -> None:
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    if error is None:
        return
    text = "".join(traceback.format_exception(error)).removesuffix("\n")
    if (clean := redact_text(text)) != text:
        stand_in = _stand_in(error, causes=8)
        record.exc_info = (type(stand_in), stand_in, stand_in.__traceback__)
        record.exc_text = clean


def _stand_in(error: BaseException, causes: int) -> BaseException:
    """A look-alike for handlers that format `exc_info` themselves; the original is the caller's."""
    kind = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})
    copy: BaseException = kind(redact_text(str(error)))
    if not _shows_secret("".join(traceback.format_tb(error.__traceback__))):
        copy.__traceback__ = error.__traceback__
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause and causes:
        copy.__cause__ = _stand_in(cause, causes - 1)
    return copy


def _shows_secret(value: object) -> bool:
    clean = redact(value)
    # A cycle is cut even where it holds no secret; then there is no need to touch the record.
    return clean is not value and (MASK in str(clean) or not isinstance(value, dict))
