import anyio.from_thread
import pytest


@pytest.fixture
def portal(request):
    """Blocking clients, unless a test gives "asyncio" or "trio" as a parameter."""
    if getattr(request, "param", "sync") == "sync":
        yield None
    else:
        with anyio.from_thread.start_blocking_portal(request.param) as running:
            yield running
