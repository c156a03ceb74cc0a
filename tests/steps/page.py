"""The programs in docs/recipes.md, each of which starts with its file's name."""

import re

from ..support import ROOT

_TEXT = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^```python\n# (\w+\.py)\n(.*?)^```", _TEXT, re.DOTALL | re.MULTILINE))


def write_files(folder):
    for name, code in FILES.items():
        (folder / name).write_text(code, encoding="utf-8")
