"""`operation` and `step`: the blocks that give a submit a name.

A name is a path, and blocks nest to make one. It lives in a context variable, which tasks inherit
and new threads do not. A generator shares its caller's context, so a block around a `yield` can
lose its name, or lend it to other work. We cannot mend that, so we raise.
"""

import inspect
import itertools
import os
import sys
import unicodedata
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from types import FrameType
from typing import ClassVar, NamedTuple
from uuid import UUID

from .._settings import flag, name_text

DAY = 24 * 3600.0
OPERATION_LIFETIME = 30 * DAY  # from its last use, as is the next
REPLAY_LIFETIME = 365 * DAY  # of takes and steps

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_block_ids = itertools.count()
_AROUND_A_YIELD = (
    "{kind}({name!r}) was {how}, as happens around a `yield`, so a submit may have had no name or"
    ' the wrong one. Name the request itself: run(..., {kind}="{name}"), or'
    ' extensions={{"sume": {{"{kind}": "{name}"}}}}.'
)


@dataclass(eq=False)
class Block:
    """One entry of a `with operation(...)` or a `with step(...)`."""

    source: "_Naming"
    outer: "Block | None"
    generator: FrameType | None  # the one that it is written in
    pid: int
    id: str = field(default_factory=lambda: str(next(_block_ids)))
    token: "Token[Block | None] | None" = None
    broken: bool = False  # it was left wrongly, and may linger in some context
    served: dict[str, str] = field(default_factory=dict)  # see `Operation.served`


class _Naming:
    _innermost: ClassVar[ContextVar[Block | None]]

    def __init__(self, name: str, any_body: bool = False) -> None:
        self._name = name
        self._any_body = any_body
        self._latest: Block | None = None

    def __enter__(self) -> None:
        caller = sys._getframe(1)
        generator = caller if _is_plain_generator(caller) else None
        block = Block(self, self._innermost.get(), generator, os.getpid())
        for outer in self._open_blocks() if generator else ():
            if outer.generator and not _is_running(outer.generator):
                raise self._astray("entered while another generator's block was open")
        block.token = self._innermost.set(block)
        self._latest = block

    def __exit__(self, *_: object) -> None:
        open_blocks = self._open_blocks()
        own = next((block for block in open_blocks if block.source is self), self._latest)
        assert own and own.token
        own.generator = None  # a task that outlives the block keeps the name, and not the frame
        if open_blocks and own is open_blocks[0]:
            try:
                self._innermost.reset(own.token)
                return
            except ValueError:  # this context is a copy of the one that it began in
                pass
        own.broken = True
        raise self._astray("left out of order, or in another context than it began in")

    @classmethod
    def _open_blocks(cls) -> list[Block]:
        """Those that are open in this context, innermost first."""
        blocks, block = [], cls._innermost.get()
        while block:
            if not block.broken:
                blocks.append(block)
            block = block.outer
        return blocks

    def _astray(self, how: str) -> RuntimeError:
        kind = type(self).__name__
        return RuntimeError(_AROUND_A_YIELD.format(kind=kind, name=self._name, how=how))


class operation(_Naming):
    """One name, one job: however often the block runs, its submit buys at most one.

    Args:
        name: Unique among all who share the Sume account. Names nest, so `operation("a")` around
            `operation("b")` is `operation("a/b")`.
        any_body: A rerun whose body has changed gets the earlier job back, and a warning, where it
            would otherwise get an `IdempotencyConflict`.

    Raises:
        RuntimeError: The block stands around a `yield`, and its name has gone astray.
    """

    _innermost = ContextVar("sume_transport.operation", default=None)

    def __init__(self, name: str | int | UUID, *, any_body: bool = False) -> None:
        super().__init__(name_text("An operation's name", name), flag("any_body", any_body))


class step(_Naming):
    """Name one piece of work, so that running it again is free and changing it buys the change.

    The nth identical request in one entry of the block gets the job that the nth got in earlier
    entries, in whichever order, thread or process they run. A new thread or a forked child does not
    inherit the block, so enter it inside the worker.

    Args:
        name: Steps nest. Inside `replay("film")`, both "s03" and "film/s03" are `film/s03`, and
            that whole name also works outside the replay.

    Raises:
        RuntimeError: The block stands around a `yield`, and its name has gone astray.
    """

    _innermost = ContextVar("sume_transport.step", default=None)

    def __init__(self, name: str | int | UUID) -> None:
        super().__init__(name_text("A step's name", name))


class Operation(NamedTuple):
    parts: tuple[str, ...]  # as the program spelled them, one for each block
    any_body: bool
    served: dict[str, str]  # for each route, the request that got its job in this entry of a block


class Step(NamedTuple):
    name: str
    block: Block | None  # None for `step=` on one request, which is an entry by itself


def current_operation(for_request: str | None) -> Operation | None:
    """The operation of a submit that is made here and now. Its own name nests like a block's."""
    blocks = operation._open_blocks()
    parts = tuple(block.source._name for block in reversed(blocks))
    any_body = any(block.source._any_body for block in blocks)
    if for_request:
        return Operation((*parts, for_request), any_body, {})
    return Operation(parts, any_body, blocks[0].served) if blocks else None


def current_step(for_request: str | None, replay: str | None) -> Step | None:
    """Likewise its step, whose name begins with that of the replay that it is in."""
    blocks = open_steps()
    parts = [block.source._name for block in reversed(blocks)]
    parts += [for_request] if for_request else []
    if not parts:
        return None
    # Steps are often named after files, and macOS spells an accent in a file's name its own way.
    name = unicodedata.normalize("NFC", "/".join(parts))
    if replay:
        prefix = unicodedata.normalize("NFC", f"{replay}/")
        name = f"{replay}/{name.removeprefix(prefix)}"
    return Step(name, None if for_request else blocks[0])


def open_steps() -> list[Block]:
    """A pool forks its workers wherever it first needs them, so they must not keep that step."""
    return [block for block in step._open_blocks() if block.pid == os.getpid()]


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
