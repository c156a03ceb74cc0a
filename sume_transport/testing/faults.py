"""Things that go wrong, for `Sandbox.play` and `Sandbox.outage`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _http
from ._http import Break


@dataclass(frozen=True, slots=True)
class Fault:
    carried_out: bool = True
    breaks: Break | None = None
    delay: float = 0.0
    answer: _http.Answer | None = None  # given in place of the true one


def ok() -> Fault:
    """No fault: holds a place in a script."""
    return Fault()


def refuse_connection() -> Fault:
    """No connection is made. On a socket, this is `drop_request`."""
    return Fault(carried_out=False, breaks="connect")


def drop_request() -> Fault:
    """The connection closes before anything is done."""
    return Fault(carried_out=False, breaks="before_reply")


def drop_reply() -> Fault:
    """The request is carried out, then the connection closes with no reply."""
    return Fault(breaks="before_reply")


def cut_reply() -> Fault:
    """The request is carried out, and the connection closes halfway through the reply's body."""
    return Fault(breaks="mid_body")


def hang(seconds: float = 60) -> Fault:
    """The request is carried out at once, and the reply is held back."""
    return Fault(delay=seconds)


def reply(
    status: int,
    body: bytes | str | dict[str, Any] | list[Any] = b"",
    headers: Mapping[str, str] | None = None,
    *,
    after_accepting: bool = False,
) -> Fault:
    """Exactly this reply, as from a gateway. `after_accepting` carries the request out first."""
    sent = {name.lower(): value for name, value in (headers or {}).items()}
    if isinstance(body, dict | list):
        body = json.dumps(body)
        sent.setdefault("content-type", "application/json")
    content = body.encode() if isinstance(body, str) else body
    return Fault(carried_out=after_accepting, answer=_http.Answer(status, content, sent))


def error(code: str, *, retry_after: float | None = None, **fields: Any) -> Fault:
    """Sume's refusal with this code. `fields` replace entries of the error object."""
    if code not in _http.ERRORS:
        raise ValueError(f"Unknown error code {code!r}. Use faults.reply() to make one up.")
    return Fault(carried_out=False, answer=_http.error(code, retry_after, **fields))
