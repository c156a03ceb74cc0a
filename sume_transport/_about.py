"""The name and version by which logs, traces and the command know this library."""

import logging

NAME = "sume_transport"
VERSION = "0.3.0"

logger = logging.getLogger(NAME)
