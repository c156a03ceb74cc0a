"""Where a client library meets the rules.

`_clients` asks `origins` whether a request is Sume's, and gives `serve` a `Connection` for it.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .. import _process
from .._errors import explain
from .._keys.identity import digest
from .._redaction.logs import start_redacting
from .._redaction.text import learn_credential, printable
from .._settings import Settings
from .._sume.origins import Origins
from .._telemetry import telemetry_for
from ..journals._open import disk_will_not_last, open_journal
from .call import Call, Connection, Outcome, Watch
from .read import read
from .submit import submit

_HEADER_VALUE = re.compile(rb"[!-~]([ -~]*[!-~])?")


class Guard:
    """The settings of a client, and what is built from them."""

    def __init__(self, settings: Settings, options: Mapping[str, Any], owner: str) -> None:
        self.settings = settings = settings.updated(options)
        self.origins = Origins(settings.base_url, settings.submit_paths)
        self.journal = open_journal(settings.journal)
        self.telemetry = telemetry_for(settings.tracer_provider, settings.meter_provider)
        self._fleeting_disk = None if settings.journal else disk_will_not_last()
        if settings.redact_logs:
            start_redacting(owner)

    async def serve(
        self, connection: Connection, overrides: object, watch: Watch | None
    ) -> Outcome:
        """One whole call. `overrides` are the settings that were given for this request alone."""
        here, route = _process.current(), connection.target.route
        settings = self.settings.for_request(overrides)
        if self._fleeting_disk and route.paid and here.journal is None:
            here.warn_once(explain.fleeting_journal(self._fleeting_disk))
        is_part = watch is not None or route.transfer
        now = here.clock.monotonic
        with self.telemetry.start(route.name, now, for_caller=not watch, is_part=is_part) as trace:
            call = Call(connection, settings, self.origins, self.journal, here, trace, watch)
            outcome = await (submit(call) if route.paid else read(call))
        if watch:
            watch.outcome = outcome
        return outcome

    def warn_of_unprotected(self, origin: str, path: str) -> None:
        """For a request that has a Sume key, and that `origins` does not know."""
        prefix, under_v1, _ = path.rpartition("/v1/")
        if under_v1:
            _process.current().warn_once(explain.unprotected(origin + printable(prefix)))
        elif self.origins.root_of(origin) is None:
            _process.current().warn_once(explain.unprotected(origin))


def credential_digest(value: bytes) -> str | None:
    """What identifies the caller, the same in either header. Logs hide it from now on.

    None if no header can carry it.
    """
    secret, hashed, sendable = _read_credential(value)
    learn_credential(secret)
    return hashed if sendable else None


@lru_cache(64)
def _read_credential(value: bytes) -> tuple[str, str, bool]:
    secret = value.decode("latin-1").strip().rpartition(" ")[2]
    return secret, digest(secret), bool(_HEADER_VALUE.fullmatch(value))
