"""Python imports this as it starts, under `sume-transport run`.

It may be any Python from 3.6 on, with or without the library, so it stands alone.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_SUME_HOST = re.compile(r"api\.((open|dev)\.)?sume\.com")
_POST_WITH_SUME_KEY = re.compile(rb"POST .*\n(authorization: bearer|x-api-key:) sume_", re.I | re.S)


def _run_the_users_own() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        import sitecustomize  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is running us looks for it


def _protect() -> None:
    loaded_already = set(sys.modules)
    try:
        from sume_transport._bootstrap.child import protect

        protect()
    except ImportError as error:
        _go_unprotected(
            f"{sys.executable} cannot import sume_transport ({error}). Install this version of"
            " sume-transport for that Python, which must be 3.11 or later."
        )
    except Exception as error:
        _go_unprotected(f"{sys.executable} could not start sume_transport: {error}")
    _make_way_for_the_scripts_own(set(sys.modules) - loaded_already)


def _make_way_for_the_scripts_own(modules: "set[str]") -> None:
    """A script's own secrets.py, say, must not be hidden by the one that we have imported."""
    script = getattr(sys, "argv", [""])[0]
    with suppress(OSError):
        folder = Path(script).resolve().parent if script else Path()  # "-m" gives the current one
        for name in modules.intersection(file.stem for file in folder.glob("*.py")):
            del sys.modules[name]


def _go_unprotected(problem: str) -> None:
    """This Python may be a tool that never calls Sume, so it is stopped only if it is seen to."""
    print(f"sume-transport: NOT PROTECTED: {problem}", file=sys.stderr)
    with suppress(KeyError, OSError):
        report = Path(os.environ["SUME_TRANSPORT_COMMAND"], f"unprotected-{os.getpid()}")
        report.write_bytes(os.fsencode(problem))

    def refuse_sume(event: str, arguments: "tuple[object, ...]") -> None:
        if _is_call_to_sume(event, arguments):
            raise RuntimeError(f"sume-transport stopped an unprotected call to Sume: {problem}")

    if hasattr(sys, "addaudithook"):  # from 3.8 on
        sys.addaudithook(refuse_sume)


def _is_call_to_sume(event: str, arguments: "tuple[object, ...]") -> bool:
    if event == "http.client.send":  # requests and urllib, through any proxy or gateway
        sent = arguments[1]
        return isinstance(sent, bytes) and bool(_POST_WITH_SUME_KEY.match(sent))
    if event == "socket.getaddrinfo":  # any other client
        host = arguments[0]
        name = host.decode("latin-1") if isinstance(host, bytes) else str(host)
        return bool(_SUME_HOST.fullmatch(name))
    return False


try:
    _run_the_users_own()
finally:
    _protect()
