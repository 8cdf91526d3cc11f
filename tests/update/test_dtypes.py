"""Parameters of every dtype that torch trains, in one model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import abreast
from abreast.callbacks import Callback, Gradients
from abreast.errors import AbreastError
from abreast.optim import EMA, SAM, ClipAdaptive, ClipNorm, ClipValue, DecoupledDecay
from tests.reference import assert_same_weights, loss_of, make_loader, make_sgd, plain_loop
from tests.strategies.together import Together
from tests.support.training import Records, fit

together = Together(devices=2)
WIDE = (torch.float64, torch.complex128)
ALL = (*WIDE, torch.float32, torch.complex64, torch.float16, torch.bfloat16)


class Branches(nn.Module):
    """A weight of each dtype. It computes in double precision, so only the weights and their gradients are rounded."""

    def __init__(self, dtypes):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(3, 5, generator=generator, dtype=dtype) / 4 for dtype in dtypes)

    def forward(self, x):
        x = torch.complex(x.double(), x.double().flip(1))
        return sum((x @ weight.to(x.dtype).conj().T).real for weight in self.weights)


def assert_close(actual, expected):
    """Each weight to a few roundings in the narrowest dtype that took part."""
    actual, expected = (dict(m.state_dict()) if isinstance(m, nn.Module) else m for m in (actual, expected))
    tolerance = 1e-9 if len(expected) == len(WIDE) else 1e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def clamp(parameters):
    for gradient in (parameter.grad for parameter in parameters):
        parts = (gradient.real, gradient.imag) if gradient.is_complex() else (gradient,)
        for part in parts:
            part.clamp_(-0.05, 0.05)


def limit_units(parameters):
    for parameter in parameters:
        weight, slope = (each.detach().abs().double().norm(dim=1, keepdim=True) for each in (parameter, parameter.grad))
        parameter.grad *= (0.2 * weight / slope).clamp(max=1)


def limit_norm(order):
    def clip(parameters):
        norm = torch.cat([parameter.grad.abs().double().flatten() for parameter in parameters]).norm(order).item()
        for parameter in parameters:
            parameter.grad *= min(1, 0.3 / (norm + 1e-6))

    return clip


def decay(parameters):
    for parameter in parameters:
        parameter.data *= 1 - 0.1 * 0.5


def by_hand(dtypes, before_step=None, rho=0):
    """The model after an epoch, and its average."""
    model, average = Branches(dtypes), {}
    optimizer = make_sgd(model)
    for batch in make_loader():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if rho:
            uphill = copy.deepcopy(model)
            norm = sum(weight.grad.abs().double().square().sum() for weight in model.weights).sqrt().item()
            for moved, weight in zip(uphill.weights, model.weights, strict=True):
                moved.data, moved.grad = moved.data + weight.grad * (rho / norm), None
            loss_of(uphill, batch).backward()
            for moved, weight in zip(uphill.weights, model.weights, strict=True):
                weight.grad = moved.grad
        if before_step:
            before_step(list(model.weights))
        optimizer.step()
        for name, weight in model.state_dict().items():
            wide = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            average[name] = 0.5 * average.get(name, wide) + 0.5 * wide
    return model, average


FEATURES = {
    "norm": ({"clip": 0.3}, {"before_step": limit_norm(2)}),
    "1-norm": ({"clip": ClipNorm(0.3, order=1)}, {"before_step": limit_norm(1)}),
    "value": ({"clip": ClipValue(0.05)}, {"before_step": clamp}),
    "adaptive": ({"clip": ClipAdaptive(0.2)}, {"before_step": limit_units}),
    "SAM": ({"wrap": lambda optimizer: SAM(optimizer, 0.5)}, {"rho": 0.5}),
    "decay": ({"wrap": lambda optimizer: DecoupledDecay(optimizer, 0.5)}, {"before_step": decay}),
}


def check(feature, dtypes, layout, **more):
    (options, arguments), model, ema = FEATURES[feature], Branches(dtypes), EMA(0.5)
    options = dict(options)
    optimizer = options.pop("wrap", lambda optimizer: optimizer)(make_sgd(model))
    fit(model, optimizer, layout=layout, epochs=1, average=ema, **options, **more)
    expected, average = by_hand(dtypes, **arguments)
    assert_close(model, expected)
    assert_close(ema.weights(), average)


@pytest.mark.parametrize("dtypes", [WIDE, ALL], ids=["wide", "all"])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_way_to_step_and_the_average_cover_every_parameter(feature, dtypes):
    check(feature, dtypes, (1, 3))


@together
def test_they_do_so_on_several_ranks(folder):
    for strategy in ("ddp", "torch-ddp", "fsdp"):
        for feature in FEATURES if strategy == "fsdp" else ["norm"]:  # the others step as one process does
            check(feature, WIDE, ("auto", None), strategy=strategy)
        check("1-norm", ALL, ("auto", None), strategy=strategy)


@together
def test_replicas_that_differ_only_in_an_imaginary_part_are_noticed(folder):
    class Drift(Callback):
        def on_step_end(self, run):
            run.model.weights[1].data += 1j * run.world.rank

    with pytest.raises(AbreastError, match=r"drifted apart.*weights\.1"):
        fit(Branches(WIDE), layout=("auto", None), callbacks=[Drift()])


@pytest.mark.parametrize("dtypes", [WIDE, ALL], ids=["wide", "all"])
@pytest.mark.parametrize("execution", ["eager", "no-read"])
@pytest.mark.parametrize("kind", [make_sgd, lambda model: torch.optim.AdamW(model.parameters(), 0.02, eps=1e-2)])
def test_the_optimizers_with_fused_kernels_step_every_parameter(kind, execution, dtypes):
    model, expected = Branches(dtypes), Branches(dtypes)
    for weight in expected.weights:  # torch's Adam refuses the lazy conjugate that backward leaves here
        weight.register_hook(torch.resolve_conj)
    plain_loop(expected, kind(expected), make_loader())
    fit(model, kind(model), epochs=1, execution=execution)
    assert_close(model, expected)


def test_sam_moves_a_half_weight_whose_gradient_is_tiny():
    model = Branches([torch.float16])
    before = model.weights[0].detach().clone()
    seen = []

    def step(model, batch):
        seen.append(model.weights[0].detach().clone())
        return model.weights[0].float()[0, 0] * 2**-22

    fit(model, SAM(make_sgd(model), 0.5), step, steps=1)
    before[0, 0] += 0.5
    torch.testing.assert_close(seen[1], before)


def test_a_large_weight_does_not_overflow_the_gradient_of_a_half_parameter():
    def step(model, batch):
        return abreast.Output(loss_of(model, batch), weight=1e6 * len(batch[0]))

    model = Branches(ALL)
    fit(model, step=step, layout=(1, 3), epochs=1)
    assert_close(model, by_hand(ALL)[0])


def check_resume(tmp_path, **options):
    def script(folder, steps):
        model, ema = Branches(ALL), EMA(0.5)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-2)
        trainer = abreast.Trainer(
            model, optimizer, loss_of, average=ema, run_dir=tmp_path / folder, progress=False, **options
        )
        trainer.fit(make_loader(), steps=steps, resume=True)
        assert ema.weights().keys() == model.state_dict().keys()
        return model.state_dict() | {f"average of {name}": value for name, value in ema.weights().items()}

    script("paused", 3)
    assert_same_weights(script("paused", 7), script("unbroken", 7), 0)


def test_a_resume_restores_every_dtype_bit_for_bit(tmp_path):
    check_resume(tmp_path)


@together
def test_so_does_one_from_shards(folder):
    check_resume(folder, strategy="fsdp", clip=ClipValue(1e5))


def test_gradients_of_every_dtype_are_recorded(tmp_path):
    expected, records = Branches(ALL), Records()
    loss_of(expected, next(iter(make_loader()))).backward()
    watchers = [Gradients(every=1), Gradients("histograms", every=1), Gradients("whole", every=1, path=tmp_path)]
    fit(Branches(ALL), steps=1, callbacks=[records, *watchers])
    (norms,) = [record["values"] for record in records.all if record["kind"] == "grad_norm"]
    counts = {record["name"]: sum(record["counts"]) for record in records.all if record["kind"] == "histogram"}
    saved = load_file(tmp_path / "step-00000001.safetensors")
    saved["weights.1"] = torch.view_as_complex(saved["weights.1"].clone())
    for name, weight in expected.named_parameters():
        assert norms[name] == pytest.approx(weight.grad.abs().double().norm().item(), rel=1e-6)
        assert counts[f"gradient/{name}"] == (30 if weight.is_complex() else 15)
        torch.testing.assert_close(saved[name], weight.grad)


def test_fp64_also_widens_complex_weights_batches_and_moments():
    def step(model, batch):
        return F.mse_loss(model(batch).abs(), batch.real[:, :2])

    def half_trained():
        torch.manual_seed(0)
        model, batches = nn.Linear(3, 2, dtype=torch.complex64), list(torch.randn(4, 6, 3, dtype=torch.complex64))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        plain_loop(model, optimizer, batches, loss=step)
        return model, optimizer, batches

    (model, optimizer, batches), (expected, its_optimizer, _) = half_trained(), half_trained()
    for parameter, state in its_optimizer.state.items():
        parameter.grad, parameter.data = None, parameter.data.cdouble()
        state.update({name: state[name].cdouble() for name in ("exp_avg", "exp_avg_sq")})
    plain_loop(expected, its_optimizer, [batch.cdouble() for batch in batches], loss=step)
    fit(model, optimizer, step, data=batches, epochs=1, precision="fp64")
    assert_same_weights(model, expected)
