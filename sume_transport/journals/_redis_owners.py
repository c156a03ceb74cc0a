"""Who is alive among the users of one Redis.

Each process subscribes to a channel of its own, and Redis drops the subscription when the
connection closes, however the process ends. A lease would have to be waited out.
"""

import secrets
import threading
import time
from typing import Any

from ._fork import ForkLock
from ._redis_link import FAILURES, TIMEOUT_SECONDS, Link
from ._redis_scripts import CHANNEL, PRESENCE

GRACE_SECONDS = 0.25  # for a living owner whose connection dropped to subscribe again
RESTART_SECONDS = 3  # the same after Redis starts; it counts whole seconds, so two at the least
VERDICT_SECONDS = 5.0  # for which an owner found dead gets no second grace
PING_SECONDS = 1.0  # shorter than a restart's grace, since a reboot closes no connection
RECONNECT_SECONDS = 0.05
POLL_SECONDS = 0.02


class RedisOwners:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._name = secrets.token_hex(8)
        self._subscription: Any = None  # the connection, once this process has needed a name
        self._problem = "no reply"  # why the subscription last failed
        self._found_dead: dict[str, float] = {}
        self._lock = ForkLock(in_child=self._start_afresh)

    def me(self) -> str:
        """This process's name, once everyone can see that it is alive."""
        give_up = time.monotonic() + TIMEOUT_SECONDS
        while not self._presence(self._name)[0]:
            if time.monotonic() > give_up:
                raise self._link.refusal(f"subscribing to {CHANNEL}* failed: {self._problem}")
            self._keep_subscribed()
            time.sleep(POLL_SECONDS)
        return self._name

    def alive(self, owner: str) -> bool:
        start = time.monotonic()
        recent = start - VERDICT_SECONDS
        while True:
            waited = time.monotonic() - start
            subscribed, uptime = self._presence(owner)
            if subscribed or owner == self._name:
                self._found_dead.pop(owner, None)
                return True
            if uptime < RESTART_SECONDS:
                if waited >= RESTART_SECONDS:  # only if the server's clock was set back
                    return False
            elif self._found_dead.get(owner, recent) > recent:
                return False
            elif waited >= GRACE_SECONDS:
                verdicts = self._found_dead.copy() | {owner: time.monotonic()}
                self._found_dead = {name: at for name, at in verdicts.items() if at > recent}
                return False
            time.sleep(POLL_SECONDS)

    def _presence(self, owner: str) -> tuple[int, int]:
        subscribers, uptime = self._link.evaluate(PRESENCE, owner)
        return subscribers, uptime

    def _keep_subscribed(self) -> None:
        if self._subscription:
            return
        with self._lock:
            if not self._subscription:
                connection = self._link.new_connection()
                threading.Thread(
                    target=self._subscribe_for_life,
                    args=[connection],
                    name="sume-transport-journal",
                    daemon=True,
                ).start()
                self._subscription = connection

    def _subscribe_for_life(self, connection: Any) -> None:
        while True:
            try:
                with self._lock:  # a child forked meanwhile would get a socket that it cannot close
                    connection.connect()
                connection.send_command("SUBSCRIBE", CHANNEL + self._name)
                while True:
                    connection.read_response()
                    if not connection.can_read(PING_SECONDS):
                        connection.send_command("PING")
            except FAILURES as error:
                self._problem = str(error)
                connection.disconnect()
                time.sleep(RECONNECT_SECONDS)

    def _start_afresh(self) -> None:
        """For a forked child, whose copy of the socket would keep a dead parent looking alive."""
        if self._subscription:
            self._subscription.disconnect()  # in a child, redis-py closes without shutting down
        self._subscription = None
        self._name = secrets.token_hex(8)
