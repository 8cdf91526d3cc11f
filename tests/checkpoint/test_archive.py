"""What a save writes does not grow with the history, and the history comes back whole."""

import shutil

import pytest
import torch
from torch import nn

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.checkpoint import encoding
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.reading import read
from abreast.checkpoint.writing import write_alone
from abreast.errors import AbreastWarning
from tests.checkpoint.helpers import newest, save, snapshot
from tests.checkpoint.runs import trainer_for
from tests.reference import assert_same_weights, make_loader, make_model

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


def fit(run_dir, classes=20, *callbacks, **goal):
    model = make_model()
    model[-1] = nn.Linear(8, classes).double().requires_grad_(False)
    nn.init.eye_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    trainer = trainer_for(run_dir, *callbacks, model=model, metrics={"c": abreast.metrics.ConfusionMatrix()})
    return trainer.fit(make_loader(16), make_loader(8), resume=run_dir is not None, **goal)


def test_a_late_save_writes_and_encodes_what_an_early_one_does(tmp_path, monkeypatch):
    class Meter(Callback):
        def on_checkpoint(self, run, path):
            new = {file for file in tmp_path.rglob("*") if file.is_file() and file.parent != tmp_path} - seen
            costs.append((sum(file.stat().st_size for file in new), len(calls)))
            seen.update(new)
            calls.clear()

    costs, seen, calls, encode = [], set(), [], encoding.EncodedSnapshot._encode
    monkeypatch.setattr(encoding.EncodedSnapshot, "_encode", lambda *given: calls.append(1) or encode(*given))
    fit(tmp_path, 20, Checkpoint(best=False), Meter(), epochs=30)
    (early_bytes, early_values), (late_bytes, late_values) = costs[2], costs[-2]
    assert late_bytes < 1.01 * early_bytes and late_values == early_values


def test_a_large_metric_does_not_count_towards_the_limit_on_values(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_VALUES", 1000)
    fit(tmp_path, 40, epochs=3)
    assert fit(tmp_path, 40, epochs=4) == fit(None, 40, epochs=4)


@pytest.mark.parametrize("classes", [3, 20])
def test_the_history_is_whole_after_pauses_at_and_within_epochs(tmp_path, classes):
    for steps in (1, 6, 7, 25, 26, 31):
        fit(tmp_path, classes, Checkpoint(keep=1), steps=steps)
    parts = len(list(tmp_path.glob("history-parts/*")))
    assert fit(tmp_path, classes, epochs=17) == (whole := fit(None, classes, epochs=17))
    assert 0 < parts <= len(list(tmp_path.glob("history-parts/*"))) < 17
    assert read(tmp_path / "checkpoints" / "step-00000034")["state"]["history"] == whole


def test_a_checkpoint_that_is_copied_alone_resumes_and_says_what_its_history_lacks(tmp_path):
    fit(tmp_path / "a", epochs=4)
    shutil.copytree(tmp_path / "a" / "checkpoints", tmp_path / "b" / "checkpoints")
    with pytest.warns(AbreastWarning, match="lacks its first 3 rows.*copy the run's history-parts"):
        fit(tmp_path / "b", epochs=6)
    assert fit(tmp_path / "b", epochs=7) == fit(None, epochs=7)[3:]


def test_any_rank_goes_on_from_the_parts_that_are_there_and_a_changed_history_is_written_anew(tmp_path):
    rows = [{f"cell/{n}": n + step for n in range(300)} for step in range(5)]
    save(tmp_path, snapshot(1, state={"history": rows[:3]}))
    (first,) = tmp_path.glob("history-parts/*")
    write_alone(RunFolder(tmp_path), snapshot(2, state={"history": rows[:4]}), keep=None)
    (second,) = set(tmp_path.glob("history-parts/*")) - {first}
    assert newest(tmp_path)["state"]["history"] == rows[:4] and second.stat().st_size < first.stat().st_size
    save(tmp_path, snapshot(3, state={"history": rows[1:]}))
    assert newest(tmp_path)["state"]["history"] == rows[1:]


def test_tied_tensors_are_stored_once_outside_the_file_of_weights(tmp_path):
    weight = torch.randn(100, 100)
    path = save(tmp_path, snapshot(1, {"w": weight}, {"again": weight, "pair": [other := weight + 1, other]}))
    assert (path / "state.safetensors").stat().st_size < 1.1 * weight.nbytes
    state = read(path)["state"]
    state["pair"][0].zero_()
    assert state["again"].equal(weight) and state["pair"][1].equal(other)


def test_the_best_weights_of_early_stopping_keep_their_ties(tmp_path):
    model = make_model(first := nn.Linear(8, 8), second := nn.Linear(8, 8))
    second.weight = first.weight
    trainer_for(tmp_path, EarlyStopping(restore_best=True), model=model).fit(make_loader())
    assert (tmp_path / "checkpoints" / "step-00000005" / "state.json").read_text().count('"tied":true') == 1
    assert_same_weights(newest(tmp_path)["state"]["callbacks"]["EarlyStopping/0"]["weights"], model)
