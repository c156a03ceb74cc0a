"""What the sandbox remembers of each Idempotency-Key."""

import re
from typing import NamedTuple

from ._knobs import Knobs
from ._ledger import Job
from ._shapes import Answer
from ._traffic import Request

_KNOWN_TO_DEDUPE = re.compile(r"/v1/((image|video)-router/generate|sume/remix.*|models/.+/runs)")
_OUT_OF_FUNDS = ("insufficient_credits", "insufficient_funds", "api_key_spend_limit_exceeded")


_Slot = tuple[str, str | None, str]  # the account, the scope within it, and the key


class KeyUse(NamedTuple):
    request: Request
    outcome: Job | Answer
    served_at: float


class KeyMemory:
    def __init__(self, knobs: Knobs) -> None:
        self._knobs = knobs
        self._uses: dict[_Slot, KeyUse] = {}

    def recall(self, request: Request) -> KeyUse | None:
        slot = self._slot(request)
        use = self._uses.get(slot) if slot else None
        lifetime = self._knobs.readings.key_lifetime
        return use if use and request.at - use.request.at < lifetime else None

    def remember(self, request: Request, outcome: Job | Answer) -> None:
        if slot := self._slot(request):
            self._uses[slot] = KeyUse(request, outcome, request.at + self._knobs.latency)

    def remember_refusal(self, request: Request, answer: Answer) -> None:
        for_funds = answer.error.get("code") in _OUT_OF_FUNDS
        if for_funds and self._knobs.readings.remembers_402 and not self.recall(request):
            self.remember(request, answer)

    def _slot(self, request: Request) -> _Slot | None:
        """Where this request's key is filed, or None if it is ignored."""
        readings = self._knobs.readings
        honoured = readings.dedupes_all_routes or _KNOWN_TO_DEDUPE.fullmatch(request.path)
        if request.kind != "submit" or request.key is None or not honoured:
            return None
        scopes = {"account": None, "credential": request.credential, "route": request.path}
        return request.account, scopes[readings.key_scope], request.key
