"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import inspect
import linecache
import pkgutil
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import abreast

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
RECIPES = sorted(DOCS.glob("recipes/*.md"))


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("where", ["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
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
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text(encoding="utf-8").partition("\n## Manual\n")[2]
    assert [name for name in map(name_of, PAGES[1:]) if f"(docs/{name})" not in manual] == ["index.md"]


@pytest.mark.parametrize("page", RECIPES, ids=name_of)
def test_a_recipe_quotes_its_script_as_it_is(page):
    path = re.search(r"^python (examples/\w+\.py)$", page.read_text(encoding="utf-8"), re.MULTILINE)[1]
    script, quotes = (ROOT / path).read_text(encoding="utf-8"), blocks(page, "py")
    assert quotes
    for quote in quotes:
        assert any(f"\n{textwrap.indent(quote, '    ' * depth)}" in script for depth in range(4)), quote


def public_names():
    """Each exported name in full, such as `abreast.data.Tokens`."""
    packages = [f"abreast.{name}" for name in abreast.__all__ if inspect.ismodule(getattr(abreast, name))]
    names = {f"{package}.{name}" for package in ["abreast", *packages] for name in sys.modules[package].__all__}
    return names - {*packages, "abreast.__version__"} | {"abreast.comm.Transport"}


def test_the_interface_page_names_all_that_is_public():
    text = (DOCS / "interface.md").read_text(encoding="utf-8")
    names = [name.rpartition(".")[2] for name in public_names()] + list(inspect.signature(abreast.Trainer).parameters)
    assert [name for name in names if not re.search(rf"`(abreast\.)?{name}\b", text)] == []


def reference():
    """Each name in the reference, with the members that it lists."""
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("reference/*.md"))
    entries = re.findall(r"^\.\. auto\w+:: ([\w.]+).*\n(?:   :members: (.*(?:\n      .*)*))?", text, re.MULTILINE)
    return {name: re.findall(r"\w+", members) for name, members in entries}


def written_pages():
    """The pages that say what is public. The architecture's page names internals."""
    pages = (page for page in PAGES if page.name != "architecture.md" and page.parent.name != "reference")
    return "".join(page.read_text(encoding="utf-8") for page in pages)


def test_the_reference_has_every_public_name_and_no_other():
    returned = "abreast.lightning.trainer.LightningTrainer"  # by from_lightning; users never import it
    assert set(reference()) == {*public_names(), returned}


def test_the_reference_has_no_member_that_the_manual_does_not_name():
    manual = written_pages()
    listed = [(name, member) for name, members in reference().items() for member in members]
    assert len(listed) > 80
    named = {*re.findall(r"(?:`|\.|def )(\w+)(?=[`(])", manual), *re.findall(r"\bon_\w+", manual)}
    assert [(name, member) for name, member in listed if member not in named] == []


@pytest.mark.parametrize("name", ["Trainer", "Engine", "Run", "World", "History", "callbacks.Callback"])
def test_the_reference_has_every_member_that_the_manual_uses(name):
    """The manual calls a Trainer `trainer`, and so on. A callback's events are known by their prefix."""
    kind = pkgutil.resolve_name(f"abreast.{name}")
    pattern = r"\b(on_\w+)" if name == "callbacks.Callback" else rf"\b{name.lower()}\.(\w+)"
    used = set(re.findall(pattern, written_pages())) & set(vars(kind))
    described = re.findall(r"^ +(\w+): ", kind.__doc__.partition("Attributes:")[2], re.MULTILINE)
    assert used and used - {*reference()[f"abreast.{name}"], *described} == set()
