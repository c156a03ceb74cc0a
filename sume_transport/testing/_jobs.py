"""The sandbox's routes under /v1/jobs: reading a job, canceling it, and the list."""

import itertools
import re
from collections.abc import Iterator

from . import _shapes
from ._knobs import Knobs
from ._ledger import Job, Ledger
from ._shapes import Answer, View
from ._traffic import Request

_USUAL_LIMIT = "20"
# What each parameter of the list may be, and how to say so.
_PARAMETERS = {
    "limit": (r"100|[1-9][0-9]?", "a whole number from 1 to 100"),
    "starting_after": (r"cursor_[0-9]{1,12}", "the next_cursor of an earlier page"),
    "status": (r"queued|processing|completed|failed|canceled", "the status of a job"),
    "type": (r"\w+", "the type of a job"),
}


class JobRoutes:
    def __init__(self, knobs: Knobs, ledger: Ledger) -> None:
        self._knobs = knobs
        self._ledger = ledger

    def about(self, request: Request, view: View) -> Answer:
        job = self._ledger.find(request.job_id, request.account)
        if job is None:
            return _shapes.error("not_found")
        match request.kind, job.status:
            case "status", _:
                return _shapes.status(job, view)
            case "result", _:
                return _shapes.result(job, view)
            case "events", _:
                return _shapes.ok(_shapes.events(job))
            case "cancel", "processing":
                return _shapes.error("job_generation_already_started")
            case "cancel", "completed" | "failed":
                return _shapes.error("job_not_cancelable")
            case "cancel", "queued":
                self._ledger.move(job, "canceled", request.at)
        return _shapes.ok({"job": _shapes.record(job, view)})

    def page(self, request: Request, view: View) -> Answer:
        for name, value in request.query.items():
            if name not in _PARAMETERS:
                return _shapes.invalid(name, "Unknown parameter.")
            pattern, expected = _PARAMETERS[name]
            if not re.fullmatch(pattern, value):
                return _shapes.invalid(name, f"Expected {expected}.")

        listed = self._listed(request)
        jobs = list(itertools.islice(listed, int(request.query.get("limit", _USUAL_LIMIT))))
        rows = [_shapes.row(job, view) for job in jobs]
        if next(listed, None) is None:
            return _shapes.ok({"jobs": rows})
        return _shapes.ok({"jobs": rows, "next_cursor": f"cursor_{jobs[-1].number}"})

    def _listed(self, request: Request) -> Iterator[Job]:
        """The jobs that match, newest first. A cursor is a place in the ledger, so it is cheap."""
        entries, query = self._ledger.entries, request.query
        end = len(entries)
        if "starting_after" in query:
            end = min(end, int(query["starting_after"].removeprefix("cursor_")))
        lag = self._knobs.readings.list_lag
        for number in reversed(range(end)):
            job = entries[number]
            lagging = lag > 0 and request.at < job.created_at + lag
            if lagging or not self._ledger.find(job.id, request.account):
                continue
            if all(query[name] == getattr(job, name) for name in query.keys() & {"status", "type"}):
                yield job
