"""The switch for redaction in logs: it puts the wrappers of `hooks` in, and takes them out.

A library is patched at once if the application has imported it, and otherwise when it does.
`hooks` itself is imported on first use, since it brings in `logging.handlers` and `pickle`, which
would slow down `import sume_transport`.
"""

import threading
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from .._log import logger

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
    from .hooks import HOOKS, wanted

    with _lock:
        wanted.add(wanted_by)
        modules = [name for name in HOOKS if name not in _patches and name not in _awaited]
        _awaited.update(modules)
    for name in modules:
        wrapt.register_post_import_hook(partial(_attach, name), name)


def stop_redacting(wanted_by: str) -> None:
    """Withdraw one request for redaction, and undo the patches if it was the last."""
    from .hooks import wanted

    with _lock:
        wanted.discard(wanted_by)
        while _patches and not wanted:
            for patch in _patches.popitem()[1]:
                _undo(patch)


def _attach(name: str, module: ModuleType) -> None:
    """Patch one module. If it has changed too much for that, warn once and carry on."""
    from .hooks import HOOKS, wanted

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
