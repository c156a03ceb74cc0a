"""Where keys are kept. A journal stores records atomically and holds no policy."""

from ._protocol import Journal, Record, State

__all__ = ["Journal", "Record", "State"]
