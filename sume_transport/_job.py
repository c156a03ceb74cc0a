"""A job, as `wait`, `run` and `read_webhook` give it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self

from . import _errors
from ._sume.replies import JobView


@dataclass(frozen=True, slots=True)
class Job:
    """A job that has ended.

    Attributes:
        id: Sume's id for it, or None for a result that came with no job.
        status: "completed" from `wait` and `run`. A webhook may also say "failed" or "canceled",
            or "unknown" for an event of another kind.
        raw: Sume's own record, or the webhook's body. The repr leaves it out, for it has the
            prompt and the links.
        replayed: Whether an earlier request made it, which may be this call's own first attempt.
        usd: What Sume kept for it, or else what it reserved. None if Sume has not said.
    """

    id: str | None
    status: str
    raw: dict[str, Any] = field(default_factory=dict, repr=False)
    replayed: bool = False
    usd: Decimal | None = None
    _ids: Mapping[str, str | None] = field(default_factory=dict, repr=False, compare=False)

    @property
    def artifacts(self) -> list[dict[str, Any]]:
        """Its files, each a dict with a `url`. The main one is first, wherever Sume lists it."""
        return self._view.artifacts

    @property
    def error(self) -> dict[str, Any] | None:
        """Sume's error object, if the job has failed and Sume has given one."""
        view = self._view
        return view.error if view.failed and view.error else None

    def raise_for_status(self) -> Self:
        """Return the job if it has completed.

        Raises `JobFailed` or `JobCanceled`, or `SumeError` for an end that is neither.
        """
        if self.status == "completed":
            return self
        raise _errors.bad_end(self._view, {"job_id": self.id, **self._ids})

    @property
    def _view(self) -> JobView:
        return JobView(self.id, self.status, self.raw)


def finished(view: JobView, *, replayed: bool, hold: Decimal | None) -> Job:
    """`hold` is the price that its submit was told."""
    return Job(view.id, view.status, view.raw, replayed, hold if view.usd is None else view.usd)
