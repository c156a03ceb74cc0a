"""`operation`: a name that stands for one job.

The name lives in a context variable, and a generator shares its caller's. So a block round a
`yield` can lose its name, or lend it to another order. We cannot mend that, so we raise.
"""

import inspect
import sys
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from types import FrameType
from uuid import UUID

from .._settings import flag, name_text
from .identity import Name, digest

LIFETIME = 30 * 24 * 3600.0  # seconds from a name's last use

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ROUND_A_YIELD = (
    "operation({name!r}) was {how}, as happens round a `yield`, so a submit may have had no name or"
    ' the wrong one. Name the request itself: run(..., operation="{name}"), or'
    ' extensions={{"sume": {{"operation": "{name}"}}}}.'
)


@dataclass(slots=True, eq=False)
class _Block:
    """One entry of a `with operation(...)`."""

    source: "operation"
    outer: "_Block | None"
    generator: FrameType | None  # the one that it is written in
    token: "Token[_Block | None] | None" = None
    broken: bool = False  # it was left wrongly, and may linger in some context
    served: dict[str, str] = field(default_factory=dict)  # see `Name.served`


_innermost: ContextVar[_Block | None] = ContextVar("sume_transport.operation", default=None)


class operation:
    """One name, one job: however often the block runs, its submit buys at most one.

    Args:
        name: Unique among all who share the Sume account or the journal. Names nest.
        any_body: A rerun whose body has changed gets the earlier job back, and a warning, where it
            would otherwise get an `IdempotencyConflict`.

    Raises:
        RuntimeError: The block stands round a `yield`, and its name has gone astray.
    """

    def __init__(self, name: str | int | UUID, *, any_body: bool = False) -> None:
        self._name = name_text("An operation's name", name)
        self._any_body = flag("any_body", any_body)
        self._latest: _Block | None = None

    def __enter__(self) -> None:
        caller = sys._getframe(1)
        block = _Block(self, _innermost.get(), caller if _is_plain_generator(caller) else None)
        for outer in _blocks() if block.generator else ():
            if outer.generator and not _is_running(outer.generator):
                how = "entered while another generator's block was open"
                raise RuntimeError(_ROUND_A_YIELD.format(name=self._name, how=how))
        block.token = _innermost.set(block)
        self._latest = block

    def __exit__(self, *_: object) -> None:
        open_blocks = _blocks()
        own = next((block for block in open_blocks if block.source is self), self._latest)
        assert own and own.token
        own.generator = None  # a task that outlives the block keeps the name, and not the frame
        if open_blocks and own is open_blocks[0]:
            try:
                _innermost.reset(own.token)
                return
            except ValueError:  # this context is a copy of the one that it began in
                pass
        own.broken = True
        how = "left out of order, or in another context than it began in"
        raise RuntimeError(_ROUND_A_YIELD.format(name=self._name, how=how))


def current(for_request: str | None) -> Name | None:
    """The name of a submit that is made here and now. Its own name nests like a block's."""
    blocks = _blocks()
    parts = tuple(block.source._name for block in reversed(blocks))
    any_body = any(block.source._any_body for block in blocks)
    if for_request:
        return Name((*parts, for_request), any_body, {})
    return Name(parts, any_body, blocks[0].served) if blocks else None


def record_id(name: Name, origin: str, path: str) -> str:
    """Sume remembers the keys that are made from this, so it can never change."""
    prefix = "rp-" if name.from_replay else "op-"
    return prefix + digest(origin, path, *name.parts)


def _blocks() -> list[_Block]:
    """Those that are open in this context, innermost first."""
    blocks, block = [], _innermost.get()
    while block:
        if not block.broken:
            blocks.append(block)
        block = block.outer
    return blocks


def _is_plain_generator(frame: FrameType) -> bool:
    """A context manager or a test's fixture yields in order to lend its name."""
    driver = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
    lends = driver.startswith(("contextlib", "_pytest."))
    return bool(frame.f_code.co_flags & _GENERATOR) and not lends


def _is_running(generator: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame is not generator:
        frame = frame.f_back
    return frame is generator
