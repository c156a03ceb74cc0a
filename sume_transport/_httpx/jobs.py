"""`wait` and `run`, on an httpx client."""

from collections.abc import Callable
from typing import Any

from .._adapter.jobs import ClientCalls
from .._calls.guard import Guard
from .attach import guard_of
from .errors import errors_of, is_passing, library_of


class HttpxCalls(ClientCalls):
    _content_option = "content"

    def __init__(
        self, client: Any, name: str, timeout: object, on_status: Callable[[str], object] | None
    ) -> None:
        super().__init__(client, name, timeout, on_status)
        self._library = library_of(client)
        self.errors = errors_of(self._library)

    def _guard(self, url: str) -> Guard | None:
        return guard_of(self._client, self._library.URL(url))

    def _whole_url(self, url: Any) -> str:
        whole = self._client.build_request("POST", url).url
        return str(whole) if whole.host else ""

    def _is_response(self, job: object) -> bool:
        return isinstance(job, self._library.Response)

    def _is_passing(self, error: Exception) -> bool:
        return is_passing(self._library, error)

    def _options_of(self, response: Any) -> dict[str, Any]:
        extensions = dict(response.request.extensions)
        timeout = self._library.Timeout(None, **extensions.pop("timeout", {}))
        return {**super()._options_of(response), "extensions": extensions, "timeout": timeout}
