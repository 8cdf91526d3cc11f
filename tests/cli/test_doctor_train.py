"""`abreast doctor --train`."""

import os
import re

import pytest
import torch

from abreast.cli import main
from abreast.state import loading
from abreast.strategies import Strategy
from tests.support.accelerator import ACCELERATOR, ACCELERATORS
from tests.support.backends import require
from tests.support.processes import TORCHRUN, run

pytestmark = pytest.mark.backend

PRECISIONS = {"fp64", "fp32", "fp16", "fp16-master", "O3", "bf16", "bf16-master", "bf16-true"}


def table(printed):
    names, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in printed.splitlines() if line.startswith("|"))
    return [dict(zip(names, row, strict=True)) for row in rows]


def column(rows, name):
    return {row[name] for row in rows}


def test_every_precision_passes_on_two_processes(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", "--train", "--devices", "cpu,cpu", "--strategy", "ddp"]) == 0
    rows = table(capsys.readouterr().out)
    assert (column(rows, "precision"), column(rows, "result")) == (PRECISIONS, {"ok"})
    assert (column(rows, "ranks"), column(rows, "execution")) == ({"2", "2, then 1"}, {"eager", "no-read"})
    assert all(0 < float(row["error"]) <= float(row["limit"]) for row in rows)
    assert os.listdir() == []


@pytest.mark.parametrize("fault", ["a resume loses the optimizer's state", "a piece's gradient is lost"])
def test_a_planted_fault_fails_in_every_precision(fault, capsys, monkeypatch):
    if "resume" in fault:
        monkeypatch.setattr(loading, "load_optimizer", lambda *_: None)
    else:
        backward = Strategy.backward
        monkeypatch.setattr(
            Strategy, "backward", lambda self, piece: backward(self, piece._replace(contributes=piece.overlap))
        )
    assert main(["doctor", "--train", "--devices", "cpu", "--strategy", "ddp"]) == 1
    rows = table(capsys.readouterr().out)
    assert (column(rows, "precision"), column(rows, "result")) == (PRECISIONS, {"FAILED"})


def test_an_exception_fails_its_rows_and_is_shown_once(capsys, monkeypatch):
    def autocast(kind, dtype):
        raise RuntimeError("this driver has no half precision")

    monkeypatch.setattr(torch, "autocast", autocast)
    assert main(["doctor", "--train", "--devices", "cpu", "--strategy", "ddp"]) == 1
    printed = capsys.readouterr().out
    assert {row["precision"] for row in table(printed) if row["result"] == "FAILED"} == {"fp16", "bf16"}
    assert printed.count("RuntimeError: this driver has no half precision") == 1


@pytest.mark.backend
def test_under_torchrun_rank_0_alone_prints_the_table(tmp_path):
    require("netns")
    command = [*TORCHRUN, "--master-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "abreast", "doctor", "--train"]
    rows = table(run(command, isolated=True, cwd=tmp_path, timeout=230).stdout)
    assert column(rows, "strategy") >= {"ddp", "torch-ddp", "fsdp"}
    assert (column(rows, "ranks"), column(rows, "result")) == ({"2"}, {"ok"})


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_this_machines_accelerators_pass(capsys):
    code = main(["doctor", "--train"])
    printed = capsys.readouterr().out
    assert code == 0, printed
    rows = table(printed)
    expected = {"ddp"} if ACCELERATOR.type == "mps" else {"ddp", "torch-ddp", "fsdp"}
    assert column(rows, "strategy") - {"horovod"} == expected | ({"dp", "ddp2"} if ACCELERATORS > 1 else set())
    assert ("cuda-graph" in column(rows, "execution")) == (ACCELERATOR.type == "cuda")
    assert f"passed on {ACCELERATOR.type}" in printed
