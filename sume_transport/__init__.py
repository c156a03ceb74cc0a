"""One line makes an httpx client safe for Sume."""

from ._report.errors import JournalError
from ._report.redaction import redact
from ._sume.advice import next_step

__all__ = ["JournalError", "next_step", "redact"]
