"""Running a flow: once for threads, and once for asyncio and trio.

A driver sleeps and runs slow work itself. It hands every other step to `perform`, which a client's
adapter supplies.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from . import event_loops
from .clock import Clock
from .steps import Flow, Pause, Step, Work
from .threads import Bell

T = TypeVar("T")


def no_io(step: Step) -> Any:
    """The `perform` of a flow that only waits."""
    raise AssertionError(step)


def drive(flow: Flow[T], clock: Clock, perform: Callable[[Step], object] = no_io) -> T:
    result: object
    try:
        step = next(flow)
        while True:
            try:
                if isinstance(step, Pause):
                    _pause(step, clock)
                    result = None
                elif isinstance(step, Work):
                    result = step.task()
                else:
                    result = perform(step)
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        flow.close()


async def drive_async(
    flow: Flow[T], clock: Clock, perform: Callable[[Step], Awaitable[Any]] = no_io
) -> T:
    result: object
    try:
        step = next(flow)
        while True:
            try:
                if isinstance(step, Pause):
                    await event_loops.sleep(_real_seconds(step, clock), step.wakeup)
                    result = None
                elif isinstance(step, Work):
                    result = await event_loops.in_thread(step.task)
                else:
                    result = await perform(step)
            except BaseException as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        flow.close()


def _pause(pause: Pause, clock: Clock) -> None:
    if pause.wakeup is None:
        time.sleep(_real_seconds(pause, clock))
        return
    bell = Bell()
    pause.wakeup.callback = bell.ring
    if not pause.wakeup.is_set:
        bell.wait(_real_seconds(pause, clock))


def _real_seconds(pause: Pause, clock: Clock) -> float:
    return pause.seconds if pause.on_others else clock.real_wait(pause.seconds)
