import copy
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


def private_data(**options):
    return {"data": DataLoader(Jittered(np.random.default_rng(0)), 8, **options), "micro_batch_size": 4}


def tokens(data=None, **options):
    return {"model": language_model(), "data": data or sentences(), "step": partial(next_token, **options)}


# What is wrong, and then the cause, the layer and some words of the report.
FAULTS = {
    "batchnorm": (lambda: verify(nn.BatchNorm1d(8)), "batchnorm", "1", "sync_batchnorm"),
    "dropout": (lambda: verify(nn.ReLU(), nn.Dropout(0.3), devices=3), "dropout", "2", "micro_batch_size"),
    "both": (lambda: verify(nn.Dropout(), nn.BatchNorm1d(8)), "dropout", "1", "Also: BatchNorm"),
    "class weights": (lambda: verify(step=class_weighted), "weight", "0", "Output(loss, weight=...)"),
    "tokens": (lambda: verify(**tokens()), "weight", "0", "0.500 : 0.500 and need 0.722 : 0.278"),  # 26 and 10
    "no tokens": (lambda: verify(**tokens(sentences([4, 5, 3, 2, 1, 1, 1, 1]))), "weight", "0", "1.000 : 0.000"),
    "padding": (lambda: verify(**tokens(weighted=True, ignore=-1)), "padding", "0", "Mask the padding"),
    "sum": (lambda: verify(step=summed), "sum", "0", "not a mean"),
    "contrastive": (lambda: verify(step=contrastive), "loss", "0", "The loss mixes samples"),
    "root of a mean": (lambda: verify(step=lambda m, b: loss_of(m, b).sqrt()), "loss", "0", "mixes samples"),
    "mixing layer": (lambda: verify(Centre()), "layer", "1", "Layer '1' mixes samples"),
    "collate": (lambda: verify(data=make_loader(collate_fn=mixing_collate)), "collate", "0", "collate function mixes"),
    "augmentation": (lambda: verify(data=DataLoader(Jittered(), 8)), "augmentation", "0", "micro_batch_size"),
    "private": (lambda: verify(PrivateNoise(), micro_batch_size=4), "private generator", "1", "private random"),
    "private, whole": (lambda: verify(PrivateNoise()), "private generator", "1", "global generators"),
    "private in data": (lambda: verify(**private_data()), "private generator", "0", "The dataset"),
    "private in workers": (lambda: verify(**private_data(num_workers=1)), "private generator", "0", "The dataset"),
    "queue": (lambda: verify(Queue()), "buffer", "1", "'1.newest'"),
    "rounds": (lambda: verify(step=partial(contrastive, gather=True), micro_batch_size=4), "process", "0", "rounds"),
    "float32 only": (lambda: verify(OnlyFloat32(), step=class_weighted), "weight", "0", "own precision"),
}


@pytest.mark.parametrize(("run", "cause", "layer", "text"), FAULTS.values(), ids=FAULTS)
def test_each_cause_is_named(run, cause, layer, text):
    verdict = run()
    assert (bool(verdict), verdict.step, verdict.cause, verdict.layer) == (False, 1, cause, layer), verdict
    assert text in words(verdict) and "step 1" in words(verdict)


def test_the_first_step_that_differs_is_named():
    verdict = verify(step=late_dropout)
    assert (verdict.step, verdict.cause) == (2, "dropout")
    assert "First in step 2, starting in the code before the model" in words(verdict)


def test_sharded_data_is_named():
    data = make_loader(sampler=DistributedSampler(range(37), num_replicas=2, rank=0))
    assert "8 samples on 1 process and 16 on 2" in words(verify(data=data))


def synced(*middle):
    return abreast.sync_batchnorm(make_model(*middle, nn.BatchNorm1d(8), **FLOAT32))


def sam(model):
    return abreast.optim.SAM(make_sgd(model))


SOUND = {
    "plain": lambda: verify(optimizer=adam, data=make_loader(9, shuffle=True), devices=3, precision="bf16", clip=0.1),
    "fixed pieces": lambda: verify(
        nn.BatchNorm1d(8), nn.Dropout(), data=DataLoader(Jittered(), 8, collate_fn=mixing_collate), micro_batch_size=4
    ),
    "class weights": lambda: verify(step=partial(class_weighted, weighted=True), optimizer=sam),
    "tokens": lambda: verify(**tokens(weighted=True), optimizer=adam),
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


def test_of_several_steps_the_one_at_fault_is_examined():
    models = {"first": make_model(), "second": make_model(nn.Dropout())}
    steps = {name: lambda models, batch, name=name: loss_of(models[name], batch) for name in models}
    verdict = verify(model=models, step=steps, optimizer=lambda models: {k: make_sgd(m) for k, m in models.items()})
    assert (verdict.cause, verdict.layer) == ("dropout", "second.1")


def test_nothing_of_the_callers_changes(tmp_path, capsys):
    model, generator = make_model(nn.BatchNorm1d(8), **FLOAT32), torch.Generator()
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
        ]

    trainer = abreast.Trainer(model, optimizer, step, scheduler=scheduler, run_dir=tmp_path / "run")
    weights, before = copy.deepcopy(model.state_dict()), state()
    verdict = trainer.verify(make_loader(**FLOAT32), steps=2)
    assert not verdict and capsys.readouterr().out == f"{verdict}\n"
    assert_same_weights(model, weights, tolerance=0)
    assert state() == before and not trainer.history and not list(tmp_path.iterdir())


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
    with pytest.raises(SetupError, match="outside any launcher"):
        abreast.launch(verify, devices=2)
