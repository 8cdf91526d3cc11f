"""Installed outside the checkout, the library trains."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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
