"""Standing outermost on the methods of a requests session or a urllib opener.

OpenTelemetry's instrumentors replace `Session.send` and `OpenerDirector.open` on the class, and
export each whole URL. To silence them for Sume's calls we must run before them, whichever came
first, and survive when they put the original back. So a hook is applied where the method is looked
up: in the instance's own attributes for `enable`, and in `__getattribute__` for `install`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._calls.guard import Guard
from . import installed

Hook = Callable[..., Any]  # takes the guard, the instance, its method, and the method's arguments

_GUARD = "_sume_guard"  # an attribute of an enabled instance


class Hooks:
    def __init__(self, kind: type, hooks: dict[str, Hook]) -> None:
        self._kind = kind
        self._hooks = hooks

    def enable(self, instance: Any, guard: Guard) -> None:
        self._check()
        own = vars(instance)
        if _GUARD not in own:
            for name, hook in self._hooks.items():
                own[name] = _Enabled(hook, instance, name, own.get(name))
        own[_GUARD] = guard

    def install(self) -> None:
        self._check()
        hooks = self._hooks

        def look_up(instance: Any, name: str) -> Any:
            found = _look_up(instance, name)
            if name in hooks and name not in _look_up(instance, "__dict__"):
                return partial(_installed, hooks[name], instance, found)
            return found

        self._kind.__getattribute__ = look_up  # type: ignore[method-assign,assignment]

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


def own_guard(instance: Any) -> Guard | None:
    guard: Guard | None = _look_up(instance, "__dict__").get(_GUARD)
    return guard


_look_up = object.__getattribute__


class _Enabled:
    """A method with a hook round it. With no `method`, it is whatever the class has at the time."""

    __slots__ = ("_hook", "_instance", "_method", "_name")

    def __init__(self, hook: Hook, instance: Any, name: str, method: Any) -> None:
        self._hook = hook
        self._instance = instance
        self._name = name
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        instance, method = self._instance, self._method
        if method is None:
            method = getattr(type(instance), self._name)
            if hasattr(method, "__get__"):  # which a mock has not
                method = method.__get__(instance, type(instance))
        return self._hook(own_guard(instance), instance, method, *args, **kwargs)


def _installed(hook: Hook, instance: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A program may keep this, and call it after `enable` or `uninstall`.
    guard = installed.guard
    if guard is None or own_guard(instance):
        return method(*args, **kwargs)
    return hook(guard, instance, method, *args, **kwargs)
