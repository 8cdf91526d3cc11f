"""The site's own settings and extensions, on a manual of two pages. `make docs` builds the real one."""

import re
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.processes import run

pytestmark = pytest.mark.backend
DOCS = Path(__file__).parents[1] / "docs"
README = """# Front

See the [examples](examples).

## Manual

### First steps

| Page | Topic |
| --- | --- |
| [A guide](docs/part/guide.md) | All of it |
"""
GUIDE = """# Guide

[A script](../../examples/jobs/job.py), [the list](../../README.md#first-steps) and [below](#the-fit-call).

## The `fit` call

```{eval-rst}
.. autofunction:: sample.fit
```
"""
SAMPLE = '''def fit(data):
    """Trains.

    Args:
        data: A loader.

    Returns:
        The history: a list.
    """
'''
FILES = {
    "README.md": README,
    "docs/index.md": "",
    "docs/part/guide.md": GUIDE,
    "examples/jobs/job.py": "print('<script>')\n",
    "src/sample.py": SAMPLE,
}


def build(folder, files):
    pytest.importorskip("sphinx")
    shutil.copytree(DOCS / "_ext", folder / "docs/_ext")
    shutil.copy(DOCS / "conf.py", folder / "docs")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "docs", "site"]
    return run(command, cwd=folder, check=False)


def test_every_link_leads_somewhere_and_nothing_is_fetched(tmp_path):
    built = build(tmp_path, FILES)
    assert built.returncode == 0, built.stderr
    for page in (tmp_path / "site").rglob("*.html"):
        for tag, address in re.findall(r'<(\w+) [^>]*?(?:href|src)="([^"]*)"', page.read_text(encoding="utf-8")):
            parts = urlsplit(address)
            if parts.netloc:
                assert tag == "a"
            else:
                target = (page.parent / parts.path if parts.path else page).read_text(encoding="utf-8")
                assert not parts.fragment or f'id="{parts.fragment}"' in target, (page, address)
    guide = (tmp_path / "site/part/guide.html").read_text(encoding="utf-8")
    assert 'href="../files/examples/jobs/job.py.html"' in guide and "The history: a list." in guide
    assert "&lt;script&gt;" in (tmp_path / "site/files/examples/jobs/job.py.html").read_text(encoding="utf-8")


def test_each_kind_of_fault_is_reported_and_fails_the_build(tmp_path):
    faults = "[a](gone.md) [b](../../README.md#no-heading) [c](../../examples/gone.py) [d](#no-part)"
    files = {
        "docs/unlisted.md": "# Unlisted\n",
        "docs/part/guide.md": GUIDE.replace("sample.fit", "sample.fit\n.. autofunction:: sample.bare") + faults,
        "src/sample.py": SAMPLE.replace("(data)", "(loader)").replace("Trains", "`Trains") + "def bare(): pass\n",
    }
    built = build(tmp_path, FILES | files)
    links = ["gone.md", "no-heading", "gone.py", "no-part", "unlisted.md"]
    docstrings = ["does not take: data", "sample.bare has no docstring", "without end-string"]
    assert built.returncode == 1
    assert [words for words in links + docstrings if words not in built.stderr] == [], built.stderr
