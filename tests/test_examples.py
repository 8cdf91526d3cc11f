"""Each example runs as it stands. They assert what they learned; here their last words are checked as well."""

import codecs
import json
import re
import runpy
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from tests.support.processes import Job, run_script

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def run_here(name):
    """The example's variables. Sharing this interpreter saves its imports, and those of its workers."""
    with torch.random.fork_rng(devices=[]):
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.backend
def test_the_demo_reaches_97_percent_and_leaves_nothing_to_trip_a_second_run(tmp_path):
    printed = run_script(EXAMPLES / "digits.py", cwd=tmp_path, timeout=200).stdout
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert not list(tmp_path.iterdir())


def test_the_demo_is_shorter_than_22_lines_beside_data_and_model():
    before, rest = (EXAMPLES / "digits.py").read_text().split("# Data and model")
    lines = (before + rest[rest.index("# Training") :]).splitlines()
    assert sum(1 for line in lines if line.strip() and not line.startswith(("#", '"""'))) < 22


def test_segmentation():
    assert run_here("segmentation.py")["last"]["val_iou"] > 0.8


def test_own_loop():
    assert run_here("own_loop.py")["difference"] < 1e-9


def test_our_column_of_the_exactness_table():
    from benchmarks import exactness

    found = dict(zip(exactness.CASES, exactness.distances("abreast"), strict=True))
    assert max(found.values()) < 1e-9
    assert found["Resume with shuffling and dropout"] == 0


@pytest.mark.backend
def test_the_notebook_in_a_real_kernel(tmp_path, monkeypatch):
    nbclient, nbformat, *_ = map(pytest.importorskip, ("nbclient", "nbformat", "ipykernel", "pandas", "matplotlib"))
    from ipykernel.kernelspec import write_kernel_spec
    from jupyter_client import AsyncKernelManager

    # A kernel of this very interpreter, over socket files: a free TCP port can be taken before the kernel binds it.
    write_kernel_spec(tmp_path / "kernels" / "ours")
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.chdir(tmp_path)
    kernel = AsyncKernelManager(kernel_name="ours", transport="ipc", ip="kernel")
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, kernel, timeout=200, startup_timeout=120).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "from ranks [0, 1]" in "".join(output.get("text", "") for output in outputs)


@pytest.mark.backend
@pytest.mark.timeout(900)
def test_the_lora_fine_tune_is_killed_and_resumed_on_another_count_and_peft_opens_its_export(tmp_path):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    paragraphs = [text for text in topics["assignment"].split("\n\n") if 150 < len(text) < 230]
    (tmp_path / "text.txt").write_bytes(codecs.BOM_UTF8 + "\r\n \r\n".join(["I", *paragraphs]).encode())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
    arguments = [EXAMPLES / "language_model.py", "text.txt", "--model", name, "--held-out", "1", "--tokens"]
    with Job([sys.executable, *arguments, "1e6", "--devices", "2"], cwd=tmp_path) as job:
        job.wait_for((tmp_path / "runs/lora/checkpoints/step-00000002").exists, 500)
    steps = [json.loads(line) for line in (tmp_path / "runs/lora/log.jsonl").read_text().splitlines()]
    total = max(record.get("tokens") or 0 for record in steps if record["kind"] == "step")
    printed = run_script(*arguments, str(2 * total), "--devices", "1", cwd=tmp_path, timeout=350)
    assert "Resumed from step" in printed.stdout + printed.stderr
    before, after = map(float, re.search(r"token: (\S+) before, (\S+) after", printed.stdout).groups())
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "runs/lora/adapter")
    samples = [tokenizer(" ".join(text.split()), return_tensors="pt")["input_ids"] for text in paragraphs]
    with torch.no_grad():
        losses = [model(tokens, labels=tokens).loss.item() for tokens in samples]
    assert after < before and min(abs(loss - after) for loss in losses) < 1e-3


@pytest.mark.backend
@pytest.mark.parametrize(("encoding", "message"), [("cp1252", "is not UTF-8"), ("utf-16-le", "NUL bytes")])
def test_a_text_in_another_encoding_is_refused(encoding, message, tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    (tmp_path / "text.txt").write_text("Zoë rows." if encoding == "cp1252" else "Zoe rows.", encoding=encoding)
    monkeypatch.setattr(sys, "argv", ["language_model.py", str(tmp_path / "text.txt")])
    with pytest.raises(SystemExit):
        run_here("language_model.py")
    assert message in capsys.readouterr().err
