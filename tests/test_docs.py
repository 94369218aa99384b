"""The examples in the docs run, and the reference and the links are current."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import EXAMPLE, ROOT, execute, run_examples, shell

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_demos_next_commands_work(demo):
    shutil.copytree(demo[0], "fmstream-demo")
    commands = demo[1].split("Try next:")[1]
    assert "fmstream " in commands
    shell(commands)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(demo, page):
    shutil.copytree(demo[0], "fmstream-demo")
    run_examples(page)


def test_the_command_reference_is_current():
    execute([sys.executable, ROOT / "scripts/reference", "cli.md"]).check_returncode()
    assert Path("cli.md").read_text() == (ROOT / "docs/cli.md").read_text(), "run scripts/reference"


def test_links_and_flags_exist():
    reference = (ROOT / "docs/cli.md").read_text() + "--help --work --repeats --no-peers"
    reference += " --against-checkout"
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for flag in re.findall(r"[ `](--[a-z][\w-]+)", text):
            assert flag in reference, f"{page.name}: {flag}"
