"""How a submit was made, so that `wait` can make its polls the same way."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

SUBMITTED = "sume.submitted"  # a response's extension


class Submitted:
    def __init__(self, client: Any, options: Mapping[str, Any]) -> None:
        """`options` are the arguments of the call that its request does not show."""
        self.client = weakref.ref(client)
        self.options = options
        self._clients_headers = client.headers.copy()
        self._clients_params = copy.copy(client.params)
        self._had_cookies = bool(client.cookies)

    def headers_inherited_by(self, request: Any) -> set[str]:
        """The headers that came from the client, which may have changed them by the next poll."""
        own, sent = self._clients_headers, request.headers
        names = {name.lower() for name, value in own.items() if sent.get(name) == value}
        return names | {"cookie"} if self._had_cookies else names

    def params_inherited_by(self, request: Any) -> set[str]:
        """Likewise, the parameters of its query."""
        own = params_of("?" + urlencode(dict(self._clients_params or {}), doseq=True))
        sent = params_of(request.url)
        return {name for name, values in sent.items() if own.get(name, [])[:1] == values[:1]}


def params_of(url: object) -> dict[str, list[str]]:
    """Not a list of pairs, to which requests would not add its session's parameters."""
    return parse_qs(urlsplit(str(url)).query, keep_blank_values=True)
