"""The adapter for requests. It is imported only by a program that has imported requests."""

import requests  # noqa: F401 (first, since `install` answers that import by importing from here)
