"""Python imports this as it starts, under `sume-transport run`.

Loading the library takes many times as long as starting Python, and many processes never call Sume.
So this only stands by, and loads the library at the first sign that it is needed: just before one
of `_LIBRARIES` is imported, or one of `_FUNCTIONS` is called.

It may be any Python from 3.6 on, with or without the library, so it stands alone. Until the library
is needed, it imports nothing that Python has not imported already.
"""

import os
import sys

TYPE_CHECKING = False  # to import `typing` would double the time of a start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# We load before these, and not after, because they import one another. A library that was only
# half imported could not be patched.
_LIBRARIES = (
    *("httpx", "httpx2", "requests", "urllib.request", "sume_transport"),
    # What these write is masked.
    *("ddtrace", "django", "hpack", "logfire", "loguru", "rich", "sentry_sdk", "structlog"),
)
_FUNCTIONS = {
    # Each of these is about to write a log or a traceback, which may hold a secret.
    "logging": ["Handler.handle"],
    "sys": ["excepthook", "__excepthook__", "unraisablehook", "__unraisablehook__"],
    "traceback": ["print_exception"],
    "warnings": ["_formatwarnmsg"],
    # This may start a Python that would be unprotected.
    "subprocess": ["Popen.__init__"],
    # Loading changes the path and the environment for a moment, which no other thread may see.
    "threading": ["Thread.start"],
}

_SUME_HOST = r"api\.((open|dev)\.)?sume\.com"
_POST_WITH_SUME_KEY = rb"(?is)POST .*\n(authorization: bearer|x-api-key:) sume_"


class _Standby:
    """An import finder that loads the library at the first sign that it is needed.

    It sees `_LIBRARIES` being imported, and puts a stub in place of each of `_FUNCTIONS` as its
    module is imported. A stub loads the library, and then makes the call.
    """

    stands_by_for_sume = True  # by which a second copy of this file knows that it is not needed

    def __init__(self) -> None:
        self._start = _Surroundings()
        self._awaited = {*_LIBRARIES, *_FUNCTIONS}  # modules that have not been imported yet
        self._loaded = False
        self._places: list[tuple[Any, str, Any]] = []  # owner, attribute, and original function
        self._stubs: dict[Any, Any] = {}  # by original function
        self._successors: dict[Any, Any] = {}  # what each stub calls, once we have loaded

    def begin(self) -> None:
        _report("protected", "")
        sys.meta_path.insert(0, self)
        if sys.version_info < (3, 11) or not self._find("sume_transport", None):
            self.load()  # which fails, and so says why at once
        for name in self._awaited & set(sys.modules):
            self._import(name)

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name not in self._awaited:
            return None
        self._awaited.discard(name)  # another finder may ask us in its turn
        try:
            spec = self._find(name, path)
        finally:
            self._awaited.add(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._import)
        return spec

    def load(self) -> None:
        # At the very end of a program, nothing can be imported.
        if self._loaded or sys.is_finalizing():
            return
        self._loaded = True
        self._awaited.clear()
        # The program may have wrapped a stub since. So put the originals back for the library to
        # wrap, point each stub at the result, and then restore the program's wrappers.
        outermost = [getattr(owner, name) for owner, name, _ in self._places]
        for owner, name, original in self._places:
            setattr(owner, name, original)
        with self._start:
            _protect()
        for (owner, name, original), outer in zip(self._places, outermost):  # noqa: B905
            self._successors[original] = getattr(owner, name)
            if outer is not self._stubs[original]:
                setattr(owner, name, outer)
        _recall_ctrl_c()

    def _find(self, name: str, path: "Any") -> "Any":
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def _import(self, name: str) -> "Any":
        self._awaited.discard(name)
        if name in _LIBRARIES:
            self.load()
        __import__(name)
        for function in () if self._loaded else _FUNCTIONS.get(name, ()):
            self._put_stub(sys.modules[name], function)
        return sys.modules[name]

    def _put_stub(self, module: "Any", function: str) -> None:
        kind, _, name = function.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        original = getattr(owner, name, None)
        if original is None:  # the script has a module of its own by this name
            return

        def stub(*args: "Any", **kwargs: "Any") -> "Any":
            self.load()
            return self._successors.get(original, original)(*args, **kwargs)

        self._places.append((owner, name, original))
        # Libraries check whether `sys.excepthook is sys.__excepthook__`, so those share a stub.
        setattr(owner, name, self._stubs.setdefault(original, stub))


class _Loader:
    """Imports a module by calling `import_module`, and forwards all else to the real loader."""

    def __init__(self, real: "Any", import_module: "Callable[[str], Any]") -> None:
        self._real = real
        self._import_module = import_module

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)

    def create_module(self, spec: "Any") -> "Any":
        module = self._import_module(spec.name)
        self._real_spec = module.__spec__
        return module

    def exec_module(self, module: "Any") -> None:
        module.__spec__ = self._real_spec  # which Python has just replaced with ours


class _Surroundings:
    """The path, environment and folder that Python started with, put back for a `with` block.

    So the library gets the same modules and settings, however late it is loaded. And a script's own
    secrets.py, say, neither hides the standard one from us, nor is hidden by it.
    """

    def __init__(self) -> None:
        self._path = list(sys.path)
        self._environment = dict(os.environ)
        self._folder = _current_folder()

    def __enter__(self) -> None:
        standard = getattr(sys, "stdlib_module_names", ())
        self._set_aside = _take_out(_found_elsewhere(set(sys.modules) & set(standard), self._path))
        self._modules_before = set(sys.modules)
        self._later = _Surroundings()
        self._apply()

    def __exit__(self, *_: object) -> None:
        self._later._apply()
        new = {name for name in set(sys.modules) - self._modules_before if "." not in name}
        _take_out(_found_elsewhere(new - {"sume_transport"}, [_script_folder(), *sys.path]))
        sys.modules.update(self._set_aside)

    def _apply(self) -> None:
        sys.path[:] = self._path
        for name in set(os.environ) - set(self._environment):
            del os.environ[name]
        os.environ.update(self._environment)
        # There would be no way back to a folder that has been deleted.
        if _current_folder() not in ("", self._folder) and os.path.isdir(self._folder):
            os.chdir(self._folder)


def _recall_ctrl_c() -> None:
    """A program that Ctrl-C has ended must still die of that signal, or a shell's loop goes on.

    Python keeps a flag for this. Each `exec` of a string clears it, and loading runs many of those.
    One that ends in KeyboardInterrupt sets it again.
    """
    error = getattr(sys, "last_value", None)
    traceback = isinstance(error, KeyboardInterrupt) and error.__traceback__
    if traceback and traceback.tb_frame.f_back is None:  # it came out of the top of the program
        from contextlib import suppress

        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""


def _script_folder() -> str:
    """It is not on the path yet while Python is starting. For "-m", it is the current folder."""
    script = getattr(sys, "argv", None) and sys.argv[0]
    return os.path.dirname(os.path.realpath(script)) if script else ""


def _found_elsewhere(modules: "set[str]", path: "list[str]") -> "set[str]":
    """Those of these imported modules for which a search of the path finds another file."""
    from importlib.machinery import PathFinder

    differing = set()
    for name in modules:
        imported = getattr(sys.modules[name], "__spec__", None)
        found = imported and imported.has_location and PathFinder.find_spec(name, path)
        if imported and found and found.has_location and found.origin != imported.origin:
            differing.add(name)
    return differing


def _take_out(packages: "set[str]") -> "dict[str, Any]":
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _protect() -> None:
    try:
        from sume_transport._bootstrap import protect

        protect()
    except ImportError as error:
        _go_unprotected(
            f"{sys.executable} cannot import sume_transport ({error}). Install this version of"
            " sume-transport for that Python, which must be 3.11 or later."
        )
    except Exception as error:
        _go_unprotected(f"{sys.executable} could not start sume_transport: {error}")


def _go_unprotected(problem: str) -> None:
    """This Python may be a tool that never calls Sume, so it is stopped only if it is seen to."""
    import re

    print(f"sume-transport: NOT PROTECTED: {problem}", file=sys.stderr)
    _report(f"unprotected-{os.getpid()}", problem)

    def is_call_to_sume(event: str, arguments: "tuple[object, ...]") -> bool:
        if event == "http.client.send":  # requests and urllib, through any proxy or gateway
            sent = arguments[1]
            return isinstance(sent, bytes) and bool(re.match(_POST_WITH_SUME_KEY, sent))
        if event == "socket.getaddrinfo":  # any other client
            host = arguments[0]
            name = host.decode("latin-1") if isinstance(host, bytes) else str(host)
            return bool(re.fullmatch(_SUME_HOST, name))
        return False

    def refuse_sume(event: str, arguments: "tuple[object, ...]") -> None:
        if is_call_to_sume(event, arguments):
            raise RuntimeError(f"sume-transport stopped an unprotected call to Sume: {problem}")

    if hasattr(sys, "addaudithook"):  # from 3.8 on
        sys.addaudithook(refuse_sume)


def _report(name: str, text: str) -> None:
    try:
        with open(os.path.join(os.environ["SUME_TRANSPORT_COMMAND"], name), "wb") as report:
            report.write(os.fsencode(text))
    except (KeyError, OSError):  # the command may have ended
        pass


def _run_the_users_own() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        import sitecustomize  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is running us looks for it


try:
    _run_the_users_own()
finally:
    # Two copies of this file may be on the path.
    if not any(hasattr(finder, "stands_by_for_sume") for finder in sys.meta_path):
        _Standby().begin()
