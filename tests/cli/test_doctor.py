"""`abreast doctor`."""

import re

import pytest
import torch

from abreast.cli import main
from tests.launcher.test_process_group import started_with
from tests.support.processes import reserved_port


def test_it_shows_the_machine_and_the_plan_and_tests_each_transport(capsys):
    assert main(["doctor", "--devices", "cpu,cpu"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__ in out
    assert re.search(r"^launcher +none\nplan +2 processes on cpu", out, re.MULTILINE)
    assert re.findall(r"^self-test +(\w+): [1-9]\d* checks passed on 2 ranks", out, re.MULTILINE) == ["shm", "gloo"]


def test_under_a_launcher_it_tests_that_job_and_rank_0_alone_speaks():
    def work():
        import contextlib
        import io

        with contextlib.redirect_stdout(io.StringIO()) as out:
            return main(["doctor", "--devices", "cpu"]), out.getvalue()

    with reserved_port() as port:
        job = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
        (code, out), other = started_with([f"RANK={rank} GROUP_RANK={rank} {job}" for rank in range(2)], work)
    assert (code, other) == (0, (0, ""))
    assert "RANK and WORLD_SIZE (WORLD_SIZE=2)" in out
    assert re.search(r"^rank 1 .*node 1, cpu.*\nself-test +gloo", out, re.MULTILINE)


def test_a_broken_environment_is_explained_after_the_versions(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert main(["doctor"]) == 2
    out, err = capsys.readouterr()
    assert torch.__version__ in out
    assert "RANK=1 but not WORLD_SIZE" in err


@pytest.mark.parametrize("words", ["--devices tpu", "--devices 0", "--strategy none", "--timeout 0"])
def test_bad_options_exit_with_2(words):
    assert main(["doctor", *words.split()]) == 2
