"""For tests that must cost no money and no time: a local stand-in for Sume, and isolation."""

from . import faults
from ._sandbox import Sandbox, isolated
from ._state import Readings

__all__ = ["Readings", "Sandbox", "faults", "isolated"]
