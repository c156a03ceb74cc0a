"""Waiting, on a thread or on an event loop.

Each decision in this package is written once, as an `async def` that waits only through an `IO` or
through an object that has one. With `ASYNC` it is an ordinary coroutine on asyncio or trio. With
`BLOCKING` each wait blocks the thread and nothing ever suspends, so `run_blocking` can run the
whole coroutine with no event loop.

anyio and trio are imported on first use, so that a program with no event loop never pays for them.
"""

import _thread
import asyncio
import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

CALLS_A_PASS = 64  # submits that `stagger` lets through in one pass of an asyncio loop
# An isolated subinterpreter, as `concurrent.interpreters` makes. Python 3.11 has none.
IN_SUBINTERPRETER = not getattr(_thread, "daemon_threads_allowed", lambda: True)()


class Clock:
    """Time, as an object that tests and the simulation can replace."""

    now = staticmethod(time.time)  # for what other processes will read
    monotonic = staticmethod(time.monotonic)

    def real_wait(self, seconds: float) -> float:
        """How long to block, in real seconds, for `seconds` to pass on this clock."""
        return seconds


class Wakeup:
    """Cuts a sleep short, from any thread. The sleeper sets `callback` before it sleeps."""

    __slots__ = ("callback", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self.callback: Callable[[], object] | None = None

    def set(self) -> None:
        if self.is_set:
            return
        self.is_set = True
        callback = self.callback
        if callback:
            callback()


class IO(Protocol):
    async def sleep(self, seconds: float, wakeup: Wakeup | None = None) -> None:
        """Wait for so many real seconds, or until the wakeup is set."""

    async def in_thread(self, task: Callable[[], T]) -> T:
        """Run something slow, where it holds up no event loop."""


class _Blocking:
    async def sleep(self, seconds: float, wakeup: Wakeup | None = None) -> None:
        if wakeup is None:
            time.sleep(seconds)
            return
        bell = Bell()
        wakeup.callback = bell.ring
        if not wakeup.is_set:
            bell.wait(seconds)

    async def in_thread(self, task: Callable[[], T]) -> T:
        return task()


class _Async:
    async def sleep(self, seconds: float, wakeup: Wakeup | None = None) -> None:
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

    async def in_thread(self, task: Callable[[], T]) -> T:
        import anyio.to_thread

        return await anyio.to_thread.run_sync(task)


BLOCKING: IO = _Blocking()
ASYNC: IO = _Async()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `BLOCKING`, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        coroutine.close()  # a signal's exception can come before it has begun
    raise RuntimeError("A blocking call awaited something that needs an event loop")


# Threads
#
# gevent and eventlet may patch the standard library after we are imported, as under
# `gunicorn --preload`. A lock or queue from before that blocks every greenlet of the process. So
# whatever a thread waits on is looked up, and made, just before the wait.


class Bell:
    """Ends one wait of one thread. Ringing never blocks, so a signal handler may do it.

    This is a bare lock, because a signal's exception could leave an Event's inner lock held.
    """

    __slots__ = ("_silent",)

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it has been rung already
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        """Returns whether the bell rang in time."""
        return self._silent.acquire(timeout=max(0.0, min(seconds, threading.TIMEOUT_MAX)))


def start_thread(task: Callable[[], object], name: str) -> bool:
    """Returns False if Python will not run a daemon thread, as at exit or at a limit."""
    if IN_SUBINTERPRETER or sys.is_finalizing():  # where Python 3.11's start() never returns
        return False
    try:
        threading.Thread(target=task, name=name, daemon=True).start()
    except RuntimeError as error:
        if not str(error).startswith("can't "):  # a signal handler raised it
            raise
        return False
    return True


# Time limits


class Overdue(Exception):
    """Something has used up the time that it was given."""


async def cancel_after(seconds: float, work: Callable[[], Awaitable[T]]) -> T:
    """Await the work on an event loop, or cancel it and raise `Overdue`."""
    import anyio

    with anyio.move_on_after(seconds):
        return await work()
    raise Overdue


def abandon_after(seconds: float, read: Callable[[], T]) -> T:
    """Run a blocking read, or leave it behind and raise `Overdue`.

    A socket's timeout starts afresh at each byte, so only another thread can keep to a deadline.
    The read that is left behind changes nothing, and ends at its next chunk or timeout.
    """
    endings: list[tuple[Any, BaseException | None]] = []
    ended = Bell()

    def work() -> None:
        try:
            endings.append((read(), None))
        except BaseException as error:
            endings.append((None, error))
        ended.ring()

    if not start_thread(partial(contextvars.copy_context().run, work), "sume-poll"):
        return read()
    if not ended.wait(seconds):
        raise Overdue
    [(result, error)] = endings
    if error:
        raise error
    return result  # type: ignore[no-any-return]


# Event loops


async def stagger() -> None:
    """Let only so many of an asyncio loop's tasks go on in one pass of the loop.

    A loop runs every ready task before it looks for a reply. So if thousands submit at once,
    the first would have its answer only once the last had its key. Tasks keep their order.
    """
    loop = _asyncio_loop()
    if loop:
        turnstile = _turnstiles.get(loop) or _turnstiles.setdefault(loop, _Turnstile())
        later = turnstile.enter(loop)
        if later:
            await later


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
    """Counts the tasks that `stagger` has let through, and lines up the rest."""

    def __init__(self) -> None:
        self._entered = 0  # in this pass of the loop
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
        # A newcomer must not overtake those who are woken now, and so run only in the next pass.
        self._entered = CALLS_A_PASS if self._waiting else 0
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
