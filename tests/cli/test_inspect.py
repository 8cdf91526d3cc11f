import json
import math
import shutil

import pytest
import torch

from abreast.cli import main
from tests.checkpoint.helpers import listing, save, snapshot, truncate


@pytest.fixture
def run(tmp_path):
    weights = {"w": torch.ones(2, 3), "\x1b[2Jcount": torch.tensor(1), "_extra_state": {}}
    state = {"engine": {"optimizers": {}, "average": None}, "history": [{"step": 4, "loss": 0.25, "auc": math.nan}]}
    save(tmp_path / "my run é", snapshot(4, weights, state), names=["step-00000004", "best"])
    save(tmp_path / "my run é", snapshot(8, weights, state, epoch=2))
    return tmp_path / "my run é"


def test_it_describes_the_newest_checkpoint_of_a_run(run, capsys):
    assert main(["inspect", str(run), "--weights"]) == 0
    text = capsys.readouterr().out
    for part in ("step 8, finished epochs 2", "version 2", "3 entries, 7 values", "loss 0.25", "float32 [2, 3]"):
        assert part in text
    assert "engine (optimizers), history" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("path", "options", "step"), [("checkpoints", [], 8), ("checkpoints/step-00000004", [], 4), ("", ["--best"], 4)]
)
def test_it_prints_strict_json_for_any_way_to_name_a_checkpoint(run, capsys, path, options, step):
    assert main(["inspect", str(run / path), "--json", *options]) == 0
    facts = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (facts["step"], facts["weights"]["w"]) == (step, {"dtype": "float32", "shape": [2, 3]})


def test_damage_is_exit_code_1_and_nothing_is_moved(run, capsys):
    truncate(run / "checkpoints" / "step-00000008" / "manifest.json")
    assert main(["inspect", str(run)]) == 1
    printed = capsys.readouterr()
    assert "step-00000008 is damaged" in printed.err and "step-00000004" in printed.out
    assert main(["inspect", str(run / "checkpoints" / "step-00000008")]) == 1
    assert listing(run) == ["best", "step-00000004", "step-00000008"]


def test_a_run_may_be_in_a_folder_called_checkpoints(run, tmp_path):
    assert main(["inspect", str(shutil.copytree(run, tmp_path / "checkpoints" / "first"))]) == 0


@pytest.mark.parametrize("path", ["absent", ".", "my run é/checkpoints/best/state.json"])
def test_a_path_without_a_checkpoint_is_exit_code_2(run, capsys, path):
    assert main(["inspect", str(run.parent / path)]) == 2
    assert "a run's folder" in capsys.readouterr().err
