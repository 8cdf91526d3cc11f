"""Where the tensors are that workers on accelerators hand back."""

import pytest
import torch
from torch import nn

import abreast
from tests.reference import loss_of, make_loader, make_model, make_sgd
from tests.support.accelerator import ACCELERATOR


class Summing(abreast.callbacks.Callback):
    total = None

    def on_step_end(self, run):
        if self.total is None:
            self.total = torch.zeros((), device=run.world.device)
            run.model.append(nn.PReLU(init=1.0).to(run.world.device).requires_grad_(False))
        self.total += 1


@pytest.mark.gpu(count=2)
def test_a_callbacks_tensor_stays_on_the_accelerator_and_a_new_layer_goes_with_the_model():
    model, summing = make_model(dtype=torch.float32), Summing()
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, devices=2, callbacks=[summing], progress=False)
    for epochs in (1, 2):
        trainer.fit(make_loader(dtype=torch.float32), epochs=epochs)
    assert (summing.total.item(), summing.total.device.type) == (10, ACCELERATOR.type)
    assert len(model) == 4 and {parameter.device.type for parameter in model.parameters()} == {"cpu"}
