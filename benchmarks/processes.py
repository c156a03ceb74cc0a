"""Real processes, each with its own pacing, logging, peak memory and hold on the journal."""

import multiprocessing
import time

PATIENCE = 240  # seconds; whatever takes longer is stuck

# Not "spawn": on Linux, a spawned process inherits its parent's peak memory.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.contenders"])


def in_fresh_process(function, *arguments):
    with _context.Pool(1) as pool:
        return pool.apply_async(function, arguments).get(PATIENCE)


def kill_when(condition, function, *arguments):
    """Start the function in a fresh process, and `kill -9` it as soon as the condition holds."""
    process = _context.Process(target=function, args=arguments)
    process.start()
    give_up = time.monotonic() + PATIENCE
    try:
        while not condition():
            if not process.is_alive() or time.monotonic() > give_up:
                raise RuntimeError("The process never came to the point where it is killed.")
            time.sleep(0.01)
    finally:
        process.kill()
        process.join()
