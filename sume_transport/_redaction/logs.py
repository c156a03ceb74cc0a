"""The switch for redaction in logs. `hooks` says where we stand, and why."""

import threading
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from .._log import logger

_INHERITED = object()


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    ours: Any


# Logging never takes this lock. It is reentrant for a signal handler that makes a client.
_lock = threading.RLock()
wanted: set[str] = set()  # by whom; while it is empty, a hook that is still in place does nothing
_patches: dict[str, list[_Patch]] = {}  # by module
_awaited: set[str] = set()  # modules that the application has not imported yet
_reported: set[str] = set()


def start_redacting(wanted_by: str) -> None:
    """Redact every log until all who asked for it have called `stop_redacting`."""
    from .hooks import HOOKS  # on first use, to keep import quick

    with _lock:
        wanted.add(wanted_by)
        modules = [name for name in HOOKS if name not in _patches and name not in _awaited]
        _awaited.update(modules)
    for name in modules:
        wrapt.register_post_import_hook(partial(_attach, name), name)


def stop_redacting(wanted_by: str) -> None:
    with _lock:
        wanted.discard(wanted_by)
        while _patches and not wanted:
            for patch in _patches.popitem()[1]:
                _undo(patch)


def _attach(name: str, module: ModuleType) -> None:
    from .hooks import HOOKS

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
        # Two names for one function stay so: libraries ask `sys.excepthook is sys.__excepthook__`.
        aliases = [patch.ours for patch in earlier if patch.original is original]
        ours = aliases[0] if aliases else hook(original)
    setattr(owner, name, ours)
    return _Patch(owner, name, original, ours)


def _undo(patch: _Patch) -> None:
    if vars(patch.owner).get(patch.name) is not patch.ours:
        return  # another library has wrapped ours since, so it stays in that chain
    if patch.original is _INHERITED:
        delattr(patch.owner, patch.name)
    else:
        setattr(patch.owner, patch.name, patch.original)
