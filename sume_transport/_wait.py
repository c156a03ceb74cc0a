"""`wait` and `run`, for whichever client library."""

from ._httpx.jobs import run, run_async, wait, wait_async

__all__ = ["run", "run_async", "wait", "wait_async"]
