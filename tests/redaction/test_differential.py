"""An application with no secrets cannot tell whether redaction is on."""

import json
import re

import pytest

# The one difference: if a formatter raises, the traceback that `logging` prints passes through us.
OUR_FRAME = re.compile(r'  File ".+/_redaction/hooks.py", .+\n(?:    .+\n)+')


@pytest.mark.slow
def test_the_same_bytes_and_the_same_side_effects_with_us_and_without(scripts):
    runs = [scripts.python("-m", "tests.redaction.ordinary_app", on) for on in ("on", "off")]
    ours, bare = (json.loads(run.stdout) for run in runs)

    assert ours["effects"] == bare["effects"]
    assert len(bare["written"]) == 9
    for name, text in bare["written"].items():
        assert ours["written"][name].splitlines(True) == text.splitlines(True), name
    assert OUR_FRAME.sub("", runs[0].stderr) == runs[1].stderr

    assert "SQL" not in ours["effects"]
    assert ours["effects"]["the real exception"] == 1
    assert "the whole body" in ours["written"]["plain"]
    assert ours["written"]["quiet"] == "listing\nprinting\nLogsItself()\n"
    assert "Exception in thread worker" in runs[0].stderr
