"""A local stand-in for Sume, for tests that must not cost money."""

from . import faults
from ._sandbox import Readings, Sandbox

__all__ = ["Readings", "Sandbox", "faults"]
