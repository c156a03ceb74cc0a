"""The docs' code runs, and their links lead somewhere."""

import inspect
import math
import re
import subprocess
import sys

import pytest

import sume_transport
from sume_transport import journals, testing
from sume_transport._settings import Options

from ..support import ROOT, until

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def readme(sandbox, scripts, tmp_path, monkeypatch):
    """Runs the README's example on two photos, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in ("cat", "dog"):
        (tmp_path / "photos" / f"{name}.png").write_text(name)
    sandbox.poll_after = 0
    one_line, example = python_in("README.md")
    return lambda: scripts.run_plain(example + one_line).stdout


def test_the_readmes_rerun_is_free(sandbox, readme, tmp_path):
    assert readme() == readme() == ""
    assert sorted(video.name for video in tmp_path.glob("videos/*")) == ["cat.mp4", "dog.mp4"]
    assert sandbox.charges == 2


def test_the_readme_reports_a_failed_job(sandbox, readme):
    sandbox.fail_next("validation")
    assert "cat.png fix_input req_" in readme()


def test_the_tutorial_prints_what_its_page_shows(sandbox, scripts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text()
    shown = re.findall(r"^\$ python film.py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    [program] = python_in("docs/tutorial.md")
    sandbox.poll_after, sandbox.job_seconds = 0, math.inf

    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=scripts.environment) as first:
        try:
            until(lambda: len(sandbox.ledger) == 1)
            sandbox.finish(sandbox.ledger[0].id)
            until(lambda: len(sandbox.ledger) == 2)
        finally:
            first.kill()
    sandbox.job_seconds = 0
    sandbox.finish()

    printed = [scripts.run_plain(program).stdout]
    program = program.replace("a lighthouse", "a lighthouse at night")
    printed.append(scripts.run_plain(program).stdout)
    assert (
        scripts.python("-m", "sume_transport", "redo", "film/s02").stdout.splitlines()[-1] in page
    )
    printed += [scripts.run_plain(program).stdout for _ in range(2)]

    assert printed == shown
    assert sandbox.charges == 5


@pytest.mark.parametrize("module", [sume_transport, journals, testing], ids=lambda m: m.__name__)
def test_every_public_name_is_in_the_reference_and_has_a_docstring(module):
    words = re.findall(r"\w+", (ROOT / "docs/reference.md").read_text())
    assert [name for name in module.__all__ if name not in words] == []
    named = [getattr(module, name) for name in module.__all__ if name not in ("State", "Swap")]
    assert [each for each in named if not each.__doc__ or each.__doc__.endswith(")")] == []


def test_the_testing_page_runs(pytester):
    example, conftest = python_in("docs/testing.md")
    pytester.makeconftest(conftest)
    pytester.makepyfile(example)
    pytester.runpytest_subprocess(timeout=60).assert_outcomes(passed=1)


def test_the_references_signatures_are_the_real_ones():
    page = (ROOT / "docs/reference.md").read_text()
    written = dict(re.findall(r"^\| `(\w+)(\(.*?\))`", page, re.MULTILINE))
    assert len(written) > 15
    for name, signature in written.items():
        real = inspect.signature(getattr(sume_transport, name)).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in real])
        assert signature == str(bare).replace("Ellipsis", "...")


def test_every_setting_is_in_the_reference():
    page = (ROOT / "docs/reference.md").read_text()
    assert [name for name in Options.__annotations__ if f"`{name}`" not in page] == []


def test_every_type_on_the_architecture_page_exists():
    source = "".join(file.read_text() for file in ROOT.glob("sume_transport/**/*.py"))
    defined = re.findall(r"^(?:class )?([A-Z]\w+)", source, re.MULTILINE)
    named = re.findall(r"`([A-Z]\w+)`", (ROOT / "docs/maintainers/architecture.md").read_text())
    assert named
    assert [name for name in named if name not in defined] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
