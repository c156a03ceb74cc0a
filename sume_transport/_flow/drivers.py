"""Running a flow: once for threads, and once for asyncio and trio.

anyio is imported on first use, so that a program with no event loop never pays for it.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from .clock import Clock
from .steps import Flow, Pause, Step, Work

T = TypeVar("T")

WORKER_THREADS = 4  # for each event loop; the journal serves one at a time anyway


def drive(flow: Flow[T], clock: Clock, perform: Callable[[Step], object]) -> T:
    result: object
    try:
        step = next(flow)
        while True:
            try:
                if isinstance(step, Pause):
                    _pause(step, clock)
                    result = None
                else:
                    result = step.task() if isinstance(step, Work) else perform(step)
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        flow.close()


async def drive_async(flow: Flow[T], clock: Clock, perform: Callable[[Step], Awaitable[Any]]) -> T:
    result: object
    try:
        step = next(flow)
        while True:
            try:
                if isinstance(step, Pause):
                    await _pause_async(step, clock)
                    result = None
                else:
                    result = await (_work_async(step) if isinstance(step, Work) else perform(step))
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        flow.close()


def _pause(pause: Pause, clock: Clock) -> None:
    if pause.bell is None:
        time.sleep(_real_seconds(pause, clock))
        return
    rung = threading.Event()
    pause.bell.wake = rung.set
    if not pause.bell.rung:
        rung.wait(_real_seconds(pause, clock))


async def _pause_async(pause: Pause, clock: Clock) -> None:
    import anyio

    if pause.bell is None:
        await anyio.sleep(_real_seconds(pause, clock))
        return
    rung = anyio.Event()
    pause.bell.wake = _from_any_thread(rung.set)
    if not pause.bell.rung:
        with anyio.move_on_after(_real_seconds(pause, clock)):
            await rung.wait()


def _real_seconds(pause: Pause, clock: Clock) -> float:
    return pause.seconds if pause.on_others else clock.real_wait(pause.seconds)


def _from_any_thread(callback: Callable[[], object]) -> Callable[[], None]:
    soon: Callable[[Callable[[], object]], object]
    try:
        soon = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        import trio

        soon = trio.lowlevel.current_trio_token().run_sync_soon

    def call() -> None:
        with suppress(RuntimeError):  # its loop has closed
            soon(callback)

    return call


async def _work_async(work: Work) -> Any:
    import anyio.to_thread

    limiters = _limiter_of_each_loop()  # our own, so that a slow journal starves no one else
    if limiters.get(None) is None:
        limiters.set(anyio.CapacityLimiter(WORKER_THREADS))
    with anyio.CancelScope(shield=True):  # a cancelled call must still put its key in order
        return await anyio.to_thread.run_sync(work.task, limiter=limiters.get())


@cache
def _limiter_of_each_loop() -> Any:
    import anyio.lowlevel

    return anyio.lowlevel.RunVar("sume_transport.limiter")
