"""The examples in the docs run, and the reference and the links are current."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder / "fmstream-demo", run("demo", cwd=folder).stdout


def shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(["sh", "-ec", script], env=os.environ | {"PATH": path}).returncode


def test_the_demos_next_commands_work(demo):
    shutil.copytree(demo[0], "fmstream-demo")
    assert shell(demo[1].split("Try next:")[1]) == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(demo, page):
    shutil.copytree(demo[0], "fmstream-demo")
    names = {}
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        else:
            assert shell(code) == 0, code


def test_the_command_reference_is_current():
    subprocess.run([sys.executable, ROOT / "scripts/reference", "cli.md"], check=True)
    assert Path("cli.md").read_text() == (ROOT / "docs/cli.md").read_text(), "run scripts/reference"


def test_links_and_flags_exist():
    reference = (ROOT / "docs/cli.md").read_text() + "--help --work --repeats --no-peers"
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
        for flag in re.findall(r"[ `](--[a-z][\w-]+)", text):
            assert flag in reference, f"{page.name}: {flag}"
