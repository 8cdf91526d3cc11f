"""`seed` also decides what is drawn from an accelerator's own generator."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.reference import make_sgd
from tests.support.accelerator import ACCELERATOR, DTYPE, assert_same_weights, make_loader, make_model, trainer_on


def generator_state(device):
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def test_a_model_that_is_built_on_the_device_follows_the_seed(device):
    def built(seed, global_seed):
        torch.manual_seed(global_seed)
        before = generator_state(device)
        model = trainer_on(device, lambda: nn.Linear(5, 3, device=device), make_sgd, seed=seed).model
        assert torch.equal(generator_state(device), before)
        return model

    assert_same_weights(built(0, global_seed=1), built(0, global_seed=2), 0)
    assert not torch.equal(built(0, global_seed=1).weight, built(1, global_seed=1).weight)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_ranks_that_build_on_their_cards_train_the_model_of_one_card(strategy):
    def trained(devices, global_seed):
        torch.manual_seed(global_seed)
        trainer = trainer_on(devices, lambda: nn.Linear(5, 3, device="cuda", dtype=DTYPE), make_sgd, strategy=strategy)
        trainer.fit(make_loader())
        return trainer.model

    assert_same_weights(trained(["cuda:1", "cuda:0"], 1), trained(1, 2))


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(5, device=ACCELERATOR, dtype=DTYPE), index % 3


class NoiseStream(IterableDataset):
    def __iter__(self):
        return map(Noise().__getitem__, range(12))


class DeviceSampler:
    def __iter__(self):
        return iter(torch.randperm(37, device=ACCELERATOR).tolist())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "data",
    [DataLoader(Noise(), 4), DataLoader(NoiseStream(), 4), make_loader(sampler=DeviceSampler())],
    ids=["dataset", "stream", "sampler"],
)
def test_data_that_is_drawn_on_the_device_follows_the_seed_through_a_resume(data, tmp_path):
    def trained(global_seed, steps, **options):
        torch.manual_seed(global_seed)
        model = make_model()
        trainer_on(1, model, make_sgd(model), **options).fit(data, steps=steps, resume=bool(options))
        return model

    trained(1, 2, run_dir=tmp_path)
    assert_same_weights(trained(2, 6, run_dir=tmp_path), trained(3, 6))
