"""Who is alive among the users of one Redis.

Each process subscribes to a channel of its own, and Redis drops the subscription when the
connection closes, however the process ends. A lease would have to be waited out.

A living process loses its subscription too, when its connection drops or the server changes. So an
absence is believed only after a grace, in which a living owner would have come back.
"""

import secrets
import threading
import time
from collections.abc import Collection, Mapping

from ._locks import ForkLock
from ._redis_link import Link
from ._redis_scripts import ABSENT, CHANNEL, SOME_OWNERS
from ._redis_url import FAILURES, TIMEOUT_SECONDS

GRACE_SECONDS = 0.25  # for a living owner whose connection dropped to subscribe again
RESTART_SECONDS = 3  # the same after Redis starts; it counts whole seconds, so two at the least
FAILOVER_SECONDS = 6.0  # the same after a promotion: a ping, and two timeouts on the old primary
VERDICT_SECONDS = 5.0  # after it was last seen absent, for which a dead owner gets no second grace
POLL_SECONDS = 0.02
MOST_WATCHED = 500  # owners that share a grace without having been asked about
# Both are well within a restart's grace. Pings are needed since a reboot closes no connection.
PING_SECONDS = 1.0
MAX_RECONNECT_SECONDS = 0.5

Ages = Mapping[str, float]  # seconds since the server "started", and since it was "promoted"


class RedisOwners:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._name = secrets.token_hex(8)
        self._subscription: Subscription | None = None
        self._found_dead: dict[str, float] = {}
        self._lock = ForkLock(in_child=self._start_afresh)

    def me(self) -> str:
        """This process's name, once everyone can see that it is alive."""
        if self._subscription and self._subscription.confirmed:
            return self._name
        give_up = time.monotonic() + TIMEOUT_SECONDS
        while self._link.run(ABSENT, [self._name])["absent"]:
            subscription = self._subscription or self._subscribe()
            if time.monotonic() > give_up:
                problem = f"subscribing to {CHANNEL}* failed: {subscription.problem}"
                raise self._link.refusal(problem)
            time.sleep(POLL_SECONDS)
        return self._name

    def living(self, owners: Collection[str]) -> set[str]:
        return set(owners) - self.confirm_dead(*self._absent(owners))

    def confirm_dead(self, absent: set[str], ages: Ages) -> set[str]:
        """Those of the absent owners that stay away for a grace, or have lately done so."""
        recent = time.monotonic() - VERDICT_SECONDS
        self._found_dead = {owner: at for owner, at in self._found_dead.items() if at > recent}
        dead = absent - {self._name}
        server_is_new = _grace(ages) > GRACE_SECONDS  # which voids earlier verdicts
        unconfirmed = dead if server_is_new else dead - self._found_dead.keys()
        if unconfirmed:
            dead = self._watch(dead) - {self._name}
        self._found_dead |= dict.fromkeys(dead, time.monotonic())
        return dead & absent

    def close(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription:
            subscription.end()

    def _watch(self, suspects: set[str]) -> set[str]:
        """Everyone who stays away for one grace, if any of the suspects does.

        Other owners are watched too, since processes often die together and are asked about singly.
        """
        absent, ages = self._absent(suspects.union(self._link.run(SOME_OWNERS, MOST_WATCHED)))
        start = time.monotonic()
        waited = 0.0
        while absent & suspects and waited < _grace(ages):
            time.sleep(POLL_SECONDS)
            waited = time.monotonic() - start
            self._link.follow_primary()  # the absent may have followed it before us
            absent, ages = self._absent(absent)
        return absent if absent & suspects else set()

    def _absent(self, owners: Collection[str]) -> tuple[set[str], Ages]:
        reply = self._link.run(ABSENT, list(owners))
        absent = set(reply["absent"])
        for present in set(owners) - absent:
            self._found_dead.pop(present, None)
        return absent, reply["ages"]

    def _subscribe(self) -> "Subscription":
        with self._lock:
            if not self._subscription:
                self._subscription = Subscription(self._link, CHANNEL + self._name, self._lock)
            return self._subscription

    def _start_afresh(self) -> None:
        if self._subscription:
            self._subscription.leave_to_parent()
        self._subscription = None
        self._name = secrets.token_hex(8)


def _grace(ages: Ages) -> float:
    """How long to watch an absence. It shortens once the server has been in place for as long."""
    if ages.get("promoted", FAILOVER_SECONDS) < FAILOVER_SECONDS:
        return FAILOVER_SECONDS
    if ages["started"] < RESTART_SECONDS:
        return RESTART_SECONDS
    return GRACE_SECONDS


class Subscription:
    """Held by a daemon thread, through dropped connections, restarts and failovers."""

    def __init__(self, link: Link, channel: str, no_fork: ForkLock) -> None:
        self.confirmed = False  # Redis has it, as far as we know
        self.problem = "no reply"  # why it last failed
        self._link = link
        self._connection = link.new_connection()
        self._channel = channel
        self._no_fork = no_fork
        self._ended = threading.Event()
        threading.Thread(target=self._hold, name="sume-transport-presence", daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def leave_to_parent(self) -> None:
        """For a forked child, whose copy of the socket would keep a dead parent looking alive."""
        self._connection.disconnect()  # in a child, redis-py closes without shutting down

    def _hold(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause):
            try:
                self._subscribe_and_listen()
            except FAILURES as error:
                self.problem = str(error)
            pause = 0.0 if self.confirmed else min(2 * pause or POLL_SECONDS, MAX_RECONNECT_SECONDS)
            self.confirmed = False
            self._connection.disconnect()

    def _subscribe_and_listen(self) -> None:
        connection = self._connection
        with self._no_fork:  # a child forked now would get a socket that it cannot find
            connection.connect()
        connection.send_command("SUBSCRIBE", self._channel)
        while not self._ended.is_set():
            connection.read_response()
            self.confirmed = True
            if connection.can_read(PING_SECONDS):
                continue
            primary = self._link.follow_primary()
            if primary and primary != (connection.host, connection.port):
                return
            connection.send_command("PING")
