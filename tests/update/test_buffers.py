"""Rules 4 and 5: randomness follows the piece, and buffers follow the step."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from abreast.errors import AbreastError, AbreastWarning, DataError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import fit


def test_with_one_piece_batchnorm_is_plain_pytorch_even_when_called_twice():
    def twice(model, batch):
        return loss_of(model, batch) + loss_of(model, (batch[0] * 2, batch[1]))

    model, expected = make_model(nn.BatchNorm1d(8)), make_model(nn.BatchNorm1d(8))
    plain_loop(expected, make_sgd(expected), make_loader(), 2, twice)
    fit(model, step=twice)
    assert_same_weights(model, expected)
    fit(model, step=twice, layout=(2, 4))


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_running_statistics_are_the_mean_over_pieces_that_all_start_alike(devices):
    model, expected = make_model(nn.BatchNorm1d(8)), make_model(nn.BatchNorm1d(8))
    optimizer = make_sgd(expected)
    for x, y in make_loader(14, 7):
        twins = [copy.deepcopy(expected) for _ in range(3)]
        pieces = list(zip(twins, x.split([3, 2, 2]), y.split([3, 2, 2]), strict=True))
        sum(loss_of(twin, piece) * len(piece[0]) / 7 for twin, *piece in pieces).backward()
        for name, parameter in expected.named_parameters():
            parameter.grad = sum(twin.get_parameter(name).grad for twin in twins)
        optimizer.step()
        optimizer.zero_grad()
        for name in ("1.running_mean", "1.running_var"):
            expected.get_buffer(name).copy_(sum(twin.get_buffer(name) * len(part) / 7 for twin, part, _ in pieces))
        expected[1].num_batches_tracked += 1
    fit(model, layout=(devices, 3), data=make_loader(14, 7), epochs=1)
    assert_same_weights(model, expected)


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.tensor([0.1, -torch.inf], dtype=torch.float64))
        self.register_buffer("agreed", torch.tensor(0.1, dtype=torch.float64))
        self.register_buffer("large", torch.zeros(70_000, dtype=torch.float64))
        self.register_buffer("size", torch.tensor(0))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("positions", torch.arange(3).expand(2, 3), persistent=False)

    def forward(self, x):
        self.agreed = self.agreed * 1.1
        self.large.data[0] += len(x)
        self.size.fill_(len(x))
        if len(self.cache) < len(x):
            self.cache = torch.zeros(len(x))
        return x


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_agreed_values_stay_exact_and_other_kinds_take_the_first_pieces(devices):
    model = make_model(Keeper())
    with pytest.warns(AbreastWarning, match="integer buffer"):
        fit(model, layout=(devices, 3), data=make_loader(14, 7), epochs=1)
    keeper = model[1]
    assert keeper.constant.tolist() == [0.1, -torch.inf]
    assert keeper.agreed.item() == 0.1 * 1.1 * 1.1
    assert keeper.large[0].item() == pytest.approx(2 * (9 + 4 + 4) / 7)
    assert keeper.size.item() == 3


def test_dropout_and_augmentation_follow_the_piece():
    def noisy(model, batch):
        x, y = batch
        return loss_of(model, (x + random.random() + np.random.rand() + torch.randn_like(x), y))

    def trained(devices, seed=0):
        model = make_model(nn.Dropout(0.3), nn.BatchNorm1d(8))
        fit(model, step=noisy, layout=(devices, 3), data=make_loader(shuffle=True), seed=seed)
        return model

    alone = trained(1)
    assert_same_weights(trained(2), alone)
    assert_same_weights(trained(3), alone)
    assert not torch.allclose(trained(1, seed=1)[0].weight, alone[0].weight)


def test_no_two_pieces_draw_the_same_numbers():
    draws = []

    def drawing(model, batch):
        draws.extend([random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()])
        return loss_of(model, batch)

    fit(make_model(), step=drawing, layout=(1, 2))
    assert len(set(draws)) == len(draws) == 3 * 2 * 19


@pytest.mark.parametrize(("layer", "cause"), [(nn.Dropout(0.1), "random numbers"), (nn.BatchNorm1d(8), "mixes")])
def test_a_result_that_depends_on_the_process_count_is_announced_once(layer, cause):
    with pytest.warns(AbreastWarning, match=f"'1' .*{cause}.*micro_batch_size") as caught:
        fit(make_model(layer), layout=(2, None))
    assert sum("micro_batch_size" in str(warning.message) for warning in caught) == 1


def test_a_piece_of_one_sample_in_batchnorm_names_the_remedies():
    with pytest.raises(DataError, match=r"drop_last.*sync_batchnorm"):
        fit(make_model(nn.BatchNorm1d(8)), data=make_loader(9))


def test_replicas_that_drift_apart_are_named():
    class Meddler(abreast.callbacks.Callback):
        def on_step_end(self, run):
            if run.world.rank == 1 and run.step == 2:
                run.model[2].bias.data[1] += 1e-6

    with pytest.raises(AbreastError, match=r"'2\.bias' differs between rank 0 and rank 1"):
        fit(make_model(), layout=(2, None), callbacks=[Meddler()])
