"""The record of a key, and what a store must do to hold it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

FORMAT = 1  # of a stored record and of each store's layout; raise it with a migration

State = Literal[
    "sending",  # in its call
    "unanswered",  # its call ended with no final answer
    "accepted",  # has a job, and its process has not been waiting
    "waiting",  # has a job, and its process has been waiting
    "abandoned",  # wait or run ended before the job did
    "failed",  # its job failed in a way worth a retry
    "handed_off",  # its job reports to a webhook
    # An operation's record outlives its key's use; any other record is deleted instead.
    "closed",
    "refused",  # for lack of funds, an answer that the key may keep
    "unused",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One key. It holds no body, credential or link."""

    id: str
    key: str
    state: State
    fingerprint: str
    origin: str
    route: str
    machine: str
    created: float  # seconds since the epoch, as are the next two
    updated: float
    expires: float
    revision: str = ""  # new at every write
    label: str | None = None  # what `orphan` finds it by; None if it cannot be taken over
    owner: str | None = None  # the process that looks after it
    job_id: str | None = None
    request_id: str | None = None
    operation: str | None = None
    generation: int = 0
    trace: str | None = None

    def to_json(self) -> str:
        return json.dumps({name: getattr(self, name) for name in self.__slots__})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        return cls(**json.loads(text))


@runtime_checkable
class Journal(Protocol):
    """A store for records. Calls may block, and come from any thread.

    A store may drop a record once `expires` has passed, and should, to stay small.
    """

    def owner(self) -> str:
        """This process's name, which `alive` confirms to everyone until the process is gone."""

    def alive(self, owner: str) -> bool: ...

    def swap(self, old: Record | None, new: Record | None) -> bool:
        """Atomically put `new` in place of `old`, unless the stored revision is no longer old's.

        None stands for no record. A new record whose state is "sending" must be on disk on return.
        """

    def get(self, record_id: str) -> Record | None: ...

    def find(self, job_id: str) -> Record | None: ...

    def orphan(self, label: str) -> Record | None:
        """A record with this label whose owner is None or gone: the oldest of that owner's."""

    def records(self) -> Iterable[Record]: ...
