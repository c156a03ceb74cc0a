"""Redaction for the standard logging module.

A filter on the root logger misses its children, and a record factory misses `extra`. Every logger
and every handler passes its records through `Filterer.filter`, so that is where we stand.
"""

import logging
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from .text import MASK, printed_forms, redact, redact_text

Filter = Callable[[logging.Filterer, logging.LogRecord], Any]

MAX_CAUSES = 8  # links that a stand-in exception keeps; the record's text has them all

# HTTP/2 header blocks: compressed, so no rule can see inside, yet anyone can decode them.
_HEADER_BLOCKS = ("Encoded header block to %s", "Decoding %s")

# Asked of `logging`, since they differ between versions of Python.
_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None)))

_lock = threading.Lock()
_wanted_by: set[str] = set()
_replaced: dict[Filter, Filter] = {}  # each filter of ours, and the one whose place it took


def start_redacting(wanted_by: str) -> None:
    """Redact every record until all who asked for it have called `stop_redacting`."""
    with _lock:
        current = logging.Filterer.filter
        if not _wanted_by and current not in _replaced:
            ours = _redacting(current)
            _replaced[ours] = current
            logging.Filterer.filter = ours  # type: ignore[method-assign, assignment]
        _wanted_by.add(wanted_by)


def stop_redacting(wanted_by: str) -> None:
    with _lock:
        _wanted_by.discard(wanted_by)
        # If another library has wrapped ours since, we stay in its chain and do nothing.
        if not _wanted_by and (original := _replaced.pop(logging.Filterer.filter, None)):
            logging.Filterer.filter = original  # type: ignore[method-assign, assignment]


def _redacting(original: Filter) -> Filter:
    last_logged: weakref.ref[logging.LogRecord] | None = None  # a record can hold a whole stack

    def filter(self: logging.Filterer, record: logging.LogRecord) -> Any:
        nonlocal last_logged
        verdict = original(self, record)
        if not verdict or not _wanted_by:
            return verdict
        if verdict is not True and isinstance(verdict, logging.LogRecord):
            record = verdict  # since Python 3.12, a filter may swap the record
        if isinstance(self, logging.Logger):
            last_logged = weakref.ref(record)
        elif last_logged and last_logged() is record and not self.filters:
            return verdict  # straight from its logger, and nothing has been added
        try:
            _redact_record(record)
        except Exception:
            _withhold(record)
        return verdict

    return filter


def _redact_record(record: logging.LogRecord) -> None:
    if record.name == "hpack.hpack" and record.msg in _HEADER_BLOCKS:
        record.args = (MASK,)
    try:
        message = record.getMessage()
    except Exception:  # logging will report the mistake, and print both parts
        record.msg, record.args = redact(record.msg), redact(record.args)
    else:
        if (clean := redact_text(message)) is not message:
            _redact_message(record, message, clean)
        elif record.args and not isinstance(record.args, tuple):
            record.args = redact(record.args)  # the message need not show every entry
    if record.exc_info:
        _redact_exception(record)
    if record.exc_text:
        record.exc_text = redact_text(record.exc_text)
    if record.stack_info:
        record.stack_info = redact_text(record.stack_info)
    fields = record.__dict__
    if len(fields) > len(_STANDARD_FIELDS):
        for name in fields.keys() - _STANDARD_FIELDS:
            # As a pair, since the name may be a header's.
            pair = redact((name, fields[name]))
            fields[name] = pair[1] if isinstance(pair, tuple) else MASK


def _redact_message(record: logging.LogRecord, message: str, clean: str) -> None:
    """Make the record read as `clean`. `args` keeps its shape: some formatters unpack it."""

    def hide(argument: object) -> object:
        if (masked := redact(argument)) is not argument:
            return masked
        # Some values are secret only by where they stand, as in "?token=%s".
        vanished = any(form in message and form not in clean for form in printed_forms(argument))
        return MASK if vanished else argument

    if not record.args:
        masked = redact(record.msg)  # a dict stays a dict, for the formatters that expect one
        record.msg = masked if redact_text(text := str(masked)) is text else clean
        return
    if isinstance(record.args, Mapping):
        template = str(record.msg)
        shown = {name: hide(record.args[name]) for name in record.args if f"%({name})" in template}
        record.args = redact({**record.args, **shown})
        unused = ""
    else:
        record.args = tuple(map(hide, record.args))
        unused = "%.0s" * len(record.args)
    with suppress(Exception):  # a mask may stand where a number stood
        if record.getMessage() == clean:
            return
    record.msg = clean.replace("%", "%%") + unused


def _redact_exception(record: logging.LogRecord) -> None:
    if not isinstance(record.exc_info, tuple) or record.exc_info[1] is None:
        return
    text = "".join(traceback.format_exception(*record.exc_info)).removesuffix("\n")
    if (clean := redact_text(text)) is not text:
        stand_in = _stand_in(record.exc_info[1], MAX_CAUSES)
        record.exc_info = (type(stand_in), stand_in, stand_in.__traceback__)
        record.exc_text = clean


def _stand_in(error: BaseException, causes: int) -> Exception:
    """A look-alike for handlers that format `exc_info` themselves; the original is the caller's."""

    def imitate(base: type[Exception], message: str, *rest: object) -> Exception:
        kind: type[Exception] = type(type(error).__name__, (base,), {})
        kind.__module__ = type(error).__module__
        return kind(redact_text(message), *rest)

    if isinstance(error, BaseExceptionGroup) and causes:
        members = [_stand_in(member, causes - 1) for member in error.exceptions]
        copy = imitate(ExceptionGroup, error.message, members)
    else:
        copy = imitate(Exception, next(printed_forms(error), ""))
    for note in getattr(error, "__notes__", ()):
        copy.add_note(redact_text(str(note)))
    source = "".join(traceback.format_tb(error.__traceback__))
    if redact_text(source) is source:
        copy.__traceback__ = error.__traceback__
    if causes and error.__cause__ is not None:
        copy.__cause__ = _stand_in(error.__cause__, causes - 1)
    elif causes and error.__context__ is not None and not error.__suppress_context__:
        copy.__context__ = _stand_in(error.__context__, causes - 1)
    return copy


def _withhold(record: logging.LogRecord) -> None:
    record.msg, record.args = f"{MASK} (this record could not be checked for secrets)", ()
    record.exc_info = record.exc_text = record.stack_info = None
    record.__dict__.update(dict.fromkeys(record.__dict__.keys() - _STANDARD_FIELDS, MASK))
