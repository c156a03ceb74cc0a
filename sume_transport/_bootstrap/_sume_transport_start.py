"""Python calls `add_hook` as it starts, through `sume_transport.pth` or `sume_transport.start`.

The wheel installs this beside the package, since to import the package would slow every Python.
"""

import os
import sys


def add_hook() -> None:
    """Under `sume-transport run`, put the folder of our `sitecustomize` on the path."""
    if "SUME_TRANSPORT_COMMAND" not in os.environ:
        return
    for finder in sys.meta_path:
        spec = hasattr(finder, "find_spec") and finder.find_spec("sume_transport", None)
        if spec and spec.origin:
            sys.path.insert(0, os.path.join(os.path.dirname(spec.origin), "_bootstrap", "hook"))
            return
