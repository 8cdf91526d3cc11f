import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.strategies import FSDP
from tests.reference import make_sgd, plain_loop
from tests.strategies import awkward
from tests.strategies.matrix import CASES, assert_cell, run_cases, sharded_layer
from tests.support.accelerator import DTYPE, assert_same_weights, make_loader, make_model, trainer_on


def skip_if_refused_on_mps(device, strategy):
    if device.type == "mps" and strategy != "ddp":
        pytest.skip("refused on MPS, which test_mps.py checks")


@pytest.mark.parametrize("feature", CASES)
@pytest.mark.parametrize("name", ["ddp", "torch-ddp", "fsdp"])
def test_the_matrix(device, name, feature, tmp_path):
    skip_if_refused_on_mps(device, name)
    strategy = FSDP(modules=sharded_layer) if name == "fsdp" else name
    assert_cell(name, feature, run_cases(strategy, tmp_path, [feature], DTYPE, devices=[str(device)]))


@pytest.mark.parametrize("strategy", ["ddp", "torch-ddp", "fsdp"])
def test_ties_the_loss_module_and_the_optimizers_state_move_with_the_model(device, strategy):
    skip_if_refused_on_mps(device, strategy)

    def build():
        torch.manual_seed(0)
        model = make_model(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        model[3].weight = model[1].weight
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        plain_loop(model, optimizer, make_loader())
        return model, optimizer

    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0], dtype=DTYPE))
    on_host = copy.deepcopy(criterion)

    def step(model, batch):
        assert {batch[0].device, model[0].weight.device, criterion.weight.device} == {device}
        return abreast.Output(criterion(model(batch[0]), batch[1]), weight=criterion.weight[batch[1]].sum())

    (model, optimizer), (expected, its_optimizer) = build(), build()
    trainer_on(device, model, optimizer, step, micro_batch_size=3, strategy=strategy).fit(make_loader())
    plain_loop(expected, its_optimizer, make_loader(), loss=lambda model, batch: on_host(model(batch[0]), batch[1]))
    assert_same_weights(model, expected)
    assert model[3].weight is model[1].weight
    assert all(optimizer.state[parameter]["exp_avg"].device == parameter.device for parameter in model.parameters())


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_covers_training_and_prediction_and_leaves_the_weights_in_float32(device, precision, dtype):
    model, loader, seen = make_model(dtype=torch.float32), make_loader(dtype=torch.float32), set()
    model[0].register_forward_hook(lambda layer, _, output: seen.add((layer.weight.dtype, output.dtype)))
    trainer = trainer_on(device, model, make_sgd(model), precision=precision)
    trainer.fit(loader, loader)
    assert trainer.predict(loader, lambda model, batch: model(batch[0])).device.type == "cpu"
    assert seen == {(torch.float32, dtype)}


def test_fp16_skips_until_its_scale_fits_and_then_clips_the_true_gradient(device):
    def step(model, batch):
        return model(batch[0]).float().mean() * 10

    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    engine = abreast.Engine(model, optimizer, step, devices=[str(device)], precision="fp16", clip=1.0)
    results = [engine.update(batch) for batch in engine.batches([(torch.ones(1, 1),)] * 5)]
    assert [result.skipped for result in results] == [True] * 4 + [False]  # 10 * 2**12 is the first under 65504
    assert results[-1].logs["grad_norm"] == pytest.approx(10)
    assert model.weight.item() == pytest.approx(0, abs=1e-6)


def noisy_run(device, steps, **options):
    def step(model, batch):
        logits = model(batch[0])
        return abreast.Output(F.cross_entropy(logits, batch[1]), preds=logits, target=batch[1])

    model = make_model(nn.Dropout(0.3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    options |= {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30), "clip": 0.5}
    trainer = trainer_on(device, model, optimizer, step, metrics={"accuracy": abreast.metrics.Accuracy()}, **options)
    return model, trainer.fit(make_loader(shuffle=True), make_loader(), steps=steps, resume="run_dir" in options)


def test_a_resumed_run_with_dropout_has_the_same_bits(device, tmp_path):
    noisy_run(device, 7, run_dir=tmp_path)
    assert_same_weights(noisy_run(device, 15, run_dir=tmp_path)[0], noisy_run(device, 15)[0], 0)


def assert_like_eager(device, execution):
    """Six epochs, so that the short last batch too is captured and replayed."""
    (model, history), (expected, its_history) = noisy_run(device, 30, execution=execution), noisy_run(device, 30)
    assert_same_weights(model, expected, 1e-6)  # CUDA's fused kernels read the rate as float32
    assert list(history) == [pytest.approx(row, abs=1e-6) for row in its_history]


def test_deciding_on_the_device_gives_the_eager_result(device):
    assert_like_eager(device, "no-read")


@pytest.mark.gpu(kind="cuda")
def test_a_cuda_graph_gives_the_eager_result():
    assert_like_eager(torch.device("cuda", 0), "cuda-graph")


def test_a_meta_model_gets_the_same_first_values_on_any_device(device):
    skip_if_refused_on_mps(device, "fsdp")

    def first_weights(where):
        with torch.device("meta"):
            model = awkward.Net()
        abreast.Engine(model, devices=[str(where)], strategy=FSDP(modules=awkward.Block), seed=1).close()
        return model

    assert_same_weights(first_weights(device), first_weights("cpu"), 0)
