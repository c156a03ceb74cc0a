"""`wait` and `run`, on a session."""

from typing import Any

import requests

from .._adapter.jobs import ClientCalls
from .._adapter.submitted import params_of
from .._calls.guard import Guard
from .._flow.steps import Flow
from .._job import Job
from .attach import guard_of
from .errors import ERRORS, passing

SILENCE = 60.0  # seconds; requests has no timeout by default, and a sync submit takes up to 30


class SessionCalls(ClientCalls):
    errors = ERRORS
    _content_option = "data"

    def run(
        self, url: Any, resubmits: int, operation: object, options: dict[str, Any]
    ) -> Flow[Job]:
        options = {"timeout": SILENCE, **options}
        return super().run(self._whole_url(url), resubmits, operation, options)

    def _guard(self, url: str) -> Guard | None:
        return guard_of(self._client)

    def _whole_url(self, url: Any) -> str:
        """A session has no base URL, so a path goes under the one in our settings."""
        if "://" in str(url):
            return str(url)
        guard = guard_of(self._client)
        root = guard.origins.default_root if guard else "https://api.sume.com"
        return f"{root}/{str(url).lstrip('/')}"

    def _is_response(self, job: object) -> bool:
        return isinstance(job, requests.Response)

    def _is_passing(self, error: Exception) -> bool:
        return passing(error) is not None

    def _for_a_poll(self) -> dict[str, Any]:
        options = super()._for_a_poll()
        if self._url:  # requests adds `params` to a URL's own query, where httpx replaces it
            submit = requests.Request("POST", self._url, params=self._options.get("params"))
            options["params"] = params_of(submit.prepare().url)
        return {**options, "timeout": options.get("timeout") or SILENCE}
