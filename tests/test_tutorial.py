"""The tutorial, followed as a reader follows it: its files are written, and its commands go to a real shell."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.processes import run

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text(encoding="utf-8")
REPORT = re.compile(r"^held-out loss (\S+), weights (\w{12})$", re.MULTILINE)


def write(folder, code):
    """A block's first line names its file. One that is the end of a file replaces its last three lines."""
    ending, name = re.match(r"# (the end of )?(\w+\.py)\n", code).groups()
    kept = (folder / name).read_text(encoding="utf-8").splitlines(keepends=True)[:-3] if ending else []
    (folder / name).write_text("".join(kept) + code, encoding="utf-8")


@pytest.mark.backend
@pytest.mark.timeout(900)
def test_the_killed_run_ends_with_the_bits_of_the_unbroken_one(tmp_path):
    activated = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = []
    for language, code in re.findall(r"^```(py|sh)\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL):
        if language == "py":
            write(tmp_path, code)
        else:
            commands.append(run(["sh", "-c", code], cwd=tmp_path, env=activated, check=False, timeout=200))
    assert [command.returncode for command in commands] == [0, 0, 0, 128 + 9, 0, 0], commands
    assert [command.stderr for command in commands if "Warning" in command.stderr] == []

    plain, one, two, killed, resumed, _ = commands
    assert "2 processes on cpu" in killed.stderr and not REPORT.search(killed.stdout)
    step = int(re.search(r"Resumed from step (\d+)", resumed.stderr)[1])
    assert 0 < step < 3200
    losses, weights = zip(*(REPORT.search(each.stdout).groups() for each in (plain, one, two, resumed)), strict=True)
    assert weights[3] == weights[2]
    assert list(losses) == [loss for loss, _ in REPORT.findall(PAGE)] and len(set(losses)) == 1
    assert (tmp_path / "runs/spirals/report.html").exists()
    records = map(json.loads, (tmp_path / "runs/spirals/log.jsonl").read_text(encoding="utf-8").splitlines())
    assert [record["step"] for record in records if record["kind"] == "step"][-1] == 3200
