"""Who is alive among the users of one server, be it Redis or Postgres.

Each process keeps one connection open, on which it shows its name: by a subscription in Redis, and
by an advisory lock in Postgres. The server drops that when the connection closes, however the
process ends. A lease would have to be waited out, and a quick rerun would pay again meanwhile.

A living process loses its connection too, when the network fails or the server restarts. So a
thread, the keeper, connects again at once, and others believe an absence only after a grace in
which a living owner would have come back.
"""

import math
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple, Protocol

from .._errors.kinds import JournalError
from ._locks import ForkLock

GRACE_SECONDS = 0.25  # for a living owner whose connection dropped to show itself again
RESTART_SECONDS = 3  # the same after a server starts; Redis counts whole seconds, so two at least
VERDICT_SECONDS = 5.0  # after it was last seen absent, for which a dead owner gets no second grace
APPEAR_SECONDS = 2.0  # for this process to show itself for the first time
POLL_SECONDS = 0.02
MOST_WATCHED = 500  # owners that share a grace without having been asked about
PING_SECONDS = 1.0  # well within a restart's grace, since a reboot closes no connection
# Well within the shortest grace, which is all that a process that saw no outage gives.
MAX_RECONNECT_SECONDS = 0.1


class Absence(NamedTuple):
    """Those of some owners that the server does not see at this moment."""

    owners: set[str]
    grace: float  # seconds to watch them for; more than GRACE_SECONDS while the server is new


class Beacon(Protocol):
    """The connection on which a process shows its name. Only the keeper uses it."""

    failures: tuple[type[Exception], ...]  # what its methods raise when the server is unavailable

    def connect(self) -> None: ...

    def show(self) -> None:
        """Return once the server shows our name to everyone."""

    def watch(self, seconds: float) -> bool:
        """Wait that long, or until the connection breaks, and ping. False asks for a new one."""

    def disconnect(self) -> None: ...

    def leave_to_parent(self) -> None:
        """In a forked child, close the copy of the socket and tell the server nothing.

        An open copy would keep a dead parent looking alive.
        """


class Presence(ABC):
    def __init__(self) -> None:
        self._name = _new_name()
        self._keeper: Keeper | None = None
        self._found_dead: dict[str, float] = {}  # when each was last seen absent
        self._lock = ForkLock(in_child=self._start_afresh)

    @abstractmethod
    def _absence(self, owners: Collection[str]) -> Absence:
        """Ask the server. Raises `JournalError`."""

    @abstractmethod
    def _some_owners(self, limit: int) -> Collection[str]:
        """The names of about that many owners of records, alive or not."""

    @abstractmethod
    def _new_beacon(self, name: str) -> Beacon:
        """A beacon that is not yet connected."""

    @abstractmethod
    def _cannot_appear(self, problem: str) -> JournalError:
        """The error for a server that answers, but on which our beacon keeps failing."""

    def _absence_again(self, owners: Collection[str]) -> Absence:
        """As `_absence`, during a grace, in which the owners may have moved to a new primary."""
        return self._absence(owners)

    def me(self) -> str:
        """This process's name, once everyone can see that it is alive."""
        if self._keeper and self._keeper.confirmed:
            return self._name
        deadline = time.monotonic() + APPEAR_SECONDS
        while self._absence([self._name]).owners:
            keeper = self._keeper or self._start_keeper()
            if time.monotonic() > deadline:
                raise self._cannot_appear(keeper.problem)
            time.sleep(POLL_SECONDS)
        return self._name

    def living(self, owners: Collection[str]) -> set[str]:
        if set(owners) <= {self._name}:
            return set(owners)
        absence = self._absence(owners)
        self._note_the_present(set(owners) - absence.owners)
        return set(owners) - self.confirm_dead(absence)

    def confirm_dead(self, absence: Absence) -> set[str]:
        """Those of the absent owners that stay away for a grace, or have lately done so."""
        recent = time.monotonic() - VERDICT_SECONDS
        self._found_dead = {owner: at for owner, at in self._found_dead.items() if at > recent}
        dead = absence.owners - {self._name}
        server_is_new = absence.grace > GRACE_SECONDS  # which voids earlier verdicts
        unconfirmed = dead if server_is_new else dead - self._found_dead.keys()
        if unconfirmed:
            dead = self._watch(dead) - {self._name}
        self._found_dead |= dict.fromkeys(dead, time.monotonic())
        return dead & absence.owners

    def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.end()

    def _watch(self, suspects: set[str]) -> set[str]:
        """Everyone who stays away for one grace, if any of the suspects does.

        Other owners are watched too, since processes often die together and are asked about singly.
        """
        watched = suspects.union(self._some_owners(MOST_WATCHED))
        absent, grace = self._absence(watched)
        start = time.monotonic()
        waited, least_grace = 0.0, self._grace_after_outage()
        while absent & suspects and waited < max(grace, least_grace):
            time.sleep(POLL_SECONDS)
            waited = time.monotonic() - start
            absent, grace = self._absence_again(absent)
        self._note_the_present(watched - absent)
        return absent if absent & suspects else set()

    def _grace_after_outage(self) -> float:
        """A pooler or proxy that was down has kept the others out too, though the server is old."""
        keeper = self._keeper
        return keeper.shut_out_at + RESTART_SECONDS - time.monotonic() if keeper else 0.0

    def _note_the_present(self, owners: set[str]) -> None:
        """An owner that has come back gets a new grace when it is next absent."""
        for owner in owners:
            self._found_dead.pop(owner, None)

    def _start_keeper(self) -> "Keeper":
        with self._lock:
            if not self._keeper:
                self._keeper = Keeper(self._new_beacon(self._name), self._lock)
            return self._keeper

    def _start_afresh(self) -> None:
        if self._keeper:
            self._keeper.beacon.leave_to_parent()
        self._keeper = None
        self._name = _new_name()


class Keeper:
    """A daemon thread that keeps a beacon up, through cut connections, restarts and failovers."""

    def __init__(self, beacon: Beacon, no_fork: ForkLock) -> None:
        self.beacon = beacon
        self.confirmed = False  # the server shows our name, as far as we know
        self.problem = "no reply"  # why it last failed
        self.shut_out_at = -math.inf  # when it last failed to connect
        self._no_fork = no_fork
        self._ended = threading.Event()
        threading.Thread(target=self._keep, name="sume-transport-presence", daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _keep(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause):
            try:
                self._show_and_watch()
            except self.beacon.failures as error:
                self.problem = str(error)
                if not self.confirmed:
                    self.shut_out_at = time.monotonic()
            pause = 0.0 if self.confirmed else min(2 * pause or POLL_SECONDS, MAX_RECONNECT_SECONDS)
            self.confirmed = False
            self.beacon.disconnect()

    def _show_and_watch(self) -> None:
        with self._no_fork:  # a child forked now would get a socket that it cannot find
            self.beacon.connect()
        self.beacon.show()
        self.confirmed = True
        while not self._ended.is_set() and self.beacon.watch(PING_SECONDS):
            pass


def _new_name() -> str:
    return secrets.token_hex(8)
