"""Installed outside the checkout, the library trains."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import run, write_script

ROOT = Path(__file__).parents[1]
SCRIPT = """
import pathlib, sys, torch, abreast
from abreast.cli import main

home = pathlib.Path(abreast.__file__).parent
assert home.parent == pathlib.Path(sys.argv[1]) and (home / "py.typed").exists()
model = torch.nn.Linear(2, 1)
trainer = abreast.Trainer(
    model, torch.optim.SGD(model.parameters(), lr=0.1), lambda m, x: m(x).square().mean(), devices=2, run_dir="run"
)
history = trainer.fit([torch.ones(4, 2)], epochs=5)
assert history[-1]["loss"] < history[0]["loss"] / 100
assert main(["report", "run"]) == 0
"""


@pytest.mark.backend
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_on_two_processes(source, tmp_path):
    def pip(*arguments):
        command = [sys.executable, "-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation", "--no-index"]
        subprocess.run(command, check=True, timeout=120)

    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("this copy of the source is not a git repository")
    site = tmp_path / "site"
    pip("install", next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}", "--target", site)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", SCRIPT, site], cwd=tmp_path, env=environment, check=True, timeout=120)
    assert list(tmp_path.glob("**/*.html"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel installed. It needs no pip, which uv's environments lack: the wheel is pure Python."""
    folder = tmp_path_factory.mktemp("wheel")
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder], cwd=ROOT)
    with zipfile.ZipFile(next(folder.glob("*-py3-none-any.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


STRATEGIES = ["fsdp", "torch-ddp", "ddp"]
WITH_EACH_STRATEGY = """
import contextlib, functools, os, pathlib, sys, torch, abreast

site, example, *strategies = sys.argv[1:]
assert pathlib.Path(abreast.__file__).parents[1] == pathlib.Path(site)
trainer_class, folder = abreast.Trainer, pathlib.Path.cwd()
for strategy in strategies:
    (folder / strategy).mkdir()
    os.chdir(folder / strategy)
    torch.manual_seed(0)
    abreast.Trainer = functools.partial(trainer_class, strategy=strategy)
    with open("printed", "w", encoding="utf-8") as file:
        with contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
            exec(compile(pathlib.Path(example).read_text(encoding="utf-8"), example, "exec"))
        print("accuracy:", (model(x).argmax(1) == x[:, :3].argmax(1)).float().mean().item(), file=file)
"""


@pytest.fixture(scope="module")
def first_example(site, tmp_path_factory):
    """A folder for each strategy, with what the example printed. One script runs all, to share its imports."""
    folder, readme = tmp_path_factory.mktemp("example"), (ROOT / "README.md").read_text(encoding="utf-8")
    source = re.search(r"^```python\n(.*?)^```$", readme, re.MULTILINE | re.DOTALL)[1]
    example = write_script(folder, source, "first.py")
    command = [sys.executable, write_script(folder, WITH_EACH_STRATEGY), site, example, *STRATEGIES]
    run(command, cwd=folder, env={"PYTHONPATH": site}, timeout=220)
    return folder


@pytest.mark.backend
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_readmes_first_example_trains_from_the_wheel(strategy, first_example):
    printed = (first_example / strategy / "printed").read_text(encoding="utf-8")
    assert f"2 processes on cpu, strategy {strategy}" in printed
    assert float(printed.rpartition("accuracy:")[2]) > 0.9  # a third by chance
