"""How a submit was made, so that `wait` can make its polls the same way."""

import weakref
from collections.abc import Mapping
from typing import Any

SUBMITTED = "sume.submitted"  # a response's extension


class Submitted:
    def __init__(self, client: Any, options: Mapping[str, Any]) -> None:
        """`options` are the arguments of the call that its request does not show."""
        self.client = weakref.ref(client)
        self.options = options
        self._clients_headers = client.headers.copy()
        self._had_cookies = bool(client.cookies)

    def inherited_by(self, request: Any) -> set[str]:
        """The headers that came from the client, which may have changed them by the next poll."""
        own, sent = self._clients_headers, request.headers
        names = {name.lower() for name, value in own.items() if sent.get(name) == value}
        return names | {"cookie"} if self._had_cookies else names
