"""Schedulers and models whose `state_dict` is unusual give the plain loop's result across calls and resumes."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from abreast.errors import SetupError
from tests.handback.test_objects import trainer_for
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop


class WarmUpThen(LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 2 else self.after.step()


class Quantised(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = self.weight.detach().abs().max()
        destination[f"{prefix}format"] = torch.tensor(4)


class Partial(nn.Sequential):
    """It saves a plain dict, without a frozen layer and without a trained one."""

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if key[0] not in "02"}


def build():
    torch.manual_seed(0)
    model = Partial(*make_model(Quantised(8, 8), nn.Linear(8, 8)))
    model[0].requires_grad_(False)
    optimizer = make_sgd(model)
    return model, optimizer, WarmUpThen(optimizer, ExponentialLR(optimizer, 0.8))


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("devices", [1, 2])
def test_two_calls_and_a_resume(devices, tmp_path):
    expected, optimizer, scheduler = build()
    plain_loop(expected, optimizer, make_loader(), 3, scheduler=scheduler)
    for totals in ((1, 2), (3,)):
        model, optimizer, scheduler = build()
        inner = scheduler.after
        trainer = trainer_for(model, optimizer=optimizer, scheduler=scheduler, devices=devices, run_dir=tmp_path)
        for epochs in totals:
            trainer.fit(make_loader(), epochs=epochs, resume=True)
    assert_same_weights(dict(model.named_parameters()), dict(expected.named_parameters()))
    assert scheduler.after is inner and inner.optimizer is optimizer and inner.last_epoch == 13


def test_a_resume_refuses_a_changed_value_that_the_layer_saves_but_does_not_load(tmp_path):
    class Forgetful(nn.Identity):
        level = 0

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[f"{prefix}level"] = torch.tensor(self.level)

    model = make_model(Forgetful())
    model[1].level = 1
    trainer_for(model, devices=1, run_dir=tmp_path).fit(make_loader())
    with pytest.raises(SetupError, match=r"saves \['1.level'\]"):
        trainer_for(make_model(Forgetful()), devices=1, run_dir=tmp_path).fit(make_loader(), epochs=2, resume=True)


def test_a_model_that_cannot_load_its_own_state_is_refused_before_training():
    class Renaming(nn.Sequential):
        def load_state_dict(self, state):
            return super().load_state_dict({f"net.{key}": value for key, value in state.items()})

    with pytest.raises(SetupError, match="The model cannot load its own state_dict"):
        trainer_for(Renaming(*make_model())).fit(make_loader())
