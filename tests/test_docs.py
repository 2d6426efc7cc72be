"""The examples in the docs and the docstrings run, and print what they show."""

import ast
import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import tapelib as tl

pytestmark = pytest.mark.usefixtures("short_searches")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [p for p in sorted((ROOT / "tapelib").rglob("*.py")) if ">>> " in p.read_text("utf-8")]


def run(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text(encoding="utf-8")
    run("\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), page.name, {})
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: str(source.relative_to(ROOT)))
def test_docstrings(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
            # As the reference says, an example may take these two names for granted.
            run(ast.get_docstring(node) or "", getattr(node, "name", ""), {"tl": tl, "np": np})


def test_the_coverage_page_lists_the_whole_registry():
    script = runpy.run_path(str(ROOT / "docs" / "coverage_table.py"))
    lines = script["PAGE"].read_text(encoding="utf-8").splitlines()
    for module, kind, names in script["rows"]():
        [row] = [line for line in lines if line.startswith(f"| `{module}` | {kind} ")]
        assert set(names) <= set(re.findall(r"\w+", row)), "run docs/coverage_table.py"


def test_the_architecture_names_every_folder_and_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    for marker in (ROOT / "tapelib").glob("*/**/__init__.py"):
        assert f"`{marker.parent.name}`" in text
    folders = ("tapelib", "tests", "property_tests")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(file.endswith(f"/{name}") for file in files), name
