"""`activation_checkpointing` saves memory, and changes nothing else."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from abreast.errors import SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd


class Restless(nn.Module):
    """It draws from every generator, and reads what it writes."""

    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.calls = nn.BatchNorm1d(8), 0

    def forward(self, x):
        self.calls += 1
        noise = 1 + random.random() + np.random.standard_normal() / 10 + 1 / self.calls
        return nn.functional.dropout(self.norm(self.linear(x.tanh() * noise)), 0.2, self.training).sin() * noise


def trained(dtype=torch.float64, **options):
    torch.manual_seed(0)
    model = make_model(Restless(), Restless(), dtype=dtype)
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, seed=0, progress=False, **options)
    trainer.fit(make_loader(16, dtype=dtype), make_loader(8, dtype=dtype))
    return model


@pytest.mark.filterwarnings("ignore::abreast.errors.AbreastWarning", "ignore:Dynamo does not know")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"micro_batch_size": 4},
        {"precision": "bf16", "dtype": torch.float32},
        {"precision": "bf16-master", "dtype": torch.float32},
        {"strategy": abreast.strategies.FSDP(modules=["1", "2.linear"])},
        {"compile": {"backend": "eager"}},
    ],
)
def test_the_result_has_the_same_bits(options):
    model, expected = trained(activation_checkpointing=[Restless, "1.norm"], **options), trained(**options)
    assert_same_weights(model, expected, 0)
    assert model[1].calls == expected[1].calls and "forward" not in vars(model[1])


def test_only_the_inputs_of_those_modules_are_kept():
    def kept(**options):
        def step(model, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
                return loss_of(model, batch)

        sizes, model = [], make_model(nn.Sequential(*(nn.Tanh() for _ in range(50))))
        abreast.Trainer(model, make_sgd(model), step, progress=False, **options).fit(make_loader(8))
        return sum(sizes)

    assert kept() - kept(activation_checkpointing="1") == 49 * 8 * 8


def test_a_copy_of_the_model_runs_its_own_layers():
    model, x = make_model(nn.Linear(8, 8)), torch.ones(1, 5, dtype=torch.float64)
    engine = abreast.Engine(model, activation_checkpointing="1")
    twin, before = copy.deepcopy(model), model(x)
    model[1].weight.data.zero_()
    assert torch.equal(twin(x), before)
    engine.close()


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(SetupError, match=r"`activation_checkpointing` names 'blocks.\*'.*\['0', '1', '2'\]"):
        abreast.Trainer(make_model(), activation_checkpointing="blocks.*")
    with pytest.raises(TypeError, match="takes classes, names"):
        abreast.Trainer(make_model(), activation_checkpointing=True)


def test_threads_that_share_a_generator_cannot_draw_the_same_mask_again():
    model = make_model(nn.Dropout())
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, devices=2, strategy="dp", activation_checkpointing="1")
    with pytest.raises(SetupError, match="could not draw the same ones again"):
        trainer.fit(make_loader())


def test_a_module_that_overwrites_its_input_is_an_error():
    model = make_model(nn.Sequential(nn.LeakyReLU(inplace=True), nn.Tanh()))
    with pytest.raises(SetupError, match="overwrites its input"):
        abreast.Trainer(model, make_sgd(model), loss_of, activation_checkpointing="1").fit(make_loader())
