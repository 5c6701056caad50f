"""The code in the README, the docs and the docstrings runs, and prints the documented output."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch_geometric.data import Data

import pyg_fair_impute
from docs import build_api
from pyg_fair_impute.constraints.registry import PROJECTIONS

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
SOURCES = {
    module.name: Path(importlib.util.find_spec(module.name).origin).read_text(encoding="utf-8")
    for module in pkgutil.walk_packages(pyg_fair_impute.__path__, "pyg_fair_impute.")
}


@pytest.fixture
def prepare_working_directory(request, tmp_path, monkeypatch):
    """Change to an empty directory. Return a function that adds data/ if some code uses it."""
    monkeypatch.chdir(tmp_path)

    def copy_datasets_if_used(code):
        if '"data"' in code:
            raw_only = shutil.ignore_patterns("processed")
            shutil.copytree(request.getfixturevalue("data_root"), "data", ignore=raw_only)

    return copy_datasets_if_used


def extract_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", list(filter(extract_code_blocks, PAGES)), ids=lambda page: page.name
)
@pytest.mark.slow
def test_page_code_runs_and_prints_the_documented_output(page, prepare_working_directory, capsys):
    """A comment on a line of its own, straight after a call of print, is that call's output."""
    code = "\n".join(extract_code_blocks(page))
    prepare_working_directory(code)
    with patch.dict(PROJECTIONS):  # The recipe for a correction registers one.
        exec(compile(code, page.name, "exec"), {})
    printed = capsys.readouterr().out
    for comments in re.findall(r"^ *print\(.*\)\n((?:# .*\n)+)", code, re.M):
        assert re.sub(r"^# ", "", comments, flags=re.M) in printed


@pytest.mark.parametrize(
    "page", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
        ]


@pytest.mark.parametrize("name", [name for name, source in SOURCES.items() if ">>> " in source])
def test_docstring_examples_pass(name, prepare_working_directory):
    prepare_working_directory(SOURCES[name])
    extra_globals = {"torch": torch, "Data": Data}
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs=extra_globals)
    assert attempted
    assert not failed


def test_api_reference_is_current():
    assert build_api.PAGE.read_text(encoding="utf-8") == build_api.build_page(), "run make docs"


def test_demo_prints_a_risk_equal_to_epsilon(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo.py", "--epsilon", "0.01"])
    runpy.run_path(str(REPOSITORY_ROOT / "examples/demo.py"), run_name="__main__")
    rows = re.findall(r"^\w+ +[\d.]+ +([\d.]+) +[\d.]+ +([\d.]+)", capsys.readouterr().out, re.M)
    assert len(rows) >= 4
    assert all(float(unconstrained) > 0.01 == float(fair) for unconstrained, fair in rows)
