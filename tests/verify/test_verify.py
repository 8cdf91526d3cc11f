import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

import abreast
from abreast.errors import SetupError
from abreast.strategies import Strategy
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd

CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2])
FLOAT32 = {"dtype": torch.float32}


def verify(*middle, step=loss_of, data=None, model=None, optimizer=make_sgd, devices=None, **options):
    model = make_model(*middle, **FLOAT32) if model is None else model
    trainer = abreast.Trainer(model, optimizer(model), step, seed=0, progress=False, **options)
    return trainer.verify(make_loader(**FLOAT32) if data is None else data, devices=devices)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def words(verdict):
    return " ".join(str(verdict).split())


def class_weighted(model, batch, weighted=False):
    x, y = batch
    loss = F.cross_entropy(model(x), y, weight=CLASS_WEIGHTS)
    return abreast.Output(loss, weight=CLASS_WEIGHTS[y].sum() if weighted else None)


def sentences(lengths=(9, 2, 7, 12, 3, 2, 4, 5)):
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(1, 11, (length,), generator=generator) for length in lengths]
    return DataLoader(tokens, 8, collate_fn=partial(pad_sequence, batch_first=True))


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 11))


def next_token(model, tokens, weighted=False, ignore=0):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten(), ignore_index=ignore)
    return abreast.Output(loss, weight=(tokens[:, 1:] != ignore).sum() if weighted else None)


def contrastive(model, batch, gather=False):
    z = abreast.world().all_gather(model(batch[0])) if gather else model(batch[0])
    return F.cross_entropy(z @ z.T, torch.arange(len(z)))


def mixing_collate(samples):
    x, y = default_collate(samples)
    return 0.7 * x + 0.3 * x.roll(1, 0), y


def dropping_collate(samples):
    return default_collate([(x, y) for x, y in samples if y != 1])


class PrivateNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("newest", torch.zeros(8))

    def forward(self, x):
        self.newest.copy_(x[-1].detach())
        return x


class OnlyFloat32(nn.Module):
    def forward(self, x):
        if x.dtype != torch.float32:
            raise TypeError("this kernel takes float32")
        return x


class Jittered(Dataset):
    def __init__(self, generator=np.random):
        self.data, self.generator = make_data(**FLOAT32), generator

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + self.generator.normal(), y


def late_dropout(model, batch):
    return loss_of(model, (F.dropout(batch[0], training=abreast.position().step > 0), batch[1]))


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def synced(*middle):
    return abreast.sync_batchnorm(make_model(*middle, nn.BatchNorm1d(8), **FLOAT32))


def private_data(**options):
    return {"data": DataLoader(Jittered(np.random.default_rng(0)), 8, **options), "micro_batch_size": 4}


def tokens(data=None, **options):
    return {"model": language_model(), "data": data or sentences(), "step": partial(next_token, **options)}


def by_rank(model, batch):
    return loss_of(model, batch) * (1 + abreast.world().rank)


def clamping_inside(model, batch):
    logits = model(batch[0])
    logits.register_hook(lambda gradient: gradient / gradient.norm())
    return F.cross_entropy(logits, batch[1])


def masked_and_unmasked(model, batch):
    logits, hidden = model(batch[0]), torch.rand(len(batch[0]), 3) < 0.5
    return logits[hidden].square().mean() + F.cross_entropy(logits, batch[1])


def means_as_values(model, batch):
    return abreast.BatchLoss(torch.mean, loss_of(model, batch))


def gathered(**options):
    return {"step": partial(contrastive, gather=True), **options}


# What is wrong, and then the cause, the layer and some words of the report. The gallery has the other faults.
FAULTS = {
    "both": (lambda: verify(nn.Dropout(), nn.BatchNorm1d(8), devices=3), "dropout", "1", "Also: BatchNorm"),
    "tokens": (lambda: verify(**tokens()), "weight", "0", "0.500 : 0.500 and need 0.722 : 0.278"),  # 26 and 10
    "no tokens": (lambda: verify(**tokens(sentences([4, 5, 3, 2, 1, 1, 1, 1]))), "weight", "0", "1.000 : 0.000"),
    "padding": (lambda: verify(**tokens(weighted=True, ignore=-1)), "padding", "0", "Mask the padding"),
    "root of a mean": (lambda: verify(step=lambda m, b: loss_of(m, b).sqrt()), "loss", "0", "mixes samples"),
    "collate": (lambda: verify(data=make_loader(collate_fn=mixing_collate)), "collate", "0", "collate function mixes"),
    "augmentation": (lambda: verify(data=DataLoader(Jittered(), 8)), "augmentation", "0", "micro_batch_size"),
    "private, whole": (lambda: verify(PrivateNoise()), "private generator", "1", "global generators"),
    "private in workers": (lambda: verify(**private_data(num_workers=1)), "private generator", "0", "The dataset"),
    "queue": (lambda: verify(Queue()), "buffer", "1", "'1.newest'"),
    "rounds": (lambda: verify(**gathered(micro_batch_size=4)), "process", "0", "rounds"),
    "synced rounds": (lambda: verify(model=synced(), micro_batch_size=4), "process", "1", "rounds"),
    "rank": (lambda: verify(step=by_rank), "process", "0", "rank or size"),
    "hook in the step": (lambda: verify(step=clamping_inside), "hook", "0", "clip="),
    "means as values": (lambda: verify(step=means_as_values, micro_batch_size=3), "loss", "0", "a row for each sample"),
    "random mask": (lambda: verify(step=masked_and_unmasked, micro_batch_size=4), "loss", "0", "normalisers"),
    "float32 only": (lambda: verify(OnlyFloat32(), step=class_weighted), "weight", "0", "own precision"),
}


@pytest.mark.parametrize(("run", "cause", "layer", "text"), FAULTS.values(), ids=FAULTS)
def test_each_cause_is_named(run, cause, layer, text):
    verdict = run()
    assert (bool(verdict), verdict.step, verdict.cause, verdict.layer) == (False, 1, cause, layer), verdict
    assert text in words(verdict) and "step 1" in words(verdict)
    assert len(verdict.causes) == 1 + ("Also" in text), verdict


def noisy(model, batch):
    """Noise from each global generator, for each sample."""
    x, y = batch
    x = x + torch.from_numpy(np.random.normal(0, 0.1, x.shape)) * np.random.beta(2, 2)
    x = torch.stack([row * random.uniform(0.9, 1.1) for row in x])
    x = x.T + 0.1 * torch.randn_like(x.T)  # the samples lie along the last axis
    return F.cross_entropy(model(x.T), y, reduction="none")


def hooked(model):
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


def test_no_cause_hides_another():
    model = hooked(make_model(nn.Dropout(), nn.BatchNorm1d(8), PrivateNoise(), Centre()))
    data = DataLoader(Jittered(), 8, collate_fn=mixing_collate)
    verdict = verify(model=model, data=data, step=lambda model, batch: noisy(model, batch).sum())
    hard, soft = {"sum", "hook", "layer", "private generator"}, {"dropout", "batchnorm", "augmentation", "collate"}
    assert (set(verdict.causes[:4]), set(verdict.causes[4:])) == (hard, soft), verdict
    assert "micro_batch_size" not in str(verdict)  # which would keep the wrong gradient


def test_a_fixed_size_excuses_batchnorm_but_not_a_sum_beside_it():
    options = {"data": make_loader(), "micro_batch_size": 4}
    verdict = verify(model=make_model(nn.BatchNorm1d(8)), **options)
    assert (bool(verdict), verdict.agree, verdict.equals_plain, verdict.causes) == (True, True, False, ("batchnorm",))
    assert "does not equal a plain loop" in words(verdict) and "and leave micro_batch_size out" in words(verdict)
    verdict = verify(model=make_model(nn.BatchNorm1d(8)), step=summed, **options)
    assert (bool(verdict), verdict.agree, verdict.causes) == (False, True, ("sum", "batchnorm"))


def test_a_gather_over_rounds_and_padding_hide_nothing():
    def step(model, batch):
        return len(batch[0]) * loss_of(model, batch) * abreast.world().all_gather(batch[0]).square().mean()

    assert set(verify(step=step, micro_batch_size=2).causes) == {"process", "sum"}
    verdict = verify(
        model=language_model(), data=sentences(), step=lambda m, b: next_token(m, b, ignore=-1).loss.sqrt()
    )
    assert verdict.causes == ("padding", "loss"), verdict


def test_the_remedy_for_a_sum_is_right_whatever_the_noise():
    verdict = verify(step=lambda m, b: abreast.BatchLoss(torch.sum, noisy(m, b).sum()), micro_batch_size=3)
    assert verdict and verdict.equals_plain, verdict


def test_a_remedy_that_fails_is_not_advised():
    verdict = verify(nn.Dropout(), **gathered())
    assert verdict.causes == ("dropout",) and "Set micro_batch_size" not in words(verdict)
    assert "BatchLoss" in words(verdict)


def test_noise_that_cannot_be_set_aside_is_admitted_and_still_shows_a_sum():
    def step(model, batch, reduction):
        x = batch[0] + torch.from_numpy(np.random.laplace(0, 0.05, batch[0].shape))
        return F.cross_entropy(model(x), batch[1], reduction=reduction)

    verdict = verify(step=partial(step, reduction="mean"), micro_batch_size=4)
    assert verdict and verdict.equals_plain is None and "is not known" in words(verdict), verdict
    assert verify(step=partial(step, reduction="sum"), micro_batch_size=4).causes == ("sum",)


def masking_collate(samples):
    tokens = default_collate(samples)
    return tokens, torch.rand(tokens.shape) < 0.4


@pytest.mark.parametrize("weighted", [True, False])
def test_a_collate_function_that_masks_at_random_is_set_aside(weighted):
    def step(model, batch):
        tokens, hidden = batch
        loss = F.cross_entropy(model(tokens.masked_fill(hidden, 0))[hidden], tokens[hidden])
        return abreast.Output(loss, weight=hidden.sum() if weighted else None)

    data = DataLoader(torch.arange(72).view(8, 9) % 11, 8, collate_fn=masking_collate)
    verdict = verify(model=language_model(), data=data, step=step, micro_batch_size=4)
    assert (verdict.equals_plain, verdict.causes) == (weighted, () if weighted else ("weight",)), verdict


SCALE = 1.0


def scaled(model, batch):
    return SCALE * loss_of(model, batch)


class Forgetful:
    scale = 1.0

    def __call__(self, model, batch):
        return self.scale * scaled(model, batch)

    def __getstate__(self):
        return {}


def test_what_does_not_reach_the_workers_is_noticed(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    step = Forgetful()
    assert verify(step=step)
    step.scale = 3.0
    verdict = verify(step=step)
    assert (verdict.agree, verdict.equals_plain, verdict.causes) == (False, False, ("workers",)), verdict


@pytest.mark.parametrize("saved", [True, False])
def test_a_stop_and_resume_is_checked(saved):
    warmth = nn.Module()
    warmth.register_buffer("steps", torch.zeros(()))

    def clip(parameters):
        warmth.steps += 1
        for parameter in parameters:
            parameter.grad *= warmth.steps / 3

    verdict = verify(clip=clip, stateful={"warmth": warmth} if saved else {})
    assert (verdict.agree, verdict.equals_plain, bool(verdict)) == (True, True, saved), verdict
    assert (verdict.causes, verdict.step) == (((), None) if saved else (("resume",), 2)) and warmth.steps == 0


class Halving(Strategy):
    def reduce(self, parameters, totals):
        sums, norm = super().reduce(parameters, totals)
        parameters[-1].grad /= 2
        return sums, norm


@pytest.mark.parametrize("strategy", ["fsdp", "torch-ddp", "dp"])
def test_the_trainers_own_strategy_is_checked(strategy):
    verdict = verify(step=partial(class_weighted, weighted=True), optimizer=adam, strategy=strategy, clip=0.1)
    assert verdict and f"The strategy {strategy!r} gives the same" in words(verdict), verdict


def test_a_strategy_that_changes_the_result_fails():
    verdict = verify(strategy=Halving())
    assert (verdict.agree, verdict.equals_plain, verdict.causes, verdict.layer) == (False, False, ("strategy",), "2")
    assert "'Halving'" in words(verdict)
    assert "are threads" in words(verify(nn.Dropout(), strategy="dp", micro_batch_size=4))


def test_the_first_step_that_differs_is_named():
    verdict = verify(step=late_dropout)
    assert (verdict.step, verdict.cause) == (2, "dropout")
    assert "First in step 2, starting in the code before the model" in words(verdict)


def test_sharded_data_is_named():
    data = make_loader(sampler=DistributedSampler(range(37), num_replicas=2, rank=0))
    assert "8 samples on 1 process and 16 on 2" in words(verify(data=data))


def sam(model):
    return abreast.optim.SAM(make_sgd(model))


SOUND = {
    "plain": lambda: verify(optimizer=adam, data=make_loader(9, shuffle=True), devices=3, precision="bf16", clip=0.1),
    "fixed pieces": lambda: verify(
        nn.BatchNorm1d(8), nn.Dropout(), data=DataLoader(Jittered(), 8, collate_fn=mixing_collate), micro_batch_size=4
    ),
    "class weights": lambda: verify(step=partial(class_weighted, weighted=True), optimizer=sam),
    "closure": lambda: verify(
        model=synced(), optimizer=lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3)
    ),
    "dropped samples": lambda: verify(data=make_loader(collate_fn=dropping_collate), micro_batch_size=2),
    "gather": lambda: verify(nn.LazyLinear(8), step=partial(contrastive, gather=True)),
    "synced": lambda: verify(model=synced(), optimizer=adam),
}


@pytest.mark.parametrize("run", SOUND.values(), ids=SOUND)
def test_a_sound_model_agrees(run):
    verdict = run()
    assert verdict and verdict.difference < 1e-7, verdict
    assert (verdict.steps, verdict.step, verdict.layer, verdict.cause) == (3, None, None, None)
    assert str(verdict).startswith("The results agree") and "own precision" not in words(verdict)


def test_rounding_in_float32_is_not_taken_for_a_difference():
    verdict = verify(model=synced(OnlyFloat32()), optimizer=adam)
    assert verdict and "this kernel takes float32" in words(verdict), verdict


def test_of_several_steps_each_is_examined():
    models = {"first": make_model(), "second": make_model(nn.Dropout())}
    steps = {name: lambda models, batch, name=name: loss_of(models[name], batch) for name in models}
    verdict = verify(model=models, step=steps, optimizer=lambda models: {k: make_sgd(m) for k, m in models.items()})
    assert (verdict.cause, verdict.layer) == ("dropout", "second.1")
    steps = {"first": lambda m, b: summed(m["first"], b), "second": lambda m, b: class_weighted(m["second"], b)}
    verdict = verify(model=models, step=steps, optimizer=lambda models: {k: make_sgd(m) for k, m in models.items()})
    assert verdict.causes == ("sum", "weight", "dropout") and "loss of 'second' is a mean" in words(verdict)


GENERATOR, CALLS = np.random.default_rng(0), []


class Logging(nn.Module):
    def forward(self, x):
        CALLS.append(len(x))
        return x + GENERATOR.normal()


def test_nothing_of_the_callers_changes(tmp_path, capsys):
    model, generator = make_model(nn.BatchNorm1d(8), Logging(), **FLOAT32), torch.Generator()
    optimizer = make_sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(_, batch):  # it even goes past its argument to the caller's own model
        return loss_of(model, batch) * torch.rand((), generator=generator)

    def state():
        return [
            optimizer.state_dict(),
            scheduler.state_dict(),
            generator.get_state().tolist(),
            torch.get_rng_state().tolist(),
            GENERATOR.bit_generator.state,
            np.random.get_state()[1].tolist(),
            (random.getstate(), random.random, np.random.normal, torch.get_default_dtype()),
        ]

    trainer = abreast.Trainer(model, optimizer, step, scheduler=scheduler, run_dir=tmp_path / "run")
    weights, before = copy.deepcopy(model.state_dict()), state()
    verdict = trainer.verify(make_loader(**FLOAT32), steps=2)
    assert not verdict and capsys.readouterr().out == f"{verdict}\n"
    assert_same_weights(model, weights, tolerance=0)
    assert state() == before and not CALLS and not trainer.history and not list(tmp_path.iterdir())


def test_a_dataset_that_edits_its_samples_in_place_is_left_alone(monkeypatch):
    def collate(samples):
        return default_collate([(x.mul_(2), y) for x, y in samples])

    data = make_loader(collate_fn=collate)
    before = data.dataset.tensors[0].clone()
    monkeypatch.setattr("abreast.verify.copies.COPIED_DATA", 0)  # as for a large one
    verify(data=data)
    assert torch.equal(data.dataset.tensors[0], before)


def test_bad_input_is_refused():
    model = make_model()
    with pytest.raises(SetupError, match="needs an optimizer"):
        abreast.Trainer(model, None, loss_of).verify(make_loader())
    with pytest.raises(ValueError, match="steps must be"):
        abreast.Trainer(model, make_sgd(model), loss_of).verify(make_loader(), steps=0)
    with pytest.raises(SetupError, match="one process with several"):
        verify(devices=1)
    with pytest.raises(SetupError, match="nothing to compare"):
        verify(step=lambda model, batch: None)
    with pytest.raises(KeyError, match="labels"):
        verify(step=lambda model, batch: {}["labels"])
    scripted = make_model(torch.jit.script(nn.Linear(8, 8)))
    before = copy.deepcopy(scripted.state_dict())
    with pytest.raises(SetupError, match="cannot be sent"):
        verify(model=scripted)
    assert_same_weights(scripted, before, tolerance=0)
    stream = (batch for batch in make_loader())
    with pytest.raises(SetupError, match="data"):
        verify(data=stream)
    assert len(list(stream)) == 5
    with pytest.raises(SetupError, match="outside any launcher"):
        abreast.launch(verify, devices=2)


class Chaotic(torch.optim.SGD):
    """Multiplies any difference between two runs by up to a million in each step."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(0.1 * (1e7 * parameter.grad).sin())


def test_amplified_rounding_is_named_and_hides_no_mistake():
    def chaotic(model):
        return Chaotic(model.parameters())

    def late_mistake(model, batch):
        return loss_of(model, batch) * (1 + abreast.world().rank * abreast.position().step)

    verdict = verify(optimizer=chaotic)
    assert not verdict and verdict.causes == ("rounding",) and "differs from itself" in words(verdict)
    assert verify(optimizer=chaotic, step=late_mistake).cause == "process"
