"""The stored runs of golden/features.py go on as a plain loop does. If one fails, mend the reader, never the folder."""

import csv
import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from abreast.cli import main
from abreast.optim import EMA
from tests.checkpoint.golden import features
from tests.checkpoint.golden.features import END, loss_of, make_model, make_sgd
from tests.checkpoint.golden.make import HERE, STOP
from tests.emergency.faults import logged
from tests.reference import assert_same_weights, plain_loop

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
EPOCH = list(torch.arange(11).split(4))


def resumed(name, script, folder, **options):
    """The Trainer that has gone on from a copy of the stored run, and that copy."""
    run_dir = shutil.copytree(HERE / name, folder / name)
    assert main(["inspect", str(run_dir)]) == 0
    trainer = script(run_dir, **options)
    assert logged(run_dir, "start")[-1]["step"] == STOP
    assert [record["step"] for record in logged(run_dir, "step")] == [*range(1, END + 1)]
    return trainer, run_dir


def stored_order(name):
    return [torch.tensor(rows) for rows in json.loads((HERE / name / "order.json").read_text())]


def averaged(model, optimizer, batches, average=None, after_step=lambda steps: None):
    """Trains, and returns the moving average of the `state_dict` with a decay of 0.5."""
    for steps, batch in enumerate(batches, 1):
        plain_loop(model, optimizer, [batch], loss=loss_of)
        after_step(steps)
        now = {key: value.clone() for key, value in model.state_dict().items()}
        average = {k: (v + average[k]) / 2 if average and v.is_floating_point() else v for k, v in now.items()}
    return average


def test_a_shuffling_stream_with_adam_and_an_average_from_the_first_release(tmp_path):
    trainer, _ = resumed("v1-stream", features.stream, tmp_path, average=(average := EMA(0.5)))
    optimizer = torch.optim.AdamW((model := make_model()).parameters(), lr=0.05)
    assert_same_weights(average.weights(), averaged(model, optimizer, stored_order("v1-stream")))
    assert_same_weights(trainer.model, model)


def test_a_zip_with_averaged_buffers_a_count_of_tokens_and_a_scheduler_that_is_told_the_step(tmp_path):
    average = EMA(0.5, buffers=True, from_initial=True)
    trainer, run_dir = resumed("v2-zipped", features.zipped, tmp_path, average=average)
    optimizer = make_sgd(model := make_model(nn.BatchNorm1d(4)))
    initial = {key: value.clone() for key, value in model.state_dict().items()}
    expected = averaged(model, optimizer, stored_order("v2-zipped"), initial, features.Told(optimizer).step)
    assert_same_weights(average.weights(), expected)
    assert_same_weights(trainer.model, model)
    assert logged(run_dir, "step")[-1]["tokens"] == 2 * sum(map(len, stored_order("v2-zipped")))


def test_no_data_with_the_frozen_weights_left_out(tmp_path):
    assert "0.weight" not in load_file(HERE / "v2-no-data/checkpoints/step-00000005/weights.safetensors")
    trainer, _ = resumed("v2-no-data", features.no_data, tmp_path)
    (model := make_model())[0].requires_grad_(False)
    losses = plain_loop(model, make_sgd(model), [torch.arange(step + 2) for step in range(END)], loss=loss_of)
    assert_same_weights(trainer.model, model)
    assert trainer.history["step"] == [2, 4, 6, 8, 9]
    assert trainer.history[2]["loss"] == pytest.approx(sum(losses[4:6]) / 2, abs=1e-9)


def test_a_pause_on_new_data_with_its_best_checkpoint_and_all_that_it_logged(tmp_path):
    assert (HERE / "v2-paused/.best-before-pause/manifest.json").exists()
    trainer, run_dir = resumed("v2-paused", features.paused, tmp_path)
    optimizer, ends = make_sgd(model := make_model()), []
    for batches in (EPOCH, *[torch.arange(9).split(3)] * 2):
        plain_loop(model, optimizer, batches, loss=loss_of)
        ends.append((loss_of(model, torch.arange(11)).item(), {k: v.clone() for k, v in model.state_dict().items()}))
    assert_same_weights(trainer.model, model)
    assert trainer.history["val_loss"] == pytest.approx([loss for loss, _ in ends], abs=1e-9)
    assert_same_weights(load_file(run_dir / "checkpoints/best/weights.safetensors"), min(ends)[1])
    with open(run_dir / "metrics.csv", encoding="utf-8") as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["kind"] == "epoch"] == [3, 6, 9]
    assert (run_dir / logged(run_dir, "image")[0]["file"]).exists()


def test_the_report_shows_the_stored_picture_text_and_hyperparameters(tmp_path):
    pytest.importorskip("PIL")
    assert main(["report", str(HERE / "v2-paused"), "-o", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [text for text in ("data:image/png", "Zoë rows &lt;home&gt;.", "model.width") if text not in page] == []


def test_an_emergency_checkpoint_of_a_bitwise_run(tmp_path):
    warnings.filterwarnings("ignore", "The run had the kernels|With bitwise=True the thread count")  # of another setup
    trainer, _ = resumed("v2-emergency", features.emergency, tmp_path)
    plain_loop(model := make_model(), make_sgd(model), EPOCH, epochs=3, loss=loss_of)
    assert_same_weights(trainer.model, model)


def test_shards_under_tensor_parallelism_with_their_average(tmp_path):
    trainer, _ = resumed("v2-mesh", features.mesh, tmp_path, average=(average := EMA(0.5)))
    assert_same_weights(average.weights(), averaged(model := make_model(), make_sgd(model), EPOCH * 3))
    assert_same_weights(trainer.model, model)


@pytest.mark.backend
def test_a_lightning_module_with_its_attributes_logs_and_own_entries(tmp_path):
    pytest.importorskip("lightning")
    trainer, _ = resumed("v2-lightning", features.lightning, tmp_path)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := make_sgd(model := make_model()), 2, 0.5)
    losses = []
    for _ in range(3):
        losses.append(plain_loop(model, optimizer, EPOCH, loss=loss_of))
        scheduler.step()
    losses = torch.tensor(losses, dtype=torch.float64)
    assert_same_weights(trainer.model.net, model)
    assert trainer.model.loaded == STOP
    assert trainer.model.losses == pytest.approx(losses.flatten().tolist(), abs=1e-9)
    assert trainer.history["by_batch"] == pytest.approx(losses.mean(1).tolist(), abs=1e-9)
    by_sample = losses @ torch.tensor([4, 4, 3], dtype=torch.float64) / 11
    assert trainer.history["by_sample"] == pytest.approx(by_sample.tolist(), abs=1e-9)


@pytest.mark.backend
def test_a_paused_lightning_module_with_a_tracker_and_a_metric_that_a_hook_replaces(tmp_path):
    pytest.importorskip("lightning")
    trainer, _ = resumed("v2-tracker", features.tracker, tmp_path)
    optimizer = make_sgd(model := make_model())
    means = [sum(plain_loop(model, optimizer, EPOCH, loss=loss_of)) / len(EPOCH) for _ in range(3)]
    assert_same_weights(trainer.model.net, model)
    assert trainer.model.means.compute_all().tolist() == pytest.approx(means, abs=1e-9)
    assert trainer.model.ends == pytest.approx(means, abs=1e-9)
