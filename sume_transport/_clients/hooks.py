"""The guard that `install` has set, and how a guard gets onto a session or a urllib opener.

We hook methods that other libraries replace too. OpenTelemetry's instrumentors do it on the class,
and export each whole URL. requests-mock does it on the instance, and then puts back what the class
has. We must run before all of them, whichever came first, and still be there when they have gone.

So a hook is stored nowhere that they could overwrite. It is put around the method each time that
the method is looked up. `install` does that in a `__getattribute__` on the library's class.
`enable` moves one instance to a subclass with a property for each method, which is quicker.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from .admission import Guard

Hook = Callable[..., Any]  # takes the guard, the instance, its method, and the method's arguments

installed: "Guard | None" = None  # for every client that has no guard of its own
lock = threading.RLock()  # held while a client library is patched or restored

_GUARD = "_sume_guard"  # an attribute of an enabled instance

# The hook, the instance and the method, while a method that was set on an instance is running.
_replacement: ContextVar[tuple[Hook, Any, Any] | None] = ContextVar(
    "sume_transport.replacement", default=None
)


class Hooks:
    def __init__(self, kind: type, hooks: dict[str, Hook]) -> None:
        self._kind = kind
        self._hooks = hooks
        self._subclasses: dict[type, type] = {}

    def enable(self, instance: Any, guard: "Guard") -> None:
        self._check()
        kind = self.plain_class(instance)
        if kind not in self._subclasses:
            names: dict[str, Any] = {"__module__": kind.__module__, "__slots__": ()}
            names |= {name: _property(hook, kind, name) for name, hook in self._hooks.items()}
            self._subclasses[kind] = type(kind.__name__, (kind,), names)
        vars(instance)[_GUARD] = guard
        instance.__class__ = self._subclasses[kind]

    def plain_class(self, instance: Any) -> type:
        """The class that an instance had before it was enabled."""
        kind = type(instance)
        return kind.__bases__[0] if kind in self._subclasses.values() else kind

    def install(self) -> None:
        self._check()
        hooks, look_up = self._hooks, object.__getattribute__

        def __getattribute__(instance: Any, name: str) -> Any:
            found = look_up(instance, name)
            return _hooked(hooks[name], instance, name, found) if name in hooks else found

        self._kind.__getattribute__ = __getattribute__  # type: ignore[method-assign,assignment]

    def uninstall(self) -> None:
        if "__getattribute__" in vars(self._kind):
            del self._kind.__getattribute__

    def _check(self) -> None:
        for name in self._hooks:
            if not hasattr(self._kind, name):
                raise RuntimeError(
                    f"This version of {self._kind.__module__} has no {self._kind.__name__}.{name},"
                    " so its calls cannot be protected. Upgrade sume_transport."
                )


def own_guard(instance: Any) -> "Guard | None":
    guard: Guard | None = object.__getattribute__(instance, "__dict__").get(_GUARD)
    return guard


class _Hooked(partial[Any]):
    """The function of a bound method that has a hook around it."""


class _Proxy(wrapt.FunctionWrapper):  # type: ignore[misc,type-arg,unused-ignore]
    """Anything else with a hook around it. A mock can still be set up and asked for its calls."""


def _hooked(hook: Hook, instance: Any, name: str, method: Any) -> Any:
    """Returns the method with the hook around it."""
    if type(method) is _Proxy or type(getattr(method, "__func__", None)) is _Hooked:
        return method  # as when a patcher has put back what it found
    if type(method) is not MethodType:
        return _Proxy(
            method, lambda _, __, args, kwargs: _call(hook, name, method, instance, *args, **kwargs)
        )
    # A real bound method, since requests-mock would bind anything else a second time.
    return MethodType(_Hooked(_call, hook, name, method), instance)


def _property(hook: Hook, kind: type, name: str) -> property:
    """It can be set and deleted like any method, but is always read with the hook around it."""

    def get(instance: Any) -> Any:
        method = vars(instance).get(name)
        if method is None:
            method = getattr(kind, name)
            if hasattr(method, "__get__"):  # which a mock has not
                method = method.__get__(instance, type(instance))
        return _hooked(hook, instance, name, method)

    def put(instance: Any, method: Any) -> None:
        vars(instance)[name] = method

    def delete(instance: Any) -> None:
        vars(instance).pop(name, None)

    return property(get, put, delete)


def _call(hook: Hook, name: str, method: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The guard is found now, since a program may keep a method past `enable` or `uninstall`.
    attributes = object.__getattribute__(instance, "__dict__")
    guard = attributes.get(_GUARD) or installed
    if guard is None or _has_run(hook, instance, method):
        return method(*args, **kwargs)
    if name not in attributes:
        return hook(guard, instance, method, *args, **kwargs)
    token = _replacement.set((hook, instance, method))
    try:
        return hook(guard, instance, method, *args, **kwargs)
    finally:
        _replacement.reset(token)


def _has_run(hook: Hook, instance: Any, method: Any) -> bool:
    """Whether a replacement, which the hook is already around, is calling the method it saved.

    That is what `session.request = partial(session.request, timeout=5)` does.
    """
    outer = _replacement.get()
    return (
        outer is not None and outer[0] is hook and outer[1] is instance and outer[2] is not method
    )
