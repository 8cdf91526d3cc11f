"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import importlib
import inspect
import linecache
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import abreast

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("where", ["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    torch.manual_seed(0)
    for number, block in enumerate(blocks(page), 1):
        name = f"<{page.name}, block {number}>"
        monkeypatch.setitem(linecache.cache, name, (len(block), None, block.splitlines(keepends=True), name))
        exec(compile(block, name, "exec"), vars(script))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_interface_page_names_all_that_is_public():
    text = (ROOT / "docs/interface.md").read_text(encoding="utf-8")
    packages = [name for name in abreast.__all__ if inspect.ismodule(getattr(abreast, name))]
    names = [name for package in packages for name in importlib.import_module(f"abreast.{package}").__all__]
    names += [name for name in abreast.__all__ if not name.startswith("_")]
    names += inspect.signature(abreast.Trainer).parameters
    assert [name for name in names if not re.search(rf"`(abreast\.)?{name}\b", text)] == []
