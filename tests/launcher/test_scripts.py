"""A script without a main guard, and a notebook, as the caller."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.launcher.jobs import plain_weights
from tests.reference import assert_same_weights
from tests.support.processes import Job, is_alive, wait_for, write_script

SCRIPT = """
import collections, os, pathlib, time
import torch, abreast
from safetensors import safe_open
from torch.utils.data import DataLoader, Dataset
from tests.reference import loss_of, make_data, make_model, make_sgd

with open("starts", "a") as starts:
    starts.write("x")

Sample = collections.namedtuple("Sample", "x y")

class Samples(Dataset):
    data = make_data()
    def __len__(self):
        return len(self.data)
    def __getitem__(self, index):
        return Sample(*self.data[index])

class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) * SCALE

def new_trainer(step):
    model = Net(*make_model())
    return abreast.Trainer(model, make_sgd(model), step, devices=["cpu"] * 2, progress=False)

SCALE = 1
loader = DataLoader(Samples(), 8, num_workers=1)
trainer = new_trainer(lambda model, batch: loss_of(model, (batch.x, batch.y)))
trainer.fit(loader, epochs=3)
torch.save(trainer.model.state_dict(), "weights.pt")

gathered = abreast.launch(lambda: abreast.world().all_gather_object(Sample(1, 2)), devices=["cpu"] * 2)
assert type(gathered[1][0]) is Sample
assert abreast.launch(lambda: safe_open, devices=["cpu"] * 2)[1] is safe_open  # a class that names no module
SCALE = 0
assert not abreast.launch(lambda model: model, trainer.model, devices=["cpu"] * 2)[1](Samples.data[:][0]).any()

def stop_at(name):
    def step(model, batch):
        if abreast.position().step == 2:
            abreast.world().barrier()
            pathlib.Path(name).touch()
            with abreast.launcher.catching_signals() as signals:
                while not signals.received:
                    time.sleep(0.01)
        return loss_of(model, batch)
    return step

SCALE = 1
trainer = new_trainer(stop_at("interrupt me"))
try:
    trainer.fit(loader)
except KeyboardInterrupt:
    torch.save(trainer.model.state_dict(), "interrupted.pt")
new_trainer(stop_at("kill me")).fit(loader)
"""


def test_a_script_without_a_main_guard_trains_takes_ctrl_c_and_leaves_nothing_when_killed(tmp_path, temporary):
    with Job([sys.executable, write_script(tmp_path, SCRIPT)], cwd=tmp_path, env={"TMPDIR": temporary}) as job:
        job.wait_for((tmp_path / "interrupt me").exists)
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        job.wait_for((tmp_path / "kill me").exists)
        pids = job.descendants()
        assert len(pids) >= 6  # the server, the supervisor, two workers and their loader workers
        mapped = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids).splitlines()
        files = {line.split(maxsplit=5)[-1] for line in mapped if "/dev/shm/" in line}
        job.process.kill()
        wait_for(lambda: not any(map(is_alive, pids)), 5)
    assert not [file for file in files if os.path.exists(file)]
    assert not list(temporary.glob("abreast*"))
    assert (tmp_path / "starts").read_text() == "x"
    assert_same_weights(torch.load(tmp_path / "weights.pt"), plain_weights())
    assert_same_weights(torch.load(tmp_path / "interrupted.pt"), plain_weights(steps=3))


@pytest.mark.backend
def test_a_notebook_shows_its_workers_prints_and_the_line_that_failed(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [
        "import abreast\nclass Answer:\n    pass",
        "def work():\n    abreast.world().print('from a worker')\n    return Answer()\n"
        "[type(answer) is Answer for answer in abreast.launch(work, devices=['cpu'] * 2)]",
        "def fail():\n    return 1 / (1 - abreast.world().rank)\nabreast.launch(fail, devices=['cpu'] * 2)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(
        notebook, timeout=200, allow_errors=True, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = notebook.cells[1].outputs
    assert "".join(output.text for output in outputs if output.get("name") == "stdout") == "from a worker\n"
    assert [output.data["text/plain"] for output in outputs if "data" in output] == ["[True, True]"]
    (error,) = (output.evalue for output in notebook.cells[2].outputs if output.output_type == "error")
    assert "rank 1 raised ZeroDivisionError" in error and "return 1 / (1 - abreast.world().rank)" in error
