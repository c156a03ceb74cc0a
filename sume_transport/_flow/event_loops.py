"""The little that we need of asyncio and trio.

anyio and trio are imported on first use, so that a program with no event loop never pays for them.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from .steps import Wakeup

CALLS_A_PASS = 64


async def sleep(seconds: float, wakeup: Wakeup | None) -> None:
    """Sleep until the time is up, or until any thread sets the wakeup."""
    loop = _asyncio_loop()
    if loop is None:
        await _sleep_in_trio(seconds, wakeup or Wakeup())
    elif wakeup is None:
        await asyncio.sleep(seconds)
    else:
        woken = loop.create_future()
        mailbox = _mailboxes.get(loop) or _mailboxes.setdefault(loop, _Mailbox())
        wakeup.callback = partial(mailbox.post, woken)
        if wakeup.is_set:
            return
        timer = loop.call_later(seconds, _wake, woken)
        try:
            await woken
        finally:
            timer.cancel()


async def stagger() -> None:
    """Let only so many of an asyncio loop's tasks go on in one pass of the loop.

    A loop runs every ready task before it looks for a reply. So if thousands submit at once,
    the first would have its answer only once the last had its key.
    """
    loop = _asyncio_loop()
    if loop:
        turnstile = _turnstiles.get(loop) or _turnstiles.setdefault(loop, _Turnstile())
        later = turnstile.enter(loop)
        if later:
            await later


async def in_thread(task: Callable[[], Any]) -> Any:
    import anyio.to_thread

    return await anyio.to_thread.run_sync(task)


def cancelled_after(seconds: float) -> Any:
    """A block that ends quietly when its time is up."""
    import anyio

    return anyio.move_on_after(seconds)


class _Mailbox:
    """Wakes many of one loop's tasks from another thread, for the price of one system call."""

    def __init__(self) -> None:
        self._futures: deque[asyncio.Future[None]] = deque()
        self._loop_is_told = False

    def post(self, future: "asyncio.Future[None]") -> None:
        self._futures.append(future)
        if self._loop_is_told and not future.get_loop().is_closed():
            return
        self._loop_is_told = True
        try:
            future.get_loop().call_soon_threadsafe(self._deliver)
        except RuntimeError:  # its loop has closed
            self._futures.clear()

    def _deliver(self) -> None:
        self._loop_is_told = False
        while self._futures:
            _wake(self._futures.popleft())


class _Turnstile:
    def __init__(self) -> None:
        self._entered = 0  # in this pass of the loop, and left over from earlier ones
        self._waiting: deque[asyncio.Future[None]] = deque()

    def enter(self, loop: asyncio.AbstractEventLoop) -> "asyncio.Future[None] | None":
        if not self._entered:
            loop.call_soon(self._next_pass, loop)
        self._entered += 1
        if self._entered <= CALLS_A_PASS:
            return None
        self._waiting.append(loop.create_future())
        return self._waiting[-1]

    def _next_pass(self, loop: asyncio.AbstractEventLoop) -> None:
        self._entered = len(self._waiting)
        if self._waiting:
            loop.call_soon(self._next_pass, loop)
        for _ in range(min(CALLS_A_PASS, len(self._waiting))):
            _wake(self._waiting.popleft())


_turnstiles: WeakKeyDictionary[asyncio.AbstractEventLoop, _Turnstile] = WeakKeyDictionary()
_mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = WeakKeyDictionary()


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


async def _sleep_in_trio(seconds: float, wakeup: Wakeup) -> None:
    import trio

    woken = trio.Event()
    token = trio.lowlevel.current_trio_token()

    def wake() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(woken.set)

    wakeup.callback = wake
    if not wakeup.is_set:
        with trio.move_on_after(seconds):
            await woken.wait()
