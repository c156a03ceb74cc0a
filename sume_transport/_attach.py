"""`enable` and `install`, for whichever client library."""

from ._httpx.attach import enable, install, uninstall

__all__ = ["enable", "install", "uninstall"]
