"""Masking what is logged as data: log records, exceptions and the payloads of telemetry SDKs.

Some handlers pass a record on without formatting it, so masking the finished line is not enough.

An object's `str` may run a query, drain a stream or log again, so we never call it. We read only
what is already stored: plain data, URLs, and the fields of exceptions and of dataclasses, such as
`Job`. One of those that holds a secret is replaced by a copy of the same class, and the
application's own object is never changed.
"""

import gc
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
    WrapperDescriptorType,
)
from typing import Any

from .rules import MASK, is_secret_header, masked_header
from .text import Fields, Masker, redact_text

# How far we look from an exception for text that its own `__str__` might show.
MAX_REACH = 6  # references in a row
MAX_REACHED = 1000  # objects at each distance

_URL_PACKAGES = ("httpx", "httpx2", "yarl")
_CHAIN = ("__cause__", "__context__")
_NOT_DATA = (type, ModuleType, FunctionType, FrameType, TracebackType, BaseException)
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})

# The fields that need no masking, or that `redact_message` masks. They are read from a blank
# record, since they differ between versions of Python.
_STANDARD_FIELDS = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None))) - {
    "exc_info",
    "exc_text",
    "stack_info",
}

# Tracers store a query apart from its URL, and it can take both to tell that the URL is signed.
_QUERIES = ("http.query", "http.query.string", "url.query", "query_string")
_URLS = ("url", "url.full", "http.url")


# Log records


def redact_record(record: logging.LogRecord) -> None:
    """Mask its message, arguments, exception and `extra`. One with no secret is left as it is."""
    redact_message(record)
    fields = vars(record)
    for name in fields.keys() - _STANDARD_FIELDS:
        if fields[name] is not None:
            # The name goes along, since a value under "x-api-key" is secret whatever it is.
            (fields[name],) = redact_stored({name: fields[name]}).values()


def redact_message(record: logging.LogRecord) -> None:
    """Mask `msg` and `args`. The latter keeps its shape, since some formatters unpack it."""
    message = _message_if_plain(record)
    if message is None:  # we may not format it, so mask the two parts separately
        template = redact_stored(record.msg)
        if template is not record.msg and not _lost_a_placeholder(template, record):
            record.msg = template
        record.args = redact_stored(record.args)
        return

    clean = redact_text(message)
    if clean is message and type(record.args) is tuple:
        return
    # Change as little as makes the record print the clean message: first the arguments that are
    # secret by themselves, then those that are secret in this message, and last the template.
    # A dict of arguments always comes here, since it may have entries that the message leaves out.
    record.args = redact_stored(record.args)
    if _message_if_plain(record) != clean:
        record.args = _mask_by_position(record.args, message, clean)
    if _message_if_plain(record) != clean:
        # "%.0s" uses up an argument and prints nothing.
        unused = "%.0s" * len(record.args) if type(record.args) is tuple else ""
        record.msg = clean.replace("%", "%%") + unused


def _message_if_plain(record: logging.LogRecord) -> str | None:
    """The message with its arguments filled in, if that runs no code of the application's."""
    if type(record.msg) is not str or type(record.args) not in (tuple, dict) or not record.args:
        return None
    values = record.args.values() if isinstance(record.args, dict) else record.args
    if not all(type(value) in _SCALARS or _is_url(value) for value in values):
        return None
    try:
        return record.msg % record.args
    except (TypeError, ValueError, KeyError, OverflowError):
        return None  # a mistake that is logging's to report, or a template of another style


def _mask_by_position(args: Any, message: str, clean: str) -> Any:
    """Mask the arguments that are secret only by their place, as in "?token=%s"."""

    def hide(argument: object) -> object:
        forms = (str(argument), repr(argument))
        return MASK if any(form in message and form not in clean for form in forms) else argument

    if type(args) is dict:
        return {name: hide(value) for name, value in args.items()}
    return tuple(map(hide, args))


def _lost_a_placeholder(template: Any, record: logging.LogRecord) -> bool:
    """Whether masking removed a placeholder, as it would from "https://media.sume.com/%s"."""
    if not isinstance(record.msg, str) or not record.args:
        return False
    return bool(template.count("%") != record.msg.count("%"))


# Stored values


def redact_stored(value: Any) -> Any:
    """Like `redact`, but an object that would have to be printed is left as it is."""
    return _StoredMasker().mask(value)


def _is_url(value: object) -> bool:
    """A URL of an HTTP library, which is safe to print. httpx logs one with each request."""
    kind = type(value)
    return kind.__name__ == "URL" and kind.__module__.partition(".")[0] in _URL_PACKAGES


class _StoredMasker(Masker):
    def fields(self, value: Any) -> Fields | None:
        kind = type(value)
        if issubclass(kind, BaseException):
            chain = [(name, _exception_slot(name).__get__(value)) for name in ("args", *_CHAIN)]
            return chain + _attributes(value)
        if is_dataclass(kind) and _builtin_base(kind) is object:
            return _attributes(value)
        return super().fields(value)

    def with_fields(self, original: Any, fields: Fields) -> object:
        if issubclass(type(original), BaseException):
            return _copy_exception(original, dict(fields), self._has_gaps)
        if issubclass(type(original), dict):
            return dict(fields)
        return _fill(object.__new__(type(original)), dict(fields))

    def mask_object(self, value: object) -> object:
        if not _is_url(value):
            return value
        text = str(value)
        masked = redact_text(text)
        return value if masked is text else masked

    def must_copy(self, value: object) -> bool:
        return issubclass(type(value), BaseException) and _may_show_secret(value)


def _exception_slot(name: str) -> Any:
    """`BaseException`'s own descriptor, which a subclass's property cannot intercept."""
    return vars(BaseException)[name]


def _builtin_base(kind: Any) -> Any:
    """The nearest built-in base class, whose `__new__` can make a blank instance."""
    while not isinstance(vars(kind).get("__new__"), BuiltinFunctionType):
        kind = kind.__base__
    return kind


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    """Its `__slots__`, and their like in built-in classes, such as `OSError.filename`."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name not in ("__dict__", "__weakref__")
    }


def _attributes(value: object) -> Fields:
    """What its slots and its `__dict__` hold. No property or `__getattr__` runs."""
    attributes = []
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):  # it was never set
            attributes.append((name, slot.__get__(value)))
    with suppress(AttributeError):
        attributes += object.__getattribute__(value, "__dict__").items()
    return attributes


def _fill(blank: Any, attributes: dict[str, Any]) -> Any:
    """Store the attributes directly, so that a frozen dataclass can be filled too."""
    slots = _slots(type(blank))
    already_there = dict(_attributes(blank))
    for name, value in attributes.items():
        if name in already_there and already_there[name] is value:
            continue  # an OSError whose filename was set to None would print ": None"
        if name in slots:
            with suppress(AttributeError):  # read-only, so the constructor has set it
                slots[name].__set__(blank, value)
        else:
            vars(blank)[name] = value
    return blank


# Exceptions


def _copy_exception(error: BaseException, fields: dict[str, Any], has_gaps: bool) -> BaseException:
    """A copy with the masked fields and the same frames.

    It is of the same class if that prints no secret, and otherwise of a class that masks its text.
    """
    # A class's own `__str__` may fail if it finds MASK where it expects a list or a dict, as that
    # of Django's ValidationError does.
    if not has_gaps or _str_owner(type(error)).__module__ == "builtins":
        with suppress(TypeError):  # a compiled class may refuse to be made this way
            copy = _exception(type(error), error, fields)
            if not _may_show_secret(copy):
                return copy
    try:
        return _exception(_masking_class(error, type(error)), error, fields)
    except TypeError:  # it may also refuse to be subclassed
        return _exception(_masking_class(error, Exception), error, fields)


def _exception(kind: Any, original: BaseException, fields: dict[str, Any]) -> BaseException:
    """An exception of this class with these fields, made without running its constructor."""
    base = _builtin_base(kind)
    if issubclass(kind, BaseExceptionGroup):
        members = [each for each in fields["exceptions"] if isinstance(each, BaseException)]
        copy = base.__new__(kind, fields["message"], members or [Exception(fields["exceptions"])])
    else:
        copy = base.__new__(kind)
    attributes = dict(fields)
    _exception_slot("args").__set__(copy, attributes.pop("args"))
    _exception_slot("__traceback__").__set__(copy, original.__traceback__)
    for name in _CHAIN:
        link = attributes.pop(name)  # MASK, if the chain of causes has a cycle
        _exception_slot(name).__set__(copy, link if isinstance(link, BaseException) else None)
    return _fill(copy, attributes)  # type: ignore[no-any-return]


def _masking_class(error: BaseException, base: type) -> type:
    """A class with the name of the error's own, whose `str` and `repr` are the error's, masked."""
    kind = type(error)
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__class__": kind,
        "__str__": lambda _: redact_text(str(error)),
        "__repr__": lambda _: redact_text(repr(error)),
        "__reduce_ex__": lambda self, _: (Exception, (str(self),)),
        "_masks_its_text": True,
    }
    return type(kind.__name__, (base,), namespace)


def _str_owner(kind: type) -> type:
    """The class whose `__str__` it uses."""
    return next(base for base in kind.__mro__ if "__str__" in vars(base))


def _may_show_secret(error: Any) -> bool:
    """Whether its text could come from an object with a secret, such as `self.response.url`."""
    kind = type(error)
    if hasattr(kind, "_masks_its_text"):
        return False
    owner = _str_owner(kind)
    if owner.__module__ != "builtins" and type(vars(owner)["__str__"]) is WrapperDescriptorType:
        text = str(error)  # a compiled class, such as pydantic's, has no fields for us to read
        return redact_text(text) is not text
    reached: list[Any] = [_exception_slot("args").__get__(error)]
    if owner.__module__ != "builtins":  # the built-in classes show only their arguments
        reached.append(dict(_attributes(error)))
    for _ in range(MAX_REACH):
        data = [each for each in reached if not issubclass(type(each), _NOT_DATA)]
        reached = gc.get_referents(*data)[:MAX_REACHED]
        texts = (str(each) for each in reached if type(each) is str or _is_url(each))
        if any(redact_text(text) is not text for text in texts):
            return True
    return False


# Telemetry


def redact_payload(payload: Any) -> Any:
    """Mask the JSON-like data that a telemetry SDK is about to send."""
    return _PayloadMasker().mask(payload)


def redact_datadog_span(span: Any) -> None:
    """Mask a finished span of ddtrace's, in place."""
    span.name, span.resource = redact_payload((span.name, span.resource))
    tags = span.get_tags()
    masked = redact_payload(tags)
    if masked is not tags:
        for name in tags.keys() - masked.keys():  # the name itself held a secret
            span.remove_tag(name)
        span.set_tags({name: text for name, text in masked.items() if text is not tags.get(name)})


def redact_span_fields(span: dict[str, Any]) -> dict[str, Any]:
    """Mask the arguments from which an OpenTelemetry `ReadableSpan` is to be made.

    Its parts are read-only, so each is made anew by its own class.
    """
    status = span["status"]
    return span | {
        "name": redact_text(span["name"]),
        "attributes": redact_attributes(span["attributes"]),
        "status": type(status)(status.status_code, redact_payload(status.description)),
        "events": [
            type(event)(
                redact_text(event.name), redact_attributes(event.attributes), event.timestamp
            )
            for event in span["events"]
        ],
        "links": [
            type(link)(link.context, redact_attributes(link.attributes)) for link in span["links"]
        ],
    }


def redact_attributes(attributes: Mapping[str, Any] | None) -> Any:
    """Mask OpenTelemetry's attributes, which come in mappings of its own."""
    plain = dict(attributes or {})
    masked = redact_payload(plain)
    return attributes if masked is plain else masked


class _PayloadMasker(Masker):
    def must_copy(self, value: Any) -> bool:
        return bool(_masked_attributes(value))

    def with_fields(self, original: Any, fields: Fields) -> object:
        copy = dict(fields)
        for name, text in _masked_attributes(original).items():
            copy[name] = {**copy[name], "value": text} if type(copy[name]) is dict else text
        return copy


def _masked_attributes(data: dict[Any, Any]) -> dict[str, str]:
    """The new text of each attribute that is a secret only by its name or its neighbours."""
    url = next((_text(data[name]) for name in _URLS if _text(data.get(name))), "")
    path = url.partition("?")[0]
    masked = {}
    for name, attribute in data.items():
        text = _text(attribute)
        if not text or type(name) is not str:
            continue
        if name in _QUERIES and redact_text(f"{path[-5:]}?{text}").endswith(f"?{MASK}"):
            masked[name] = MASK
        elif is_secret_header(name) and masked_header(name, text) != text:
            masked[name] = masked_header(name, text)
    return masked


def _text(attribute: object) -> str:
    """Sentry's attributes of spans and logs come as `{"value": ..., "type": ...}`."""
    value = attribute.get("value") if type(attribute) is dict else attribute
    return value if type(value) is str else ""
