"""A transport behind a guard.

It must not import httpx: `install` answers that import by importing this module.
"""

from typing import Any

from .._adapter.submitted import SUBMITTED, Submitted
from .._calls import process
from .._calls.guard import Guard
from .._flow import event_loops
from .._flow.drivers import drive_async
from .exchange import admit, deliver
from .wire import Wire


class Guarded:
    """Any transport behind a guard. Cheap to make, and owns nothing."""

    def __init__(self, inner: Any, guard: Guard, client: Any = None) -> None:
        self.inner = inner
        self.guard = guard
        self._for_client = client

    def handle_request(self, request: Any) -> Any:
        inner = self.inner or self._default_inner(request, "Client")
        admitted = admit(self.guard, inner, request)
        if type(admitted) is not Wire:
            return inner.handle_request(admitted)
        response = admitted.call(self.guard, deliver)
        return self._noted(response) if admitted.target.route.paid else response

    async def handle_async_request(self, request: Any) -> Any:
        inner = self.inner or self._default_inner(request, "AsyncClient")
        admitted = admit(self.guard, inner, request)
        if type(admitted) is not Wire:
            return await inner.handle_async_request(admitted)
        if admitted.target.route.paid:
            await event_loops.stagger()
        try:
            flow = admitted.serve(self.guard)
            outcome = await drive_async(flow, process.current().clock, admitted.perform_async)
            response = deliver(outcome, request)
        except BaseException:
            await admitted.close_async()
            raise
        return self._noted(response) if admitted.target.route.paid else response

    def _noted(self, response: Any) -> Any:
        if self._for_client:
            response.extensions[SUBMITTED] = Submitted(self._for_client, {})
        return response

    def _default_inner(self, request: Any, client_class: str) -> Any:
        return self.inner
