"""Takes a third off the start of each Python that a test runs, of which there are hundreds."""

import gc
import sys

# httpx imports these wherever they are installed. On most users' machines, they are not.
sys.modules.update(dict.fromkeys(["trio", "h2", "httpx._main"]))

# Imports make many objects and next to no garbage.
gc.set_threshold(100_000)
