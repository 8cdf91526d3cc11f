import subprocess
import sys

import pytest

import abreast
from abreast.cli import main

SCRIPT = """
import sys
from pathlib import Path

import abreast
from torch import nn
from tests.reference import loss_of, make_loader, make_model, make_sgd

here = Path(__file__).parent


class Noise(nn.Dropout):
    pass


model = make_model(Noise(float(sys.argv[2])))
trainer = abreast.Trainer(model, make_sgd(model), lambda m, batch: loss_of(m, batch), run_dir=here / "run")
try:
    trainer.fit(make_loader(), epochs=1000)
except Exception:
    pass
(here / "after the fit").touch()
"""


def write(folder, text):
    script = folder / "tráin me.py"
    script.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return str(script)


def test_a_script_with_dropout_fails_and_writes_nothing(tmp_path):
    command = [sys.executable, "-m", "abreast", "verify", write(tmp_path, SCRIPT), "--rate", "0.5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "step 1, starting in layer '1'" in done.stdout and done.stdout.count("Likely cause: Dropout") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["tráin me.py"]


def test_a_summed_loss_fails_though_the_processes_agree(tmp_path, capsys):
    text = SCRIPT.replace("loss_of(m, batch)", "len(batch[0]) * loss_of(m, batch), micro_batch_size=4")
    assert main(["verify", write(tmp_path, text), "--rate", "0.5"]) == 1
    assert "1 process and 2 agree, but" in capsys.readouterr().out


def test_a_sound_script_passes(tmp_path, capsys):
    fit = abreast.Trainer.fit
    assert main(["verify", "--steps", "7", "--devices", "3", write(tmp_path, SCRIPT), "--rate", "0"]) == 0
    assert "agree: 7 steps on 1 process and on 3" in capsys.readouterr().out
    assert abreast.Trainer.fit is fit


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "without calling Trainer.fit"),
        ("raise SystemExit(0)", "before calling Trainer.fit"),
        ("1 / 0", "ZeroDivisionError"),
        ("from abreast import launch; launch(print, devices=2)", "starts its own processes"),
        ("import abreast; abreast.Engine(None)", "runs its own loop"),
        ("import abreast, torch; abreast.Trainer(torch.nn.Linear(1, 1)).fit([])", "needs an optimizer"),
    ],
)
def test_a_script_that_cannot_be_verified_exits_with_2(tmp_path, capsys, text, message):
    assert main(["verify", write(tmp_path, text)]) == 2
    assert message in capsys.readouterr().err


def test_bad_arguments_exit_with_2(tmp_path, capsys):
    assert main(["verify", str(tmp_path / "missing.py")]) == 2
    assert main(["verify", "--devices", "1", write(tmp_path, "")]) == 2
    assert "no script" in (errors := capsys.readouterr().err) and "at least 2" in errors
