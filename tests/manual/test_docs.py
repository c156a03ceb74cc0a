"""The docs' code runs, and their links lead somewhere."""

import re

import pytest

from sume_transport._settings import Options

from ..support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_runs_and_its_named_job_is_bought_once(sandbox, scripts):
    one_line, example = python_in("README.md")
    sandbox.poll_after = 0
    for _ in range(2):
        shown = scripts.run_plain(example + one_line).stdout
        assert sandbox.ledger[1].artifact_id in shown
    assert sandbox.charges == 2 + 1


def test_the_readme_reports_a_failed_job(sandbox, scripts):
    sandbox.poll_after = 0
    sandbox.fail_next("queue", recovers_after=0)  # the first job, which completes
    sandbox.fail_next("validation")
    assert "fix_input req_" in scripts.run_plain(python_in("README.md")[1]).stdout


def test_the_testing_page_runs(pytester):
    example, conftest = python_in("docs/testing.md")
    pytester.makeconftest(conftest)
    pytester.makepyfile(example)
    pytester.runpytest_subprocess(timeout=60).assert_outcomes(passed=1)


def test_every_setting_is_on_the_settings_page():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Options.__annotations__ if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
