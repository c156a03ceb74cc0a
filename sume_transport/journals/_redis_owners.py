"""Who is alive among the users of one Redis.

Each process subscribes to a channel of its own, and Redis drops the subscription when the
connection closes, however the process ends. A lease would have to be waited out.
"""

import secrets
import threading
import time
from typing import Any, NamedTuple

from ._fork import ForkLock
from ._redis_link import FAILURES, TIMEOUT_SECONDS, Link
from ._redis_scripts import CHANNEL, PRESENCE

GRACE_SECONDS = 0.25  # for a living owner whose connection dropped to subscribe again
RESTART_SECONDS = 3  # the same after Redis starts; it counts whole seconds, so two at the least
VERDICT_SECONDS = 5.0  # for which an owner found dead gets no second grace
POLL_SECONDS = 0.02
# Both are well within a restart's grace. Pings are needed since a reboot closes no connection.
PING_SECONDS = 1.0
MAX_RECONNECT_SECONDS = 0.5


class RedisOwners:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._name = secrets.token_hex(8)
        self._subscription: Subscription | None = None
        self._found_dead: dict[str, float] = {}
        self._lock = ForkLock(in_child=self._start_afresh)

    def me(self) -> str:
        """This process's name, once everyone can see that it is alive."""
        give_up = time.monotonic() + TIMEOUT_SECONDS
        while not self._presence(self._name).subscribers:
            subscription = self._subscription or self._subscribe()
            if time.monotonic() > give_up:
                raise self._link.refusal(
                    f"subscribing to {CHANNEL}* failed: {subscription.problem}"
                )
            time.sleep(POLL_SECONDS)
        return self._name

    def alive(self, owner: str) -> bool:
        """Believes an absence only once a living owner would have had time to come back."""
        start = time.monotonic()
        recent = start - VERDICT_SECONDS
        while True:
            waited = time.monotonic() - start
            subscribers, uptime = self._presence(owner)
            if subscribers or owner == self._name:
                self._found_dead.pop(owner, None)
                return True
            restarting = uptime < RESTART_SECONDS
            if not restarting and self._found_dead.get(owner, recent) > recent:
                return False
            # The grace is over when Redis has been up for long enough, or we have watched as long.
            if waited >= (RESTART_SECONDS if restarting else GRACE_SECONDS):
                verdicts = self._found_dead | {owner: time.monotonic()}
                self._found_dead = {name: at for name, at in verdicts.items() if at > recent}
                return False
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        if subscription := self._subscription:
            self._subscription = None
            subscription.end()

    def _presence(self, owner: str) -> "Presence":
        return Presence(*self._link.evaluate(PRESENCE, owner))

    def _subscribe(self) -> "Subscription":
        with self._lock:
            if not self._subscription:
                connection = self._link.new_connection()
                self._subscription = Subscription(connection, CHANNEL + self._name, self._lock)
            return self._subscription

    def _start_afresh(self) -> None:
        if self._subscription:
            self._subscription.leave_to_parent()
        self._subscription = None
        self._name = secrets.token_hex(8)


class Presence(NamedTuple):
    subscribers: int
    uptime: int  # of the server, in seconds


class Subscription:
    """Held by a daemon thread, through dropped connections and restarts."""

    def __init__(self, connection: Any, channel: str, no_fork: ForkLock) -> None:
        self.problem = "no reply"  # why it last failed
        self._connection = connection
        self._channel = channel
        self._no_fork = no_fork
        self._ended = threading.Event()
        threading.Thread(target=self._hold, name="sume-transport-journal", daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def leave_to_parent(self) -> None:
        """For a forked child, whose copy of the socket would keep a dead parent looking alive."""
        self._connection.disconnect()  # in a child, redis-py closes without shutting down

    def _hold(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause):
            pause = min(2 * pause or POLL_SECONDS, MAX_RECONNECT_SECONDS)
            try:
                with self._no_fork:  # a child forked now would get a socket that it cannot find
                    self._connection.connect()
                self._connection.send_command("SUBSCRIBE", self._channel)
                while not self._ended.is_set():
                    self._connection.read_response()
                    pause = 0.0
                    if not self._connection.can_read(PING_SECONDS):
                        self._connection.send_command("PING")
            except FAILURES as error:
                self.problem = str(error)
            self._connection.disconnect()
