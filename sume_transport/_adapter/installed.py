"""The guard of every client that has none of its own, while `install` is in force."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._calls.guard import Guard

guard: "Guard | None" = None
lock = threading.RLock()  # held while a client library is patched or restored
