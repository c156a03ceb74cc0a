"""The logger that all our messages go to."""

import logging

logger = logging.getLogger("sume_transport")
