"""State that a step changes, on an accelerator."""

import pytest
import torch

import abreast
from tests.reference import make_sgd
from tests.support.accelerator import ACCELERATOR, host_syncs
from tests.update import test_constants
from tests.update.stateful import Moco, distilling, make_batches, plain_fit, said

pytestmark = pytest.mark.gpu(kind="cuda")


def build():
    model = Moco()
    model.register_buffer("bank", torch.zeros(80, dtype=torch.float64))
    return model


def step(model, batch):
    model.bank.index_add_(0, batch[2], batch[0][:, 0])
    return distilling(model, batch)


def syncs_of_an_exact_run(execution, size):
    model, batches = build(), make_batches(80)
    engine = abreast.Engine(model, make_sgd(model.query), step, execution=execution, micro_batch_size=size, devices=1)
    handles = engine.batches(batches)
    for _ in range(6):
        engine.update(next(handles))
    with host_syncs() as places:
        for _ in range(4):
            engine.update(next(handles))
        found = places()
    assert model.bank.device.type == ACCELERATOR.type
    engine.close()
    expected = plain_fit(build(), step, batches, 1).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-6, check_device=False)
    return found


@pytest.mark.parametrize(
    ("execution", "size", "per_step"), [("eager", 3, 1), ("no-read", 3, 0), ("cuda-graph", None, 0)]
)
def test_a_bank_and_a_momentum_encoder_add_no_host_sync(execution, size, per_step):
    places = syncs_of_an_exact_run(execution, size)
    assert len(places) == 4 * per_step, places


def test_a_late_write_to_a_constant_is_exact():
    model, expected, texts = test_constants.fitted(test_constants.in_place)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9, check_device=False)
    assert texts == []


def test_a_write_to_a_constant_that_was_missed_is_announced_when_a_later_one_is_found():
    model, step = test_constants.build(), test_constants.stepping(test_constants.in_place)
    with said() as texts:
        engine = abreast.Engine(model, make_sgd(model), step, micro_batch_size=4, devices=1)
        for batch in engine.batches(make_batches(72)):
            if engine.step == 6:
                model.table.data.fill_(2)
            engine.update(batch)
        engine.close()
    assert model.table[-1] == 2 and len(texts) == 1 and "'table' changed" in texts[0]
