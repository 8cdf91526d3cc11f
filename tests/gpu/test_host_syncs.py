"""How often the host waits for the device."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import callbacks, metrics
from tests import simulator
from tests.reference import loss_of, plain_loop
from tests.support.accelerator import ACCELERATOR, assert_same_weights, host_syncs, make_loader, make_model, trainer_on

# Real MPS cannot report its syncs.
pytestmark = pytest.mark.gpu if simulator.DEVICES else pytest.mark.gpu(kind="cuda")
only_cuda = pytest.mark.gpu(kind="cuda")
STEPS = 4


def syncs_in_some_steps(execution, precision="fp32", strategy="auto", devices="auto"):
    def step(model, batch):
        logits = model(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        return abreast.Output(loss, logits, batch[1], weight=batch[1].sum() + 1, logs={"x": batch[0].mean()})

    model = make_model(nn.BatchNorm1d(8), dtype=torch.float32)
    options = {"execution": execution, "precision": precision, "strategy": strategy, "devices": devices, "clip": 1.0}
    options |= {"metrics": {"accuracy": abreast.metrics.Accuracy(), "f1": abreast.metrics.F1()}}
    options |= {"micro_batch_size": None if execution == "cuda-graph" else 4}
    engine = abreast.Engine(model, torch.optim.AdamW(model.parameters()), step, **options)
    world = engine.world
    batches = [*make_loader(80, dtype=torch.float32)]
    if world.device.type != "cuda":  # only CUDA can copy a batch without waiting
        batches = [[values.to(world.device) for values in batch] for batch in batches]
    batches = engine.batches(batches)
    for _ in range(5):
        engine.update(next(batches))
    with host_syncs() as places:
        for _ in range(STEPS):
            engine.update(next(batches))
        found = places()
    engine.close()
    return found


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("execution", "per_step"), [("eager", 1), ("no-read", 0), pytest.param("cuda-graph", 0, marks=only_cuda)]
)
def test_syncs_per_step_on_one_device(execution, per_step, precision):
    places = syncs_in_some_steps(execution, precision, devices=1)
    assert len(places) == per_step * STEPS, places


@pytest.mark.gpu(count=2)
def test_syncs_per_step_on_two_cards():
    expected = {("eager", "ddp"): 1, ("no-read", "ddp"): 0, ("eager", "torch-ddp"): 1, ("eager", "fsdp"): 1}

    def count():
        return {mode: syncs_in_some_steps(mode[0], strategy=mode[1]) for mode in expected}

    for found in abreast.launch(count, devices=2, timeout=100):
        assert {mode: len(places) / STEPS for mode, places in found.items()} == expected, found


def every_metric():
    plain = "Accuracy AUC AveragePrecision ConfusionMatrix Dice F1 IoU Precision Recall Support".split()  # noqa: SIM905
    return {name: getattr(metrics, name)() for name in plain} | {
        "top": metrics.Accuracy(top_k=2),
        "binned": metrics.BinnedAUC(bins=8, logits=True),
        "function": lambda preds, target: len(preds),
        "beta": metrics.FBeta(beta=2),
        "tversky": metrics.Tversky(alpha=0.3, beta=0.7),
        "score": metrics.ClassScore(lambda tp, fp, fn: fn),
    }


def every_callback(folder):
    return [
        *(callbacks.EarlyStopping(restore_best=True), callbacks.TimeLimit(hours=1), callbacks.Checkpoint(minutes=9)),
        *(callbacks.CSVLogger(), callbacks.JSONLinesLogger(folder / "own.jsonl"), callbacks.Profile([100])),
        *(callbacks.Gradients(), callbacks.Gradients("histograms")),
    ]


def syncs_in_a_fit(folder, precision="fp32", size=None, devices="auto", **options):
    """Those of the sixth and seventh step, with all that a run can have."""
    marks = {}

    def step(model, batch):
        marks.setdefault(abreast.position().step, len(places()))
        model.bank.index_copy_(0, batch[2], batch[0][:, 0].to(model.bank.dtype))
        logits = model(batch[0]) + model.mask[0, :3]
        loss = F.cross_entropy(logits, batch[1])
        return abreast.Output(loss, logits, batch[1], weight=batch[1].sum() + 1, logs={"x": batch[0].mean(), "one": 1})

    model = make_model(nn.BatchNorm1d(8), nn.Dropout(0.1), dtype=torch.float32)
    model.register_buffer("bank", torch.zeros(64))
    model.register_buffer("mask", torch.ones(200, 200).tril())
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"metrics": every_metric(), "callbacks": every_callback(folder), "clip": 1.0, **options}
    options |= {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), "average": abreast.optim.EMA()}
    options |= {"precision": abreast.Precision(precision, loss_scale=8) if "fp16" in precision else precision}
    options |= {"micro_batch_size": size, "devices": devices, "run_dir": folder, "seed": 0}
    batches = [
        (*batch, rows)
        for batch, rows in zip(make_loader(64, dtype=torch.float32), torch.arange(64).split(8), strict=True)
    ]
    with host_syncs() as places:
        abreast.Trainer(model, optimizer, step, **options).fit(batches)
        return places()[marks[5] : marks[7]]


@only_cuda
@pytest.mark.parametrize(("precision", "size"), [("fp32", None), ("bf16", 4), ("fp16-master", 4)])
def test_metrics_callbacks_and_options_add_no_sync(precision, size, tmp_path):
    places = syncs_in_a_fit(tmp_path, precision, size, devices=1)
    assert len(places) == 2, collections.Counter(places)


@only_cuda
def test_a_step_whose_gradient_norms_are_recorded_reads_them_all_at_once(tmp_path):
    places = syncs_in_a_fit(tmp_path, devices=1, callbacks=[callbacks.Gradients(every=7)], metrics={})
    assert len(places) == 3, collections.Counter(places)


@pytest.mark.gpu(count=2)
def test_metrics_callbacks_and_options_add_no_sync_on_two_cards(tmp_path):
    for places in abreast.launch(syncs_in_a_fit, tmp_path, "fp16", 2, devices=2, timeout=100):
        assert len(places) == 2, collections.Counter(places)


@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_the_optimizer_steps_with_no_sync_after_fit(execution):
    model, expected = make_model(), make_model()
    optimizer, its_optimizer = (torch.optim.AdamW(each.parameters(), 2**-7, eps=1e-3) for each in (model, expected))
    trainer_on(1, model, optimizer, execution=execution).fit(make_loader())
    batch = next(iter(make_loader()))
    optimizer.zero_grad()
    loss_of(model, [values.to(ACCELERATOR) for values in batch]).backward()
    with host_syncs() as places:
        optimizer.step()
        assert places() == []
    plain_loop(expected, its_optimizer, [*make_loader(), batch])
    assert_same_weights(model, expected)
