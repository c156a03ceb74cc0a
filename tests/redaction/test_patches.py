"""The list of process-wide patches in docs/observability.md is the whole list, and no more."""

import ast
import json
import re
import sys
from collections import Counter

import pytest

from sume_transport._redaction.hooks import HOOKS

from .test_manual import PAGE, ROOT

pytestmark = pytest.mark.plain_python

ENABLE, INSTALL, COMMAND = "By `enable`", "By `install`", "By `sume-transport run`"

# `make test` does not have these, so their rows are compared with the table of hooks.
NOT_INSTALLED = ("rich.traceback", "ddtrace", "logfire")

# Python cannot list what has been registered through these, so the source is searched for them.
REGISTRIES = """os.register_at_fork atexit.register weakref.finalize sys.addaudithook sys.settrace
    sys.setprofile signal.signal os.putenv threading._register_atexit""".split()


def listed(*sections):
    """The names in the first column of these sections' tables."""
    for section in sections:
        text = PAGE.split(f"\n### {section}\n")[1].partition("\n#")[0]
        for cell in re.findall(r"^\| (`.+?) \|", text, re.MULTILINE):
            for name in re.findall("`(.+?)`", cell):
                yield from expanded(name)


def expanded(name):
    braces = re.search(r"\{(.+?)\}", name)
    if not braces:
        return [name]
    names = (name.replace(braces[0], each, 1) for each in braces[1].split(","))
    return [full for each in names for full in expanded(each)]


def assert_the_page_lists(printed, expected):
    patches = json.loads(printed)
    expected = {name for name in expected if not name.startswith(NOT_INSTALLED)}
    unlisted = [names for names in patches if expected.isdisjoint(names)]
    assert not unlisted, "add these to docs/observability.md"
    assert not expected.difference(*patches), "take these out of docs/observability.md"


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("sume_transport.enable(client, redact_logs=False)", []),
        ("sume_transport.enable(client)", [*listed(ENABLE)]),
        ("sume_transport.install()", [*listed(ENABLE, INSTALL)]),
        ("sume_transport.install(); sume_transport.uninstall()", ["sys.meta_path"]),
    ],
    ids=["redaction off", "enable", "install", "uninstall"],
)
def test_the_patches_in_a_real_process(scripts, set_up, expected):
    done = scripts.python("-m", "tests.redaction.patched_app", set_up)
    assert_the_page_lists(done.stdout, expected)


def test_the_patches_under_the_command(scripts):
    command = ["-c", "from sume_transport._cli import main; raise SystemExit(main())", "run", "--"]
    done = scripts.python(*command, sys.executable, "-m", "tests.redaction.patched_app", "pass")
    assert_the_page_lists(done.stdout, listed(ENABLE, INSTALL, COMMAND))


def test_the_patches_in_libraries_that_are_not_installed():
    hooked = {f"{module}.{path}" for module in NOT_INSTALLED for path in HOOKS[module]}
    assert hooked == {name for name in listed(ENABLE) if name.startswith(NOT_INSTALLED)}
    assert all(any(name.startswith(module) for name in listed(ENABLE)) for module in HOOKS)


def test_each_fork_exit_and_audit_hook_has_a_row():
    found = Counter()
    for file in (ROOT / "sume_transport").rglob("*.py"):
        if {"_cli", "testing"} & {*file.relative_to(ROOT).parts}:
            continue  # the command's own process, and the tools for tests
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            match node:
                case ast.Attribute() if ast.unparse(node) in REGISTRIES:
                    found[ast.unparse(node)] += 1
                case ast.ImportFrom(module=module, names=names):
                    imported = (f"{module}.{alias.name}" for alias in names)
                    found.update(name for name in imported if name in REGISTRIES)
                case ast.Subscript(ctx=ast.Store()) if ast.unparse(node.value) == "os.environ":
                    found["os.environ"] += 1
    assert found == Counter(listed("Fork, exit and audit hooks"))
