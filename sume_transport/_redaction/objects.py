"""Masking what was logged, without evaluating any of it.

An object's `str` may run a query, drain a stream or log again, so we never call it. We read only
what is already there: plain data, URLs, and the stored fields of dataclasses, such as `Job`, and
of exceptions. One of those that holds a secret is replaced by a copy of the same class.
"""

import gc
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

from .data import Fields, Masker
from .text import redact_text

MAX_REACH = 6  # references from an exception to the text that its own `__str__` might show
MAX_REACHED = 1000  # objects at each of those steps

_URL_PACKAGES = ("httpx", "httpx2", "yarl")
_CHAIN = ("__cause__", "__context__")
_NOT_DATA = (type, ModuleType, FunctionType, FrameType, TracebackType, BaseException)


def redact_stored(value: Any) -> Any:
    """Like `redact`, but an object that would have to be printed is left as it is."""
    return _StoredMasker(redact_text).mask(value)


def is_url(value: object) -> bool:
    """A URL of an HTTP library, which is safe to print. httpx logs one with each request."""
    kind = type(value)
    return kind.__name__ == "URL" and kind.__module__.partition(".")[0] in _URL_PACKAGES


class _StoredMasker(Masker):
    def fields(self, value: Any) -> Fields | None:
        kind = type(value)
        if issubclass(kind, BaseException):
            chain = [(name, _descriptor(name).__get__(value)) for name in ("args", *_CHAIN)]
            return chain + _attributes(value)
        if is_dataclass(kind) and _maker(kind) is object:
            return _attributes(value)
        return super().fields(value)

    def with_fields(self, original: Any, fields: Fields) -> object:
        if issubclass(type(original), BaseException):
            return _copy_exception(original, dict(fields), self._has_gaps)
        if issubclass(type(original), dict):
            return dict(fields)
        return _fill(object.__new__(type(original)), dict(fields))

    def mask_object(self, value: object) -> object:
        if not is_url(value):
            return value
        text = str(value)
        masked = redact_text(text)
        return value if masked is text else masked

    def must_copy(self, value: object) -> bool:
        return issubclass(type(value), BaseException) and _may_show_secret(value)


def _descriptor(name: str) -> Any:
    return vars(BaseException)[name]


def _maker(kind: Any) -> Any:
    """The built-in class that makes its instances."""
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
    attributes = []
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):  # it was never set
            attributes.append((name, slot.__get__(value)))
    with suppress(AttributeError):
        attributes += object.__getattribute__(value, "__dict__").items()
    return attributes


def _fill(blank: Any, attributes: dict[str, Any]) -> Any:
    slots = _slots(type(blank))
    already_there = dict(_attributes(blank))
    for name, value in attributes.items():
        if name in already_there and already_there[name] is value:
            continue  # to an OSError, a filename of None is not the same as none at all
        if name in slots:
            with suppress(AttributeError):  # read-only, so the constructor has set it
                slots[name].__set__(blank, value)
        else:
            vars(blank)[name] = value
    return blank


def _copy_exception(error: BaseException, fields: dict[str, Any], has_gaps: bool) -> BaseException:
    """A copy with the masked fields and the same frames. The original is the application's."""
    # A class's own `__str__` could trip over a gap, as Django's ValidationError does.
    if not has_gaps or _text_writer(type(error)).__module__ == "builtins":
        with suppress(TypeError):  # an extension's class may let nobody else make one
            copy = _exception(type(error), error, fields)
            if not _may_show_secret(copy):
                return copy
    try:
        return _exception(_masking_class(error, type(error)), error, fields)
    except TypeError:  # nor subclass it
        return _exception(_masking_class(error, Exception), error, fields)


def _exception(kind: Any, original: BaseException, fields: dict[str, Any]) -> BaseException:
    """Made as the built-in classes make one: the application's own constructors do not run."""
    base = _maker(kind)
    if issubclass(kind, BaseExceptionGroup):
        members = [each for each in fields["exceptions"] if isinstance(each, BaseException)]
        copy = base.__new__(kind, fields["message"], members or [Exception(fields["exceptions"])])
    else:
        copy = base.__new__(kind)
    attributes = dict(fields)
    _descriptor("args").__set__(copy, attributes.pop("args"))
    _descriptor("__traceback__").__set__(copy, original.__traceback__)
    for name in _CHAIN:
        link = attributes.pop(name)  # a mask, where the chain ran in a circle
        _descriptor(name).__set__(copy, link if isinstance(link, BaseException) else None)
    return _fill(copy, attributes)  # type: ignore[no-any-return]


def _masking_class(error: BaseException, base: type) -> type:
    """A class that passes for the error's own, and masks the error's text when asked for it."""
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


def _text_writer(kind: type) -> type:
    return next(base for base in kind.__mro__ if "__str__" in vars(base))


def _may_show_secret(error: Any) -> bool:
    """Whether its text could come from an object with a secret, such as `self.response.url`."""
    kind = type(error)
    if hasattr(kind, "_masks_its_text"):
        return False
    writer = _text_writer(kind)
    if writer.__module__ != "builtins" and type(vars(writer)["__str__"]) is WrapperDescriptorType:
        text = str(error)  # an extension's class, such as pydantic's, keeps its data out of reach
        return redact_text(text) is not text
    reached: list[Any] = [_descriptor("args").__get__(error)]
    if writer.__module__ != "builtins":  # the built-in classes show only their arguments
        reached.append(dict(_attributes(error)))
    for _ in range(MAX_REACH):
        data = [each for each in reached if not issubclass(type(each), _NOT_DATA)]
        reached = gc.get_referents(*data)[:MAX_REACHED]
        texts = (str(each) for each in reached if type(each) is str or is_url(each))
        if any(redact_text(text) is not text for text in texts):
            return True
    return False
