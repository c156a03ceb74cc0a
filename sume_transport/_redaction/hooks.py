"""The wrappers that we put into `logging` and other libraries, and where each one goes.

We mask text at the moment that someone else produces it. So the application's objects are printed
just when and as often as they would be without us, and what nobody prints costs nothing.

In `logging` that takes three places:

    LogRecord.getMessage   the message, before a formatter can cut or wrap it
    Handler.format         the whole line, with its traceback and whatever `extra` it shows
    Handler.filter         the record, if the handler may read it or pass it on unformatted

A filter on the root logger would miss its children, and a record factory would miss `extra`. Both
would also have to print every argument early to see what is in it. None of our wrappers is on the
stack while a handler emits or a structlog processor runs, since those count frames to find the
caller.

Each `_mask_*` function takes the original attribute and returns its replacement, which catches no
exception and takes no lock. `HOOKS` says where each one goes, and `start_redacting` puts it there
once the application has imported that library; we import none of them ourselves.
"""

import inspect
import logging
import logging.handlers
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, wraps
from logging import Formatter, Handler, LogRecord
from logging.handlers import MemoryHandler, QueueHandler, QueueListener
from queue import Queue, SimpleQueue
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import wrapt

from .._about import logger
from .records import (
    redact_attributes,
    redact_datadog_span,
    redact_message,
    redact_payload,
    redact_record,
    redact_span_fields,
    redact_stored,
)
from .text import MASK, redact_text

Function = Callable[..., Any]

# Who has asked for redaction. While it is empty, every wrapper calls straight through: one that
# another library has wrapped in turn cannot be taken out.
wanted: set[str] = set()


# logging

# These handlers write only what `Handler.format` returns, so their records need no masking.
_TEXT_ONLY = frozenset(
    kind.emit
    for kind in (
        logging.StreamHandler,
        logging.FileHandler,
        logging.handlers.BaseRotatingHandler,
        logging.handlers.WatchedFileHandler,
        logging.handlers.SysLogHandler,
        logging.handlers.SMTPHandler,
    )
)

# A line that shows only these fields needs no second search, since its message is masked already.
# `threadName` and `taskName` are not among them: a thread or a task may be named after a link.
_HARMLESS_FIELDS = frozenset(
    "message asctime created msecs relativeCreated levelname levelno name"
    " module filename pathname funcName lineno process thread".split()
)

# In-process queues that a `QueueListener` is known to read. Its handlers will mask their records.
_relayed_queues: WeakSet[object] = WeakSet()


def _mask_message(get_message: Function) -> Function:
    """For a function that returns the text of a log record or a warning."""

    @wraps(get_message)
    def hook(record: object) -> Any:
        return redact_text(get_message(record)) if wanted else get_message(record)

    return hook


def _mask_line(format: Function) -> Function:
    """For `Handler.format`, which returns the finished line."""

    @wraps(format)
    def hook(self: Handler, record: LogRecord) -> Any:
        line = format(self, record)
        layout = self.formatter
        is_message_alone = (  # the common case, where a second search would double our cost
            type(layout) is Formatter
            and type(record) is LogRecord
            and not (record.exc_text or record.stack_info)
            and _shows_only_harmless_fields(layout._style._fmt)
        )
        if is_message_alone or not wanted:
            return line
        masked = redact_text(line) if type(line) is str else redact_stored(line)
        if masked is not line and record.exc_text:
            record.exc_text = redact_text(record.exc_text)  # cached there for the next handler
        return masked

    return hook


@lru_cache(64)
def _shows_only_harmless_fields(layout: str) -> bool:
    return _HARMLESS_FIELDS.issuperset(re.findall(r"(?:%\(|\$\{?|\{)(\w+)", layout))


def _mask_record(filter: Function) -> Function:
    """For `Handler.filter`, which is the last call before a handler emits the record."""

    @wraps(filter)
    def hook(self: Handler, record: LogRecord) -> Any:
        kind = type(self)
        if kind.emit in _TEXT_ONLY and kind.format is Handler.format:
            return filter(self, record)
        verdict = filter(self, record)
        if not (verdict and wanted) or _only_relays(self):
            return verdict
        if isinstance(verdict, LogRecord):  # since Python 3.12, a filter may swap the record
            record = verdict
        if kind.__module__.startswith("sentry_sdk."):
            # Leave Sentry the real exception, since it drops repeats by identity, and we mask the
            # event when it is sent. Mask the message now: the event has the arguments apart from
            # the template, and it takes both to see the secret in "?token=%s".
            redact_message(record)
        else:
            redact_record(record)
        return verdict

    return hook


def _only_relays(handler: Handler) -> bool:
    """Whether its records go only to other handlers, where they will be masked."""
    if type(handler) is QueueHandler:
        return type(handler.queue) in (Queue, SimpleQueue) and handler.queue in _relayed_queues
    return type(handler) is MemoryHandler


def _note_relayed_queue(prepare: Function) -> Function:
    """For `QueueListener.prepare`. It masks nothing, and only fills `_relayed_queues`."""

    @wraps(prepare)
    def hook(self: QueueListener, record: LogRecord) -> Any:
        if type(self) is QueueListener and type(self.queue) in (Queue, SimpleQueue):
            _relayed_queues.add(self.queue)
        return prepare(self, record)

    return hook


# Reports on stderr, such as the traceback of an uncaught exception

# The threads that are writing a report. They share one `_MaskingStream`, which lets the writes of
# all other threads through unchanged.
_reporting: set[int] = set()


def _mask_report(report: Function) -> Function:
    """For a function that writes to `sys.stderr`. It still does the writing, in its own style."""

    @wraps(report)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if not wanted:
            return report(*args, **kwargs)
        names_stderr = "file" in kwargs and kwargs["file"] is sys.stderr
        with _masked_stderr():
            if names_stderr:
                kwargs["file"] = sys.stderr
            return report(*args, **kwargs)

    return hook


@contextmanager
def _masked_stderr() -> Iterator[None]:
    """Mask what this thread writes to `sys.stderr` inside the block."""
    thread = threading.get_ident()
    if thread in _reporting or sys.stderr is None:
        yield
        return
    # Register first, or a thread that is just finishing would put the real stream back under us.
    _reporting.add(thread)
    stream: Any = sys.stderr
    if type(stream) is not _MaskingStream:
        sys.stderr = stream = _MaskingStream(stream)
    try:
        yield
    finally:
        _reporting.discard(thread)
        current: Any = sys.stderr
        if type(current) is _MaskingStream and not _reporting:
            sys.stderr = current.target
        stream.write_the_rest()


class _MaskingStream:
    """Holds back each line until it is whole, since a secret may be written in pieces."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self._unfinished: dict[int, str] = {}  # by thread

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def write(self, text: str) -> Any:
        thread = threading.get_ident()
        if thread not in _reporting:
            return self.target.write(text)
        lines, newline, rest = (self._unfinished.get(thread, "") + text).rpartition("\n")
        self._unfinished[thread] = rest
        if newline:
            self.target.write(redact_text(lines) + newline)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self.write_the_rest()
        self.target.flush()

    def write_the_rest(self) -> None:
        rest = self._unfinished.pop(threading.get_ident(), "")
        if rest:
            self.target.write(redact_text(rest))


# Other libraries

# hpack logs HTTP/2 header blocks. No rule can see into their compression, but anyone can undo it.
_HEADER_BLOCKS = ("Encoded header block to %s", "Decoding %s")


def _mask_header_blocks(filter: Function) -> Function:
    """For the `filter` of hpack's logger."""

    def hook(record: LogRecord) -> Any:
        if wanted and record.msg in _HEADER_BLOCKS:
            record.args = (MASK,)
        return filter(record)

    return hook


def _mask_argument(write: Function) -> Function:
    """For a method that is given finished text or data."""

    @wraps(write)
    def hook(self: object, *args: Any, **kwargs: Any) -> Any:
        if wanted:
            args = tuple(map(redact_stored, args))
            kwargs = {name: redact_stored(value) for name, value in kwargs.items()}
        return write(self, *args, **kwargs)

    return hook


def _mask_on_reading(slot: Any) -> property:
    """For the record that loguru attaches to each line, which only some sinks read."""
    read, write = slot.__get__, slot.__set__
    return property(lambda self: redact_stored(read(self)) if wanted else read(self), write)


def _mask_frames(extract: Any) -> Any:
    """For rich, which folds long lines: a secret must be masked before it is laid out."""
    function = extract.__func__

    @wraps(function)
    def hook(*args: Any, **kwargs: Any) -> Any:
        trace = function(*args, **kwargs)
        return redact_stored(trace) if wanted else trace

    return classmethod(hook)


# Telemetry SDKs

# By the error's attribute. They are named as on our spans.
_SENTRY_TAGS = {
    "request_id": "sume.request_id",
    "job_id": "sume.job_id",
    "category": "sume.error.category",
    "code": "sume.error.code",
}


def _mask_payload(keyword: str, init: Function) -> Function:
    """For Sentry, which packs events, spans and logs for sending after the user's own hooks."""
    if keyword not in inspect.signature(init).parameters:
        raise TypeError(keyword)  # `_attach` then warns that this version is not covered

    @wraps(init)
    def hook(self: object, *args: Any, **kwargs: Any) -> None:
        if wanted and keyword in kwargs:
            kwargs[keyword] = redact_payload(kwargs[keyword])
        init(self, *args, **kwargs)

    return hook


def _label_event(apply_to_event: Function) -> Function:
    """For Sentry's scope, which fills in an event before the user's `before_send` sees it.

    It masks nothing. An event for one of our errors gets tags to search by, and is grouped by its
    category: Sentry groups by stack trace, which is the same however a job failed. The user's own
    tags and fingerprint win.
    """

    @wraps(apply_to_event)
    def hook(self: object, event: Any, hint: Any, *args: Any, **kwargs: Any) -> Any:
        event = apply_to_event(self, event, hint, *args, **kwargs)
        _, error, _ = (hint or {}).get("exc_info") or (None, None, None)
        if wanted and event and _is_our_error(error):
            facts = vars(error)
            tags = {tag: facts[name] for name, tag in _SENTRY_TAGS.items() if facts.get(name)}
            event["tags"] = tags | (event.get("tags") or {})
            if cause := facts.get("category") or facts.get("code"):
                event.setdefault("fingerprint", ["sume_transport", type(error).__name__, cause])
        return event

    return hook


def _is_our_error(error: object) -> bool:
    """By name, since the module of our errors imports this package."""
    return any(
        kind.__name__ == "SumeError" and kind.__module__.partition(".")[0] == "sume_transport"
        for kind in type(error).__mro__
    )


def _mask_trace(process_trace: Function) -> Function:
    """For ddtrace's processor of tags, which sees each trace after the user's own processors."""

    @wraps(process_trace)
    def hook(self: object, trace: Any) -> Any:
        if wanted:
            for span in trace or ():
                redact_datadog_span(span)
        return process_trace(self, trace)

    return hook


def _mask_span(span_to_dict: Function) -> Function:
    """For Logfire, which copies each span and log this way on the way to its exporters and console.

    That is before it shortens a URL's query for the message, which would hide the signature's name.
    """

    @wraps(span_to_dict)
    def hook(span: object) -> Any:
        return redact_span_fields(span_to_dict(span)) if wanted else span_to_dict(span)

    return hook


def _mask_emitted(on_emit: Function) -> Function:
    """For the records that reach Logfire through OpenTelemetry's own API for logs."""

    @wraps(on_emit)
    def hook(self: object, log_record: Any) -> Any:
        if wanted:
            record = log_record.log_record
            record.body = redact_payload(record.body)
            record.attributes = redact_attributes(record.attributes)
        return on_emit(self, log_record)

    return hook


_STRUCTLOG_METHODS = "msg log debug info warn warning fatal failure err error critical exception"

# By the module whose import we wait for, and then by the attribute's path from that module.
HOOKS: dict[str, dict[str, Callable[[Any], Any]]] = {
    "logging": {
        "LogRecord.getMessage": _mask_message,
        "Handler.format": _mask_line,
        "Handler.filter": _mask_record,
        "Handler.handleError": _mask_report,
    },
    "logging.handlers": {"QueueListener.prepare": _note_relayed_queue},
    # A hook that the application sets later often ends by calling the original.
    "sys": dict.fromkeys(
        ("excepthook", "__excepthook__", "unraisablehook", "__unraisablehook__"), _mask_report
    ),
    "threading": dict.fromkeys(("excepthook", "__excepthook__"), _mask_report),
    "warnings": {"_formatwarnmsg": _mask_message},  # `catch_warnings` swaps the public places
    "traceback": {"print_exception": _mask_report},  # how multiprocessing reports a child's crash
    "hpack": {"hpack.log.filter": _mask_header_blocks},
    "structlog": {
        f"{logger}.{method}": _mask_argument
        for logger in ("PrintLogger", "WriteLogger", "BytesLogger")
        for method in _STRUCTLOG_METHODS.split()
    },
    "loguru": {
        "_handler.Message.__new__": _mask_argument,
        "_handler.Message.record": _mask_on_reading,
        "_error_interceptor.ErrorInterceptor.print": _mask_report,
    },
    "django.utils.log": {"AdminEmailHandler.send_mail": _mask_argument},  # it shows variables
    "rich.traceback": {"Traceback.extract": _mask_frames},
    "sentry_sdk": {
        "envelope.PayloadRef.__init__": partial(_mask_payload, "json"),
        "envelope.Envelope.__init__": partial(_mask_payload, "headers"),  # with the trace's name
        "scope.Scope.apply_to_event": _label_event,
    },
    "ddtrace": {
        "_trace.processor.TraceTagsProcessor.process_trace": _mask_trace,
        "_trace.span.Span._add_event": _mask_argument,  # an event cannot be changed once added
    },
    "logfire": {
        "_internal.exporters.processor_wrapper.span_to_dict": _mask_span,
        "_internal.exporters.logs.MainLogProcessorWrapper.on_emit": _mask_emitted,
        # It cuts the middle out of a long value in a message, and no rule would know what is left.
        "_internal.scrubbing.MessageValueCleaner.truncate": _mask_argument,
    },
}


# The switch
#
# A library is patched at once if the application has imported it, and otherwise when it does.

_INHERITED = object()  # the original of an attribute that only a base class had


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    ours: Any


# Logging never takes this lock. It is reentrant for a signal handler that makes a client.
_lock = threading.RLock()
_patches: dict[str, list[_Patch]] = {}  # by module
_awaited: set[str] = set()  # modules that the application has not imported yet
_reported: set[str] = set()  # modules that we have warned about


def start_redacting(wanted_by: str) -> None:
    """Redact every log until all who asked for it have called `stop_redacting`."""

    with _lock:
        wanted.add(wanted_by)
        modules = [name for name in HOOKS if name not in _patches and name not in _awaited]
        _awaited.update(modules)
    for name in modules:
        wrapt.register_post_import_hook(partial(_attach, name), name)


def stop_redacting(wanted_by: str) -> None:
    """Withdraw one request for redaction, and undo the patches if it was the last."""

    with _lock:
        wanted.discard(wanted_by)
        while _patches and not wanted:
            for patch in _patches.popitem()[1]:
                _undo(patch)


def _attach(name: str, module: ModuleType) -> None:
    """Patch one module. If it has changed too much for that, warn once and carry on."""

    with _lock:
        _awaited.discard(name)
        if not wanted or name in _patches:
            return
        patches = _patches[name] = []
        missing = []
        for path, hook in HOOKS[name].items():
            try:
                patches.append(_patch(module, path, hook, patches))
            except (AttributeError, TypeError):
                missing.append(path)
    if missing and name not in _reported:
        _reported.add(name)
        logger.warning(
            "This version of %s has no %s to attach to, so what it writes may show keys and links."
            " Pass that through sume_transport.redact(), or upgrade sume-transport.",
            name,
            missing[0],
        )


def _patch(module: ModuleType, path: str, hook: Any, earlier: list[_Patch]) -> _Patch:
    *parents, name = path.split(".")
    owner: Any = module
    for parent in parents:
        owner = getattr(owner, parent)
    original = vars(owner).get(name, _INHERITED)
    if original is _INHERITED:
        ours = hook(getattr(owner, name))
    else:
        # Two names for one function share one wrapper, since libraries check whether
        # `sys.excepthook is sys.__excepthook__`.
        aliases = [patch.ours for patch in earlier if patch.original is original]
        ours = aliases[0] if aliases else hook(original)
    setattr(owner, name, ours)
    return _Patch(owner, name, original, ours)


def _undo(patch: _Patch) -> None:
    if vars(patch.owner).get(patch.name) is not patch.ours:
        return  # another library has wrapped ours, and restoring would remove its wrapper too
    if patch.original is _INHERITED:
        delattr(patch.owner, patch.name)
    else:
        setattr(patch.owner, patch.name, patch.original)
