"""Where httpx, requests and urllib meet the rules in `_calls`.

There are two ways in, and each library's module supplies its part of both:

- From below. A hook shows each request that a client sends to `admission`. If it is Sume's, a
  `Wire` serves it, and returns the library's own response or raises its own error.
- From above. `wait`, `run`, `upload` and `download` make whole calls through a `Client`. Those
  calls then come in from below, like any other.

A library's module is imported only by a program that has imported the library. So the functions
here recognise a client without importing anything.
"""

import importlib
import sys
from functools import cache
from typing import Any


def httpx_of(thing: object) -> Any:
    """Returns httpx or httpx2, whichever made this client, message or error, or else None."""
    kind: type = thing.__class__
    return _httpx_of_class(kind)


def is_httpx_client(client: object, kind: str) -> bool:
    """`kind` is "Client" or "AsyncClient"."""
    library = httpx_of(client)
    return library is not None and isinstance(client, getattr(library, kind))


def is_session(client: object) -> bool:
    # By its base class, since requests-cache puts a subclass in the place of `requests.Session`.
    base = getattr(sys.modules.get("requests.sessions"), "SessionRedirectMixin", None)
    return base is not None and isinstance(client, base)


@cache
def _httpx_of_class(kind: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    name = next((package for package in packages if package in ("httpx", "httpx2")), None)
    return name and importlib.import_module(name)
