"""What a Mac's GPU lacks, or reports in its own way."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, default_collate

import abreast
from abreast.errors import AbreastWarning, SetupError
from tests import simulator
from tests.reference import loss_of, make_data, make_sgd, plain_loop
from tests.support.accelerator import assert_same_weights, make_loader, make_model, trainer_on

pytestmark = pytest.mark.gpu(kind="mps")


class Moving:
    """A batch that moves itself, as those of transformers and PyTorch Geometric do."""

    def __init__(self, samples):
        self.x, self.y, self.importance = default_collate(samples)

    def to(self, device):
        vars(self).update({name: value.to(device) for name, value in vars(self).items()})
        return self

    def __iter__(self):
        return iter((self.x, self.y, self.importance))


@pytest.mark.parametrize("collate", [default_collate, Moving])
def test_a_float64_field_is_rounded_with_one_warning(collate):
    def step(model, batch):
        x, y, importance = batch
        return (F.cross_entropy(model(x), y, reduction="none") * importance).mean()

    samples = [(x, y, 1 + index / 10) for index, (x, y) in enumerate(make_data(dtype=torch.float32))]
    model, expected, loader = make_model(), make_model(), DataLoader(samples, 8, collate_fn=collate)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer_on("auto", model, make_sgd(model), step).fit(loader, loader)
    assert sum("rounded to float32" in str(warning.message) for warning in caught) == 1
    plain_loop(expected, make_sgd(expected), loader, loss=step)
    assert_same_weights(model, expected)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float64, "fp32"), (torch.float32, "fp64")])
def test_float64_weights_are_refused_and_left_as_they_were(dtype, precision):
    model = make_model(dtype=dtype)
    with pytest.raises(SetupError, match=r'MPS has no float64.*devices="cpu"'):
        trainer_on("auto", model, make_sgd(model), precision=precision).fit(make_loader())
    assert {(parameter.device.type, parameter.dtype) for parameter in model.parameters()} == {("cpu", dtype)}


@pytest.mark.parametrize("strategy", ["torch-ddp", "fsdp"])
def test_the_strategies_on_torch_distributed_are_refused(strategy):
    model = make_model()
    with pytest.raises(SetupError, match="no back end for MPS"):
        trainer_on("auto", model, make_sgd(model), strategy=strategy)


def test_whole_numbers_can_be_ranked():
    metric = abreast.metrics.AUC(task="binary")
    metric.update(torch.tensor([1, 4, 3, 8], device="mps"), torch.tensor([0, 0, 1, 1], device="mps"))
    assert metric.compute() == 0.75


@pytest.mark.parametrize("message", ["MPS backend out of memory (MPS allocated: 9 GB)", "Invalid buffer size: 20 GiB"])
def test_running_out_of_memory_shrinks_the_piece(message):
    def step(model, batch):
        if len(batch[0]) > 4:
            raise RuntimeError(message)
        return loss_of(model, batch)

    model, expected = make_model(), make_model()
    with pytest.warns(AbreastWarning, match="settled on 4"):
        trainer_on("auto", model, make_sgd(model), step, micro_batch_size="auto").fit(make_loader())
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    "kernels", ["of this torch", pytest.param("before torch 2.13", marks=pytest.mark.gpu(simulated=True))]
)
@pytest.mark.parametrize("build", [make_sgd, lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)])
def test_a_nan_step_is_never_applied_without_reads(kernels, build, monkeypatch):
    if kernels == "before torch 2.13":
        monkeypatch.setattr(simulator.device, "fused_kernels_skip", False)
    model, expected, batches = make_model(), make_model(), list(make_loader())
    for bad in (0, 3):  # the first step makes the optimizer's state
        batches[bad][0][0] = torch.nan
    with pytest.warns(AbreastWarning, match="skipped"):
        trainer_on("auto", model, build(model), execution="no-read").fit(batches)
    plain_loop(expected, build(expected), [batches[good] for good in (1, 2, 4)])
    assert_same_weights(model, expected)
