from sume_transport import _process as process

from ..support import skip


def pass_days(days):
    """Skip ahead, and have the journal clear away what has expired, as it does now and then."""
    skip(days * 24 * 3600)
    process.current().journal._tidy(now=process.current().clock.now())
