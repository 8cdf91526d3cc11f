"""Under torchrun nobody watches over the ranks but its agent, which ends the others as soon as one has failed."""

import re

import pytest
import torch

from tests.emergency.faults import Faults, logged, saved_weights
from tests.launcher.jobs import plain_weights
from tests.reference import assert_same_weights
from tests.support.processes import torchrun, write_script

pytestmark = pytest.mark.backend

SCRIPT = """
import sys, torch, abreast
from abreast.callbacks import Checkpoint
from tests.emergency.faults import Faults, die, fail
from tests.launcher.jobs import fit, make_trainer

if sys.argv[1] == "restarts":
    faults = Faults(".", [("on_step_start", 3, 0), ("before", 8, 1)], die)
    trainer = make_trainer(run_dir="run", callbacks=[faults, Checkpoint(100)], strategy=sys.argv[2])
else:
    trainer = make_trainer(callbacks=[Faults(".", [("on_step_start", 7, 1)], fail)])
torch.save(fit(trainer).state_dict(), f"weights-{abreast.world().rank}.pt")
"""


def test_a_restart_goes_on_from_the_last_finished_step(tmp_path):
    script, flags = write_script(tmp_path, SCRIPT), ["--max-restarts", 2]
    torchrun(script, "restarts", "torch-ddp", flags=flags, cwd=tmp_path, timeout=240)
    assert Faults(tmp_path, []).starts() == [0, 3, 9]
    assert [record["step"] for record in logged(tmp_path / "run", "step")] == list(range(1, 16))
    assert_same_weights(torch.load(tmp_path / "weights-0.pt"), plain_weights())


def test_without_a_run_dir_the_error_names_the_folder(tmp_path, temporary):
    done = torchrun(write_script(tmp_path, SCRIPT), "raises", cwd=tmp_path, env={"TMPDIR": temporary}, check=False)
    assert done.returncode and "ZeroDivisionError: a bug" in done.stderr
    (folder,) = set(re.findall(r"Step 7 is saved in .* run_dir='(.*)' and resume=True", done.stderr))
    assert_same_weights(saved_weights(folder), plain_weights(7))
